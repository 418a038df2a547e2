import math

import pytest
import torch
from batches import DEVICE, DTYPES, QUANTISED, nans

import weft_attn


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("page_size", "dim", "value_dim"), [(16, 128, 128), (7, 40, 24)])
def test_writes_its_slots_and_nothing_else(dtype, page_size, dim, value_dim):
    torch.manual_seed(0)
    k, v = torch.randn(21, 3, dim + value_dim, device=DEVICE).to(dtype).split([dim, value_dim], -1)
    memory = nans(5, 3, page_size, dim + value_dim, dtype=dtype).transpose(1, 2)
    slots = torch.randperm(5 * page_size, device=DEVICE)[:21]
    slots[::4] = -1
    weft_attn.write_cache(k, v, *memory.split([dim, value_dim], -1), slots)

    expected = nans(5 * page_size, 3, dim + value_dim, dtype=dtype)
    expected[slots[slots >= 0]] = torch.cat([k, v], -1)[slots >= 0]
    torch.testing.assert_close(memory.flatten(0, 1), expected, rtol=0, atol=0, equal_nan=True)


def write(values, dtype, scale=None):
    """Write [tokens, heads, dim] values as K, one token a page."""
    cache = torch.zeros(len(values), 1, *values.shape[1:], device=DEVICE).to(dtype)
    weft_attn.write_cache(values, values, cache, cache.clone(), torch.arange(len(values), device=DEVICE), scale)
    return cache[:, 0].float()


@pytest.mark.parametrize("dtype", QUANTISED)
def test_every_float16_rounds_as_in_pytorch_and_saturates(dtype):
    values = torch.arange(2**16, device=DEVICE).short().view(torch.float16).view(-1, 1, 512)
    largest = 127 if dtype == torch.int8 else torch.finfo(dtype).max
    expected = values.float().nan_to_num().clamp(-largest, largest)
    assert torch.equal(write(values, dtype), expected.round() if dtype == torch.int8 else expected.to(dtype).float())


@pytest.mark.parametrize("scale", [0.5, [0.5], [0.5, 0.25]])
def test_values_are_divided_by_their_scale(scale):
    scale = scale if isinstance(scale, float) else torch.tensor(scale, device=DEVICE)
    values = torch.full((3, 2, 16), 6.0, device=DEVICE)
    assert torch.equal(write(values, torch.float8_e4m3fn, scale), values / torch.as_tensor(scale).to(DEVICE)[..., None])


@pytest.mark.parametrize(("dtype", "largest"), [(torch.float8_e4m3fn, 448), (torch.int8, 127)])
def test_scales_by_token_are_filled(dtype, largest):
    values = torch.tensor([[2 * largest, -4, math.inf, math.nan], [0, 0, 0, 0]], device=DEVICE)[:, None]
    scales = nans(2, 1, 1, dtype=torch.float32)
    assert write(values, dtype, scales).flatten().tolist() == [largest, -2, largest, 0, 0, 0, 0, 0]
    assert scales[0] == 2
    assert scales[1] > 0
