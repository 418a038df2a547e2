"""The tiles and launch parameters of the portable kernel."""

import functools
from collections.abc import Callable
from dataclasses import replace

import torch

from weft_attn._base.chip import Chip
from weft_attn._base.shape import Shape, row_bytes
from weft_attn.kernels.problem import Problem
from weft_attn.kernels.steps.planes import goes_by_planes
from weft_attn.kernels.steps.tma import suits_tma
from weft_attn.kernels.tiles.config import LaunchConfig, Tiling
from weft_attn.kernels.tiles.views import padded_width

DECODE_QUERIES = 16  # if no request has more, a batch is all decodes
_SEGMENT_KEYS = 2048
SEGMENT_SCRATCH = 128 << 20
_NIBBLE_EXTRAS = 32  # bytes a key: its page, and second copies of its scales


def clamp(value: int, lowest: int, highest: int) -> int:
    return max(lowest, min(value, highest))


def tile_row_bytes(shape: Shape) -> tuple[int, int]:
    """Of a tile of q or k, and of a tile of v."""
    size = shape.product_dtype.itemsize
    return sum(shape.key_columns) * size, shape.value_columns * size


def shared_memory(config: LaunchConfig, shape: Shape, pair_bytes: int = 0) -> int:
    """A bound on the portable kernel's shared memory. Biases and masks add `pair_bytes` for each (row, key)."""
    (key_bytes, value_bytes), keys = tile_row_bytes(shape), config.tiling.keys
    rows = max(config.rows, config.shared_rows)
    stage = keys * (key_bytes + value_bytes + rows * pair_bytes)
    weights, unpacked = rows * keys * shape.product_dtype.itemsize, 0
    if shape.bits == 4:  # the stages hold codes, and only a tile that does not go by planes is stored in 16 bits
        columns = sum(shape.key_columns), shape.value_columns
        stage = keys * (sum(row_bytes(shape.kv_dtype, *columns)) + _NIBBLE_EXTRAS + rows * pair_bytes)
        unpacked = (
            0 if goes_by_planes(min(columns), rows) and shape.formats[0].bits == 4 else keys * (key_bytes + value_bytes)
        )
    mainloop = rows * key_bytes + config.stages * stage + weights + unpacked
    return max(mainloop, rows * shape.value_columns * 4)  # the output changes layout on its way out


def check_fits(config: LaunchConfig, shape: Shape, chip: Chip, pair_bytes: int = 0) -> None:
    if (needed := shared_memory(config, shape, pair_bytes)) > chip.shared_memory:
        raise ValueError(f"config needs up to {needed} bytes of shared memory, but the chip has {chip.shared_memory}")


