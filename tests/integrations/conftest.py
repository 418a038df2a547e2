import pytest


@pytest.fixture
def no_interpreter(monkeypatch):
    """For work too large for Triton's interpreter: CPU tensors use the reference, and GPU tensors the kernels still."""
    from weft_attn._base import chip

    describe = chip._describe
    monkeypatch.setattr(chip, "_describe", lambda device: None if device.type == "cpu" else describe(device))
