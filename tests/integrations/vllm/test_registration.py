"""Weft beside any vLLM: harmless unless selected, and clear about a version that it does not serve."""

import os
import subprocess
import sys
import types
from importlib.metadata import entry_points

import pytest

from weft_attn.integrations.vllm import _registration, register
from weft_attn.integrations.vllm._versions import refusal


@pytest.fixture(autouse=True)
def no_override(monkeypatch):
    monkeypatch.delenv("WEFT_ALLOW_UNTESTED", raising=False)


@pytest.fixture
def other_vllm(monkeypatch):
    """Installs a vLLM that has a version and none of the modules that we know."""

    def install(version, command_line):
        for name in [name for name in sys.modules if name.startswith("vllm.")]:
            monkeypatch.delitem(sys.modules, name)
        module = types.ModuleType("vllm")
        module.__version__ = version
        monkeypatch.setitem(sys.modules, "vllm", module)
        monkeypatch.setattr(sys, "argv", command_line.split())

    return install


def python(script, folder):
    environment = {**os.environ, "TMPDIR": str(folder)}
    result = subprocess.run([sys.executable, "-c", script], cwd=folder, env=environment, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()


@pytest.mark.parametrize("version", ["0.35.0", "0.35.2rc1", "0.36.0", "0.35.1.dev7+g1a2b3c4.cu129"])
def test_supported_versions(version):
    assert refusal(version) is None


@pytest.mark.parametrize("version", ["0.37.0", "0.350.0", "1.0.0", "dev"])
def test_newer_versions_can_be_tried(version, monkeypatch):
    assert version in refusal(version)
    assert "WEFT_ALLOW_UNTESTED=1" in refusal(version)
    monkeypatch.setenv("WEFT_ALLOW_UNTESTED", "1")
    assert refusal(version) is None


@pytest.mark.parametrize("version", ["0.34.1", "0.9.2"])
def test_older_versions_cannot(version, monkeypatch):
    monkeypatch.setenv("WEFT_ALLOW_UNTESTED", "1")
    assert "vllm==0.36.*" in refusal(version)
    assert "WEFT_ALLOW_UNTESTED" not in refusal(version)


@pytest.mark.parametrize("version", ["0.9.2", "0.35.0", "0.99.0"])
@pytest.mark.parametrize("flags", ["", "--attention-backend FLASH_ATTN", "--served-model-name WEFT"])
def test_a_server_that_does_not_select_weft_starts(other_vllm, monkeypatch, version, flags):
    other_vllm(version, f"vllm serve /models/backend/weft {flags}")
    monkeypatch.setenv("WEFT_ALLOW_UNTESTED", "mistyped")
    environment = dict(os.environ)
    register()
    assert os.environ == environment


@pytest.mark.parametrize(
    "flag", ["--attention-backend WEFT", "--attention_backend=weft", "--attention-config.backend WEFT"]
)
def test_selecting_weft_on_another_version_gives_one_message(other_vllm, caplog, flag):
    other_vllm("0.9.2", f"vllm serve model {flag} --port 1")
    with pytest.raises(SystemExit, match=r"supports vLLM 0\.35 to 0\.36, but this is vLLM 0\.9\.2"):
        register()
    assert not caplog.records


def test_selecting_weft_from_python_gives_the_same_message(other_vllm):
    other_vllm("0.99.0", "script.py")
    with pytest.raises(RuntimeError, match=r"this is vLLM 0\.99\.0"):
        _ = _registration.WeftBackend


@pytest.mark.vllm
def test_vllm_finds_the_entry_point():
    assert entry_points(group="vllm.general_plugins")["weft"].load() is register


@pytest.mark.vllm
def test_registration_is_light_and_survives_a_spawn(tmp_path):
    python(
        """
import os, pathlib, pickle, sys, threading, torch
from vllm.v1.attention.backends.registry import AttentionBackendEnum as Backends
from weft_attn.integrations.vllm import register

before = threading.active_count(), os.listdir(), pickle.dumps(Backends.FLASH_ATTN)
register()
register()
assert (threading.active_count(), os.listdir(), pickle.dumps(Backends.FLASH_ATTN)) == before
assert "weft_attn.integrations.vllm._backend" not in sys.modules
assert not [name for name in sys.modules if name.startswith("weft_attn.kernels")]
assert not torch.cuda.is_initialized()
pathlib.Path("member").write_bytes(pickle.dumps(Backends["WEFT"]))
""",
        tmp_path,
    )
    python("import pickle; assert pickle.load(open('member', 'rb')).get_class().get_name() == 'WEFT'", tmp_path)
