import warnings

import pytest

from weft_attn._base import chip


@pytest.fixture
def no_interpreter(monkeypatch):
    """For work too large for Triton's interpreter: CPU tensors use the reference, and GPU tensors the kernels still."""
    describe = chip._describe
    monkeypatch.setattr(chip, "_describe", lambda device: None if device.type == "cpu" else describe(device))


@pytest.fixture
def mask_may_expand():
    """For a model that computes with its mask in some releases."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This model computes with its attention mask")
        yield
