from dataclasses import FrozenInstanceError, replace

import pytest
import torch
from batches import DEVICE, Batch, assert_accurate

from weft_attn import Chip, Workload, choose_config
from weft_attn._base import chip as _chip
from weft_attn._base import shape as _shape
from weft_attn._dispatch.attention import Kernel
from weft_attn._heuristics import backward

H100, A100 = Chip("cuda", 90, 132, 232448), Chip("cuda", 80, 108, 166912)
RTX_3090, RTX_4090 = Chip("cuda", 86, 82, 101376), Chip("cuda", 89, 128, 101376)
DECODE = Workload(batch=1, queries=1, keys=32768, heads=32, kv_heads=8, head_dim=128, dtype=torch.bfloat16)
PREFILL = replace(DECODE, queries=4096, keys=4096)


def test_a_config_is_a_value():
    config = choose_config(DECODE, H100)
    assert {config: 1}[choose_config(DECODE, H100)] == 1
    assert "rows=16, keys=64" in repr(config)
    with pytest.raises(FrozenInstanceError):
        config.rows = 32


def test_the_choice_follows_the_chip():
    assert [choose_config(PREFILL, chip).tier for chip in (H100, A100)] == ["hopper", "portable"]
    assert [choose_config(DECODE, chip).grid for chip in (H100, A100)] == [264, 216]
    assert choose_config(PREFILL, H100).grid == 132


def test_mla_decode_has_a_hopper_kernel():
    mla = replace(DECODE, kv_heads=1, head_dim=576, value_dim=512, page_size=64)
    config = choose_config(mla, H100)
    assert (config.tier, config.grid) == ("hopper", 132)
    assert choose_config(replace(mla, batch_invariant=True), H100).tier == "portable"


def test_a_shape_that_no_hopper_kernel_takes_is_refused():
    with pytest.raises(ValueError, match="head sizes up to 256"):
        replace(choose_config(replace(PREFILL, head_dim=320), H100), tier="hopper")


def test_workspace_is_for_split_keys_alone():
    config = choose_config(DECODE, H100)
    assert config.workspace == 264 * (16 * (128 * 4 + 8) + 4)
    assert replace(config, partial_dtype=torch.bfloat16).workspace == 264 * (16 * (128 * 2 + 8) + 4)
    assert choose_config(replace(DECODE, batch=512), H100).workspace == 0


@pytest.mark.parametrize("chip", [H100, A100, RTX_3090])
def test_every_choice_fits(chip):
    for dim in 1, 40, 64, 128, 192, 256, 320, 512:
        for workload in DECODE, PREFILL, replace(PREFILL, batch_invariant=True), replace(DECODE, queries=16):
            assert choose_config(replace(workload, head_dim=dim), chip).shared_memory <= chip.shared_memory


def config_for(batch, **changes):
    (queries, keys), paged = batch.lengths[0], batch.layout == "paged"
    sizes = {"batch": len(batch.lengths), "queries": queries, "keys": keys, "page_size": 16 if paged else None}
    workload = Workload(**sizes, heads=4, kv_heads=2, head_dim=32, dtype=torch.float16)
    return replace(choose_config(workload, Chip.of(DEVICE)), **{"tier": "portable"} | changes)


@pytest.mark.parametrize(("layout", "queries"), [("dense", 1), ("paged", 1), ("paged", 40)])
def test_an_override_is_what_runs(layout, queries, monkeypatch):
    batch, seen, attend = Batch(layout, [(queries, 500)]), [], Kernel.first_launch
    config = config_for(batch, rows=32, keys=16, warps=2, stages=1, partial_dtype=torch.float16)
    monkeypatch.setattr(Kernel, "first_launch", lambda *arguments: seen.append(arguments) or attend(*arguments))
    batch.check(causal=True, config=config)
    ((kernel, *_, work),) = seen
    launch = kernel._choice.config
    assert (launch.tiling.rows, launch.tiling.keys, launch.warps, launch.stages) == (32, 16, 2, 1)
    assert work.programs == config.grid
    assert sum(buffer.nbytes for buffer in work.partials or ()) == config.workspace


