"""Which kernel runs a prefill on Hopper, and that the slower one never does in silence."""

import pytest
import torch
from batches import DEVICE, LAYOUTS, Batch, launches

from weft_attn import telemetry
from weft_attn._dispatch import attention
from weft_attn.telemetry import _recorder

pytestmark = pytest.mark.hopper


@pytest.fixture(autouse=True)
def _no_fallbacks_yet(monkeypatch):
    monkeypatch.setattr(_recorder, "_fallbacks", _recorder.Counter())
    monkeypatch.setattr(attention, "_failures", {})


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dim", [64, 96, 128])
def test_common_models_get_the_hopper_kernel(layout, dim):
    before = launches("prefill", "hopper")
    batch = Batch(layout, [(300, 700)] * 2, dim=dim, dtype=torch.bfloat16)
    batch.check(causal=True, window=(200, 0), softcap=30.0, sinks=torch.randn(4, device=DEVICE))
    assert launches("prefill", "hopper") == before + 1
    assert not telemetry.snapshot().fallbacks


@pytest.mark.parametrize(
    ("reason", "settings", "options"),
    [
        ("dtype", {"dtype": torch.float32}, {}),
        ("head_size", {"dim": 320}, {}),
        ("page_size", {"page_size": 7}, {}),
        ("options", {}, {"scale": -1.0}),
    ],
)
def test_fallbacks_are_logged_once_and_counted(reason, settings, options, caplog):
    batch = Batch("paged", [(40, 90)], **settings)
    batch.check(**options)
    batch.check(**options)
    assert telemetry.snapshot().fallbacks == {reason: 2}
    assert caplog.text.count("slower portable kernel") == 1