@functools.lru_cache(maxsize=1024)
def fit(config: LaunchConfig, shape: Shape, chip: Chip, pair_bytes: int = 0) -> LaunchConfig:
    """Shrink a config's key tiles and pipeline to the chip's shared memory. The result can run the same plan."""
    while shared_memory(config, shape, pair_bytes) > chip.shared_memory:
        keys, stages = config.tiling.keys, config.stages
        if keys > 32 or (stages <= 2 and keys > 16):
            config = replace(config, tiling=replace(config.tiling, keys=keys // 2))
        elif stages > 1:
            config = replace(config, stages=stages - 1)
        else:
            break
    return config


def _can_use_tma(shape: Shape, chip: Chip, keys: int) -> bool:
    """One TMA copy has to bring a whole tile, just as the tensor cores take it."""
    (columns, rest), in_one_page = shape.key_columns, (shape.page_size or 0) % keys == 0
    is_narrow = not rest and max(columns, shape.value_columns) <= 256
    return chip.has_tma and shape.bits == 16 and is_narrow and in_one_page


def make_config(
    shape: Shape, chip: Chip, rows: int, keys: int, stages: int, *, peels_masked_tiles: bool, invariant: bool = False
) -> LaunchConfig:
    tiling = Tiling(shape.kv_heads, shape.group, rows, min(shape.group, rows), keys, segment=_SEGMENT_KEYS * invariant)
    warps = 8 if max(rows, 32) * shape.value_columns >= 128 * 128 else 4
    copies = peels_masked_tiles and _can_use_tma(shape, chip, keys)
    return LaunchConfig(tiling, warps, stages, peels_masked_tiles, chip.capability >= 90, uses_tma=copies)


def _max_rows(shape: Shape, chip: Chip) -> int:
    """q has to leave shared memory to the keys, and the accumulator has to fit in registers."""
    q_bytes = 32768 if chip.shared_memory > 128 * 1024 else 16384
    width = max(shape.key_columns[0], shape.value_columns)
    most = 32 if shape.product_dtype == torch.float32 else 128
    return clamp(q_bytes // (width * shape.product_dtype.itemsize), 16, most)


def decode_rows(shape: Shape, chip: Chip, queries: int) -> int:
    return min(padded_width(queries * shape.group), 64, _max_rows(shape, chip))


def stream_keys(shape: Shape) -> int:
    return 64 if max(tile_row_bytes(shape)) <= 256 else 32


def look_ahead(config: LaunchConfig, shape: Shape, chip: Chip) -> LaunchConfig:
    """Looking up pages takes every other stage of Triton's pipeline. Make up for that, if there is room."""
    deeper = replace(config, stages=5)
    fits = config.stages == 3 and shared_memory(deeper, shape) <= chip.shared_memory
    return deeper if shape.page_size and fits else config


def _nibble_decode(shape: Shape, chip: Chip, rows: int) -> LaunchConfig:
    """Instructions are the limit, not bytes. So few tiles are masked, and few warps each read every key's scales."""
    warps = 2 if rows * shape.value_columns <= 16 * 128 else 4
    config = make_config(shape, chip, rows, warps // 2 * stream_keys(shape), 3, peels_masked_tiles=True)
    return look_ahead(fit(replace(config, warps=warps), shape, chip), shape, chip)


@functools.lru_cache(maxsize=256)
def decode(shape: Shape, chip: Chip, queries: int) -> LaunchConfig:
    """Beside prefills, most requests have one query."""
    rows = decode_rows(shape, chip, 1 if queries > DECODE_QUERIES else queries)
    keys = stream_keys(shape)
    if shape.bits == 4 and rows <= 32:
        return _nibble_decode(shape, chip, rows)
    if chip.capability == 90 and rows <= 32 and max(tile_row_bytes(shape)) <= 128:
        keys = 128
    elif chip.capability == 90 and rows == 16 and shape.key_bytes() <= 512:  # wide heads in 8 bits
        keys = 64
    config = fit(make_config(shape, chip, rows, keys, 3, peels_masked_tiles=False), shape, chip)
    return look_ahead(config, shape, chip) if shape.bits < 16 else config  # a tile is half the bytes


@functools.lru_cache(maxsize=256)
def prefill(shape: Shape, chip: Chip, queries: int) -> LaunchConfig:
    keys = 32 if shape.product_dtype == torch.float32 and chip.backend != "interpreter" else 64
    rows = _max_rows(shape, chip)
    if chip.capability == 90 and _can_use_tma(shape, chip, keys):
        rows = min(rows, 64)  # two programs fit an SM, and one's softmax overlaps the other's products
    config = fit(make_config(shape, chip, rows, keys, 3, peels_masked_tiles=True), shape, chip)
    return config if config.uses_tma else look_ahead(config, shape, chip)


def table_bytes(problem: Problem) -> int:
    """What the masks and the bias hold for each query and key."""
    masking = problem.masking
    return sum(table.base.itemsize for table in (masking.allowed, masking.allowed_bits, masking.bias) if table)


def for_call(config: LaunchConfig, shape: Shape, chip: Chip, problem: Problem, forced: bool) -> LaunchConfig:
    """Run a config's plan with a call's layout, masks and bias."""
    if config.uses_tma:  # tables can hide any key, and a hidden key must not be loaded
        cache = problem.cache
        is_plain = not (problem.masking.has_tables or cache.latent or cache.v_scale)
        config = replace(config, uses_tma=is_plain and suits_tma(cache.k.base) and suits_tma(cache.v.base))
    if problem.masking.bias:
        config = replace(config, tiling=replace(config.tiling, keeps_row_sums=True), merge_tokens=0)
    if not problem.masking.has_tables:
        return config
    if forced:
        check_fits(config, shape, chip, table_bytes(problem))
        return config
    return fit(replace(config, stages=min(config.stages, 3)), shape, chip, table_bytes(problem))


def slot_bytes(config: LaunchConfig, shape: Shape) -> int:
    """One partial result: its rows of output, their row maxima and sums, and a counter."""
    return config.tiling.rows * (shape.value_columns * config.partial_dtype.itemsize + 8) + 4


def decode_wave(config: LaunchConfig, chip: Chip) -> int:
    """Eight warps an SM, which its registers always hold. One program loads while another starts or ends an item."""
    return max(8 // max(config.warps, 2), 1) * chip.processors


def shared_rows(config: LaunchConfig, shape: Shape, chip: Chip) -> int:
    """Of a tile that reads a shared prefix in the same launch; 0 if none fits.

    It is lower where that keeps two programs an SM.
    """
    held = replace(config, stages=config.stages // 2 + 1)  # the stages that look up pages hold no keys
    most = min(_max_rows(shape, chip), 32 if shape.bits == 4 and shape.group <= 16 else 64)  # see `goes_by_planes`
    tried = (replace(held, shared_rows=rows) for rows in (64, 32, 16) if rows <= most)
    fitting = [each.shared_rows for each in tried if shared_memory(each, shape) <= chip.shared_memory]
    room = chip.shared_memory // 2 - held.stages * config.tiling.keys * shape.key_bytes()
    paired = [rows for rows in fitting if 2 * shape.group <= rows <= room // tile_row_bytes(shape)[0]]
    return next(iter(paired + fitting), 0)


def dense_splitter(
    config: LaunchConfig, shape: Shape, chip: Chip, tiles: int, queries: int, num_splits: int | None
) -> Callable[[int], int]:
    """The splits of a dense batch by its keys: enough to fill the chip, while each has keys enough to pay for it."""
    segment = config.tiling.segment
    if num_splits or (segment and queries > DECODE_QUERIES):
        return lambda keys: num_splits or 1
    if segment:  # with one more for leading keys
        limit = SEGMENT_SCRATCH // (tiles * slot_bytes(config, shape))
        return lambda keys: splits if 2 < (splits := -(-keys // segment) + 1) <= limit else 1
    if queries > DECODE_QUERIES:
        limit = min(chip.processors // tiles, 16)
        return lambda keys: (keys >= max(4096, 2 * queries) and min(keys // 1024, limit)) or 1
    limit, share = min(decode_wave(config, chip) // tiles, 64), 2 * config.tiling.keys
    return lambda keys: min(keys // share, limit) or 1