def test_impossible_overrides_are_refused():
    batch = Batch("dense", [(1, 500)])
    with pytest.raises(ValueError, match="rows must be one of"):
        config_for(batch, rows=24)
    with pytest.raises(ValueError, match="shared memory"):
        batch.run(config=config_for(batch, keys=256, stages=8))
    with pytest.raises(ValueError, match="config was chosen for"):
        batch.run(config=choose_config(DECODE, H100))
    with pytest.raises(ValueError, match="Hopper kernel has no settings"):
        replace(choose_config(PREFILL, H100), keys=64)


@pytest.mark.parametrize("chip", [A100, RTX_3090, RTX_4090])
def test_the_choices_for_other_chips_are_right(chip, monkeypatch):
    monkeypatch.setattr(_chip, "_describe", lambda device: chip._replace(processors=4))
    batch = Batch("paged", [(1, 400), (70, 200)], dim=128)
    assert_accurate(*batch.compare(causal=True, **batch.quantise(torch.float8_e4m3fn, "head")))


def test_a_backward_pass_that_cannot_fit_is_refused():
    shape = _shape.make_shape(1, 1, 320, None, torch.float32, None, None)
    assert backward.configure(shape, A100, 0)
    with pytest.raises(NotImplementedError, match="needs 106496 bytes of shared memory, but the chip has 101376"):
        backward.configure(shape, RTX_3090, 0)


def test_an_old_chip_is_refused(monkeypatch):
    class Turing:
        major, minor, name = 7, 5, "T4"

    monkeypatch.setattr(_chip, "_INTERPRETED", False)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: Turing)
    with pytest.raises(ValueError, match="needs sm_80 or later; device cuda:7, T4, is sm_75"):
        Chip.of("cuda:7")


def test_a_few_drafts_over_short_contexts_take_the_lowest_tiles():
    drafts, a100 = replace(DECODE, batch=4, queries=16, keys=300, page_size=16), Chip("cuda", 80, 108, 166912)
    assert [choose_config(replace(drafts, batch=batch), a100).rows for batch in (4, 64)] == [16, 64]


@pytest.mark.parametrize(
    ("changes", "tier", "rows"),
    [
        ({"queries": 4}, "portable", 16),
        ({"queries": 5}, "hopper", 64),
        ({"queries": 16}, "hopper", 64),
        ({"queries": 16, "kv_heads": 4}, "hopper", 128),
        ({"queries": 5, "head_dim": 256}, "hopper", 128),
        ({"queries": 8, "kv_dtype": torch.int8}, "portable", 32),
        ({"dtype": torch.float8_e4m3fn}, "portable", 16),
        ({"dtype": torch.float8_e4m3fn, "keys": 500}, "hopper", 64),
        ({"dtype": torch.float8_e4m3fn, "keys": 200}, "portable", 16),
        ({"dtype": torch.float8_e4m3fn, "kv_heads": 4}, "hopper", 64),
        ({"dtype": torch.float8_e4m3fn, "head_dim": 64}, "hopper", 64),
        ({"dtype": torch.float8_e4m3fn, "head_dim": 256}, "hopper", 128),
        ({"head_dim": 192}, "hopper", 128),
        ({"head_dim": 192, "keys": 500}, "portable", 16),
        ({"head_dim": 512}, "hopper", 64),
        ({"head_dim": 512, "queries": 16, "kv_heads": 4}, "hopper", 128),
    ],
)
def test_which_decodes_the_hopper_prefills_take(changes, tier, rows):
    config = choose_config(replace(DECODE, page_size=16, **changes), H100)
    assert (config.tier, config.rows) == (tier, rows)


@pytest.mark.parametrize(("keys", "tile"), [(600, 128), (9000, 256)])
def test_long_decodes_over_narrow_fp8_heads_take_more_keys_at_once(keys, tile):
    config = choose_config(
        replace(DECODE, page_size=16, head_dim=64, dtype=torch.float8_e4m3fn, batch=8, keys=keys), H100
    )
    assert (config.tier, config.keys) == ("hopper", tile)
