"""`compare` passes honest rounding and fails planted faults. Attention is plain PyTorch here, which is quick."""

import functools

import pytest
import torch
from transformers import AttentionInterface

from weft_attn.integrations.cli._compare.probes import nudge
from weft_attn.integrations.cli._compare.tolerance import judge
from weft_attn.integrations.cli._compare.trial import Scores

from ..transformers.tiny_models import build, tokens

PAGE, LENGTH, PROMPTS, RUNS = 16, 96, 8, 8
FORMATS = {  # of the model, and of its cache
    "float32": (torch.float32, torch.float32),
    "float16": (torch.float16, torch.float16),
    "bfloat16": (torch.bfloat16, torch.bfloat16),
    "fp8": (torch.bfloat16, torch.float8_e4m3fn),
}


def attend(cache, module, q, k, v, mask, scaling, scale=1, hidden=None, rounds_weights=False, **_):
    """`hidden(row, key)` loses keys."""
    k, v = k.to(cache).float(), v.to(cache).float()
    row, key = torch.arange(LENGTH, device=q.device)[:, None], torch.arange(LENGTH, device=q.device)
    unseen = (key > row) | (hidden(row, key) & (key != row)) if hidden else key > row
    weights = (q.float() @ k.mT * scaling * scale).masked_fill(unseen, -torch.inf).softmax(-1)
    return ((weights.to(q.dtype).float() if rounds_weights else weights) @ v).to(q.dtype).transpose(1, 2), None


@functools.cache
def runs(precision, **changes):
    """All prompts count as one long one."""
    dtype, cache = FORMATS[precision]
    AttentionInterface.register("planted", functools.partial(attend, cache, **changes))
    model, prompts, scores = build("llama", "planted", dtype), tokens(PROMPTS, LENGTH), []
    for run in range(RUNS):
        nudge(model, run)
        logprobs = model(prompts).logits[:, :-1].float().log_softmax(-1).gather(2, prompts[:, 1:, None])
        nudge(model, run)
        scores.append(Scores([logprobs.flatten().tolist()], [[]], []))
    return scores


def share(precision, **changes):
    return max(error.share for error in judge(runs(precision), runs(precision, rounds_weights=True, **changes)))


@pytest.mark.parametrize("precision", FORMATS)
def test_honest_rounding_passes(precision):
    assert share(precision) < 0.8


@pytest.mark.parametrize("precision", FORMATS)
@pytest.mark.parametrize(
    "fault",
    [
        pytest.param({"scale": 1.1}, id="scale 10% over"),
        pytest.param({"scale": 0.9}, id="scale 10% under"),
        pytest.param({"hidden": lambda row, key: key // PAGE == 1}, id="second page lost"),
        pytest.param({"hidden": lambda row, key: key // PAGE == 5}, id="last page lost"),
        pytest.param({"hidden": lambda row, key: key % PAGE == PAGE - 1}, id="each page's last key lost"),
    ],
)
def test_a_planted_fault_fails(fault, precision):
    assert share(precision, **fault) > 1


@pytest.mark.parametrize(("precision", "scale"), [("float32", 1.001), ("float16", 1.01), ("bfloat16", 1.03)])
def test_a_finer_dtype_shows_a_smaller_fault(precision, scale):
    assert share(precision, scale=scale) > 1


def test_one_wrong_token_in_one_run_fails():
    first, *others = runs("bfloat16")
    wrong = Scores([[first.prefills[0][0] - 1, *first.prefills[0][1:]]], [[]], [])
    error, *_ = judge(runs("bfloat16"), [wrong, *others])
    assert error.mean < error.tolerance and error.share > 1
