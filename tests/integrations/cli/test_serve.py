"""`weft-attn serve`, started and asked as a user does."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from http.client import HTTPConnection

import pytest
import torch
import transformers
from prometheus_client.parser import text_string_to_metric_families
from transformers.utils.import_utils import is_accelerate_available, is_serve_available

from weft_attn.integrations.cli._main import main
from weft_attn.integrations.transformers._batching.manager import release_problem

from ..transformers.tiny_models import DEVICE, build
from .helpers import save_model

PATIENCE_SECONDS = 300

pytestmark = pytest.mark.skipif(
    not (is_serve_available() and is_accelerate_available()), reason="needs the serve extra"
)


def ask(port, path, body=None):
    connection = HTTPConnection("127.0.0.1", port, timeout=PATIENCE_SECONDS)
    connection.request("POST" if body else "GET", path, body and json.dumps(body), {"Content-Type": "application/json"})
    response = connection.getresponse()
    text = response.read().decode()
    assert response.status == 200, text
    return text


def wait_for(server, condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(ConnectionError):
            if result := condition():
                return result
        time.sleep(0.1)
    pytest.fail(f"the server did not get there; its exit status is {server.returncode}")


@contextmanager
def serving(model, temporary, *flags):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "weft_attn.integrations.cli", "serve", model, "--", "--host", "127.0.0.1"]
    server = subprocess.Popen([*command, "--port", str(port), *flags], env=os.environ | {"TMPDIR": str(temporary)})
    try:
        wait_for(server, lambda: ask(port, "/health"))
        yield server, port
    finally:
        server.terminate()
        server.wait(PATIENCE_SECONDS)


def timed_kernels(port):
    samples = (sample for family in text_string_to_metric_families(ask(port, "/metrics")) for sample in family.samples)
    counts = (sample for sample in samples if sample.name == "weft_kernel_duration_seconds_count")
    return {count.labels["kernel"] for count in counts if count.value}


@pytest.mark.skipif(release_problem() is not None, reason="this release's continuous batching does not run on Weft")
def test_the_server_gives_eagers_answer_and_shows_its_metrics(tmp_path):
    model = save_model(tmp_path / "model", chat_template="{{ messages[0]['content'] }}")
    expected = build("llama", "eager").generate(torch.tensor([[5, 9, 7]], device=DEVICE), max_new_tokens=3)[0, 3:]
    request = {"model": model, "messages": [{"role": "user", "content": "[/w5] [/w9] [/w7]"}], "max_tokens": 3}

    with serving(model, tmp_path, "--cb-num-blocks", "16", "--cb-max-batch-tokens", "32") as (server, port):
        answer = json.loads(ask(port, "/v1/chat/completions", request | {"temperature": 0}))["choices"][0]["message"]
        wait_for(server, lambda: {"decode", "write_cache"} <= timed_kernels(port))  # only paged steps write
    assert answer["content"] == transformers.AutoTokenizer.from_pretrained(model).decode(expected)
    assert server.returncode == 0
    assert not list(tmp_path.glob("weft-serve-*"))


@pytest.mark.parametrize(
    ("arguments", "settings", "message"),
    [
        (["./absent"], {}, "there is no folder ./absent"),
        (["m", "--", "--attn-implementation=sdpa"], {}, "sets --attn-implementation itself"),
        (["m", "--json"], {}, "no result to print as JSON"),
        (["m"], {"WEFT_METRICS_PORT": "9400"}, "unset WEFT_METRICS_PORT"),
        (["m"], {"PROMETHEUS_MULTIPROC_DIR": "absent"}, "PROMETHEUS_MULTIPROC_DIR='absent' is not a folder"),
    ],
)
def test_mistakes_are_named_before_anything_loads(arguments, settings, message, monkeypatch, capsys):
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    assert main(["serve", *arguments]) == 2
    assert message in capsys.readouterr().err
