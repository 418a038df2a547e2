import pytest

from weft_attn.telemetry import _contained


@pytest.fixture(autouse=True)
def _nothing_was_said_yet(monkeypatch):
    monkeypatch.setattr(_contained, "_said", set())
