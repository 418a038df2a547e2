import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from weft_attn._base import settings
from weft_attn._base.settings import SETTINGS, check_settings

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(autouse=True)
def no_settings(monkeypatch):
    for name in [name for name in os.environ if name.startswith("WEFT_")]:
        monkeypatch.delenv(name)


@pytest.mark.parametrize(
    ("name", "typed", "value"),
    [
        ("WEFT_CHECK", " True\r\n", True),
        ("WEFT_METRICS", "OFF", False),
        ("WEFT_METRICS", " ", True),
        ("WEFT_TIER", "Portable ", "portable"),
        ("WEFT_NUM_SPLITS", " 1\r", 1),
        ("WEFT_NUM_SPLITS", "", None),
        ("WEFT_VERIFY", "100", 100),
        ("WEFT_VERIFY", "0", 0),
        ("WEFT_METRICS_PORT", "9500", range(9500, 9501)),
        ("WEFT_METRICS_PORT", "9500 - 9507 ", range(9500, 9508)),
        ("WEFT_METRICS_HOST", "", "127.0.0.1"),
        ("WEFT_METRICS_HOST", " LocalHost", "localhost"),
        ("WEFT_METRICS_HOST", "::", "::"),
    ],
)
def test_values_as_people_type_them(name, typed, value, monkeypatch):
    monkeypatch.setenv(name, typed)
    check_settings()
    assert SETTINGS[name]() == value


@pytest.mark.parametrize(
    ("name", "typed"),
    [
        *((name, "not this") for name in SETTINGS),
        *(("WEFT_NUM_SPLITS", typed) for typed in ("0", "1025", "-1", "1.5", "²")),
        *(("WEFT_METRICS_PORT", typed) for typed in ("0", "65536", "9507-9500", "9500-")),
        ("WEFT_METRICS_HOST", "localhost:9400"),
    ],
)
def test_a_bad_value_names_its_variable(name, typed, monkeypatch):
    monkeypatch.setenv(name, typed)
    with pytest.raises(ValueError, match=f"{name} must be .*; got {typed!r}"):
        check_settings()


@pytest.mark.parametrize(
    ("name", "nearest"),
    [
        ("WEFT_NUM_SPLIT", "WEFT_NUM_SPLITS"),
        ("weft_tier", "WEFT_TIER"),
        ("WEFT_VERIFY ", "WEFT_VERIFY"),
        ("\ufeffWEFT_CHECK", "WEFT_CHECK"),
        ("WEFT_PORT", "WEFT_METRICS_PORT"),
    ],
)
def test_an_unknown_name_warns_with_the_nearest(name, nearest, monkeypatch):
    monkeypatch.setenv(name, "1")
    with pytest.warns(UserWarning, match=f"{re.escape(repr(name))} is not a setting.*nearest is {nearest}[.]"):
        check_settings()


@pytest.mark.parametrize("service", ["WEFT", "WEFT_CANARY", "WEFT_METRICS"])
def test_what_kubernetes_says_of_a_service_is_no_setting(service, monkeypatch):
    links = {
        "SERVICE_HOST": "10.0.0.7",
        "SERVICE_PORT": "8000",
        "SERVICE_PORT_HTTP": "8000",
        "PORT": "tcp://10.0.0.7:8000",
        "PORT_8000_TCP": "tcp://10.0.0.7:8000",
        "PORT_8000_TCP_PROTO": "tcp",
        "PORT_8000_TCP_PORT": "8000",
        "PORT_8000_TCP_ADDR": "10.0.0.7",
    }
    for suffix, value in links.items():
        monkeypatch.setenv(f"{service}_{suffix}", value)
    check_settings()
    assert not settings.metrics_ports()


@pytest.mark.parametrize(
    ("ours", "vllms", "expected"), [("", "", False), ("", "1", True), ("on", "0", True), ("0", "1", False)]
)
def test_batch_invariance_follows_vllms_unless_it_is_set(ours, vllms, expected, monkeypatch):
    monkeypatch.setenv("WEFT_BATCH_INVARIANT", ours)
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", vllms)
    assert settings.batch_invariant() is expected


def test_checking_needs_no_torch():
    program = "import sys, weft_attn._base.settings as s; s.check_settings(); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-P", "-c", program]).returncode == 0


def test_the_manual_lists_every_setting():
    page = (Path(__file__).parents[2] / "docs" / "settings.md").read_text(encoding="utf-8")
    assert sorted(re.findall(r"^\| `(WEFT_\w+)` \|", page, re.MULTILINE)) == sorted(SETTINGS)
