"""Tiles under batch invariance. Equal bits take equal arithmetic, so every launch of a shape has one tile of keys."""

import functools
from dataclasses import replace

import torch

from weft_attn._base.chip import Chip
from weft_attn._base.shape import Shape
from weft_attn._heuristics import hopper_prefill, portable
from weft_attn._heuristics.portable import DECODE_QUERIES
from weft_attn.kernels.hopper.prefill.geometry import MAX_KEYS, ROWS
from weft_attn.kernels.problem import Problem
from weft_attn.kernels.tiles.config import LaunchConfig, Tiling

NEEDS = hopper_prefill.NEEDS | {
    "window": f'with batch_invariant, a window of {MAX_KEYS} keys or more, and not causal="top_left"'
}


def _has_free_rows(shape: Shape, chip: Chip) -> bool:
    """Whether low and tall tiles, which take different kinds of product, are tested to agree."""
    return chip.capability == 90 and shape.dtype in (torch.float16, torch.bfloat16) and shape.bits == 16


def suits_hopper(shape: Shape, chip: Chip) -> bool:
    return _has_free_rows(shape, chip) and max(shape.head_dim, shape.value_dim) <= 256


def suits_hopper_decode(shape: Shape, chip: Chip) -> bool:
    """Decodes that are not paged come from eager models, where the host's time for descriptors would count."""
    return suits_hopper(shape, chip) and shape.page_size is not None and shape.group <= ROWS // 2


def layout_reason(problem: Problem) -> str | None:
    """Keys that begin and end within one copy would start a tile of their own, off the multiples of its size."""
    band = problem.masking.band
    is_narrow = band.left is not None and (band.left + 1 < MAX_KEYS or band.top_left.value)
    return "window" if is_narrow else hopper_prefill.layout_reason(problem)


@functools.lru_cache(maxsize=256)
def configure_portable(shape: Shape, chip: Chip, queries: int) -> LaunchConfig:
    """Where the Hopper kernel could run, its tile of keys, so that a call that falls back keeps its bits."""
    make = functools.partial(portable.make_config, shape, chip, peels_masked_tiles=False, invariant=True)
    rows = portable.decode_rows(shape, chip, 64)
    if suits_hopper(shape, chip):
        config = make(rows, hopper_prefill.geometry(shape).keys, 3)
        config = config if portable.shared_memory(config, shape) <= chip.shared_memory else replace(config, stages=2)
    else:
        config = portable.fit(make(rows, portable.stream_keys(shape), 3), shape, chip)
    if queries > DECODE_QUERIES or not _has_free_rows(shape, chip):
        return config
    return make(portable.decode_rows(shape, chip, queries), config.tiling.keys, config.stages)


def tall(shape: Shape, chip: Chip) -> LaunchConfig:
    return configure_portable(shape, chip, DECODE_QUERIES + 1)


def _on_hopper(tiling: Tiling, shape: Shape, chip: Chip, queries: int) -> LaunchConfig:
    """The Hopper kernel's row tiles, which the portable kernel would take in parts."""
    config = configure_portable(shape, chip, queries)
    tiling = replace(tiling, keys=config.tiling.keys, segment=config.tiling.segment)
    return replace(config, tiling=tiling, product_rows=config.rows)


@functools.lru_cache(maxsize=256)
def configure_prefill(shape: Shape, chip: Chip, queries: int) -> LaunchConfig:
    return _on_hopper(hopper_prefill.configure(shape, chip, queries).tiling, shape, chip, queries)


@functools.lru_cache(maxsize=256)
def configure_decode(shape: Shape, chip: Chip, queries: int) -> LaunchConfig:
    return _on_hopper(hopper_prefill.drafts_tiling(shape, queries, ROWS), shape, chip, queries)


def configure_prefixes(shape: Shape, chip: Chip, queries: int) -> LaunchConfig:
    tiling = hopper_prefill.configure_prefixes(shape, chip, queries).tiling
    return replace(_on_hopper(tiling, shape, chip, queries), only_prefixes=True)


def for_tables(config: LaunchConfig, shape: Shape, chip: Chip) -> LaunchConfig:
    """Beside a mask, Triton sums a low tile in another order."""
    return replace(config, product_rows=max(tall(shape, chip).rows, config.rows), warps=tall(shape, chip).warps)
