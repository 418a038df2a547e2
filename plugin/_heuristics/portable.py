"""Chooses tiles and launch parameters. Every function is pure, of shapes and the chip: nothing is searched."""

import functools
from dataclasses import replace

import torch

from weft_attn._base.chip import Chip
from weft_attn._base.shape import Shape
from weft_attn._heuristics import hopper_prefill
from weft_attn.kernels.tiles.config import LaunchConfig, Tiling
from weft_attn.kernels.tiles.views import padded_width

DECODE_QUERIES = 16  # if no request has more, only the decode kernel runs
_SEGMENT_KEYS = 2048
SEGMENT_SCRATCH = 128 << 20


def _clamp(value: int, lowest: int, highest: int) -> int:
    return max(lowest, min(value, highest))


def _row_bytes(shape: Shape) -> tuple[int, int]:
    """Of a tile of q or k, and of a tile of v."""
    size = shape.product_dtype.itemsize
    return sum(shape.key_columns) * size, shape.value_columns * size


def shared_memory(config: LaunchConfig, shape: Shape, pair_bytes: int = 0) -> int:
    """A bound on the portable kernel's shared memory. Biases and masks add `pair_bytes` for each (row, key)."""
    (key_bytes, value_bytes), keys = _row_bytes(shape), config.tiling.keys
    rows = max(config.rows, config.shared_rows)
    stage = keys * (key_bytes + value_bytes + rows * pair_bytes)
    weights = rows * keys * shape.product_dtype.itemsize
    sweep = rows * key_bytes + config.stages * stage + weights
    return max(sweep, rows * shape.value_columns * 4)  # the output changes layout on its way out


def check_fits(config: LaunchConfig, shape: Shape, chip: Chip, pair_bytes: int = 0) -> None:
    if (needed := shared_memory(config, shape, pair_bytes)) > chip.shared_memory:
        raise ValueError(f"config needs up to {needed} bytes of shared memory, but the chip has {chip.shared_memory}")


def check_invariance(batch_invariant: bool, num_splits: int | None) -> None:
    if batch_invariant and num_splits is not None:
        raise ValueError("batch_invariant splits keys at fixed positions, so num_splits cannot be given with it")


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
    """One copy has to bring a whole tile, just as the tensor cores take it."""
    (columns, rest), in_one_page = shape.key_columns, (shape.page_size or 0) % keys == 0
    is_narrow = not rest and max(columns, shape.value_columns) <= 256
    return chip.has_tma and shape.kv_dtype.itemsize == 2 and is_narrow and in_one_page


def portable_config(
    shape: Shape, chip: Chip, rows: int, keys: int, stages: int, *, peels_masked_tiles: bool, invariant: bool = False
) -> LaunchConfig:
    tiling = Tiling(shape.kv_heads, shape.group, rows, min(shape.group, rows), keys, segment=_SEGMENT_KEYS * invariant)
    warps = 8 if rows * shape.value_columns >= 128 * 128 else 4
    copies = peels_masked_tiles and _can_use_tma(shape, chip, keys)
    return LaunchConfig(tiling, warps, stages, peels_masked_tiles, chip.capability >= 90, uses_tma=copies)


def _max_rows(shape: Shape, chip: Chip) -> int:
    """q has to leave shared memory to the keys, and the accumulator has to fit in registers."""
    q_bytes = 32768 if chip.shared_memory > 128 * 1024 else 16384
    width = max(shape.key_columns[0], shape.value_columns)
    most = 32 if shape.product_dtype == torch.float32 else 128
    return _clamp(q_bytes // (width * shape.product_dtype.itemsize), 16, most)


def _decode_rows(shape: Shape, chip: Chip, queries: int) -> int:
    return min(padded_width(queries * shape.group), 64, _max_rows(shape, chip))


def _stream_keys(shape: Shape) -> int:
    return 64 if max(_row_bytes(shape)) <= 256 else 32


def look_ahead(config: LaunchConfig, shape: Shape, chip: Chip) -> LaunchConfig:
    """Looking up pages takes every other stage of Triton's pipeline. Make up for that, if there is room."""
    deeper = replace(config, stages=5)
    fits = config.stages == 3 and shared_memory(deeper, shape) <= chip.shared_memory
    return deeper if shape.page_size and fits else config


def _invariant_launch(shape: Shape, chip: Chip, queries: int) -> LaunchConfig:
    """Equal bits take equal arithmetic, so prefill and decode have one tile of keys.

    They have one tile of rows too, except where both kinds of product are tested to agree: in 16 bits on Hopper.
    """
    rows, keys = _decode_rows(shape, chip, 64), _stream_keys(shape)
    config = fit(portable_config(shape, chip, rows, keys, 3, peels_masked_tiles=False, invariant=True), shape, chip)
    if queries > DECODE_QUERIES or chip.capability != 90 or not shape.dtype.itemsize == shape.kv_dtype.itemsize == 2:
        return config
    rows, keys = _decode_rows(shape, chip, queries), config.tiling.keys
    return portable_config(shape, chip, rows, keys, config.stages, peels_masked_tiles=False, invariant=True)


def for_tables(config: LaunchConfig, shape: Shape, chip: Chip, pair_bytes: int) -> LaunchConfig:
    """Run a chosen config's plan with masks or a bias. Beside a mask, Triton sums a low tile in another order."""
    if config.tiling.segment:
        tall = _invariant_launch(shape, chip, DECODE_QUERIES + 1)
        config = replace(config, min_rows=tall.rows, warps=tall.warps)
    return fit(replace(config, stages=min(config.stages, 3)), shape, chip, pair_bytes)


@functools.lru_cache(maxsize=1024)
def choose_launch(shape: Shape, chip: Chip, queries: int, invariant: bool, hopper: bool) -> LaunchConfig:
    """The launch for requests of up to `queries` tokens; any number above DECODE_QUERIES gives the same."""
    if invariant:
        return _invariant_launch(shape, chip, queries)
    if queries <= DECODE_QUERIES:
        rows = _decode_rows(shape, chip, queries)
        config = fit(portable_config(shape, chip, rows, _stream_keys(shape), 3, peels_masked_tiles=False), shape, chip)
        return look_ahead(config, shape, chip) if shape.kv_dtype.itemsize == 1 else config  # a tile is half the bytes
    if hopper:
        return look_ahead(hopper_prefill.config(shape), shape, chip)
    keys = 32 if shape.product_dtype == torch.float32 and chip.backend != "interpreter" else 64
    rows = _max_rows(shape, chip)
    if chip.capability == 90 and _can_use_tma(shape, chip, keys):
        rows = min(rows, 64)  # two programs fit a processor, and one's softmax overlaps the other's products
    config = fit(portable_config(shape, chip, rows, keys, 3, peels_masked_tiles=True), shape, chip)
    return config if config.uses_tma else look_ahead(config, shape, chip)


def _backward_tile(shape: Shape, chip: Chip, staying: int, passing: int, pair_bytes: int) -> tuple[int, int, int]:
    """Shrink a backward kernel to the chip. It holds `staying` rows or keys, and streams `passing` of the others."""
    row_bytes, stages = sum(_row_bytes(shape)), 3
    if chip.backend == "cuda" and (needed := 2 * 16 * row_bytes) > chip.shared_memory:  # AMD's holds them in turn
        raise NotImplementedError(
            f"the backward pass of {shape.dtype} heads of sizes {shape.head_dim} and {shape.value_dim} needs {needed} "
            f"bytes of shared memory, but the chip has {chip.shared_memory}: use a 16-bit dtype"
        )
    copies = 2 if chip.capability // 10 == 10 else 1  # for sm_100, Triton takes up to twice the buffers
    while (
        (staying + copies * stages * passing) * row_bytes + staying * passing * (4 + stages * pair_bytes)
    ) > chip.shared_memory:
        if stages > 2 or staying == passing == 16:
            stages -= 1
        elif staying > passing:
            staying //= 2
        else:
            passing //= 2
    return staying, passing, max(stages, 1)


@functools.lru_cache(maxsize=256)
def backward_launches(shape: Shape, chip: Chip, pair_bytes: int) -> tuple[LaunchConfig, LaunchConfig]:
    """For the gradient of q, and for those of K and V. Each keeps its sums in half of its registers."""
    most = 32 if shape.dtype == torch.float32 else 128
    key_columns, columns = sum(shape.key_columns), sum(shape.key_columns) + shape.value_columns
    rows, keys = (_clamp(2**15 // padded_width(width), 16, most) for width in (2 * key_columns, columns))
    rows, passing_keys, q_stages = _backward_tile(shape, chip, rows, min(rows, 64), pair_bytes)
    keys, passing_rows, k_stages = _backward_tile(shape, chip, keys, min(keys, 64), pair_bytes)
    by_queries = portable_config(shape, chip, rows, passing_keys, q_stages, peels_masked_tiles=True)
    by_keys = portable_config(shape, chip, passing_rows, keys, k_stages, peels_masked_tiles=True)
    q_warps, k_warps = 8 if rows == 128 else 4, 8 if keys * columns > 2**13 else 4
    return replace(by_queries, warps=q_warps), replace(by_keys, warps=k_warps)


def slot_bytes(config: LaunchConfig, shape: Shape) -> int:
    """One partial result: its rows of output, their peaks and totals, and a counter."""
    return config.tiling.rows * (shape.value_columns * config.partial_dtype.itemsize + 8) + 4


def decode_wave(chip: Chip) -> int:
    """Two programs a processor: one loads while the other starts or ends an item."""
    return 2 * chip.processors


def shared_rows(config: LaunchConfig, shape: Shape, chip: Chip) -> int:
    """Of a tile that reads a shared prefix in the same launch; 0 if none fits."""
    held = replace(config, stages=config.stages // 2 + 1)  # the stages that look up pages hold no keys
    tried = (replace(held, shared_rows=rows) for rows in (64, 32, 16) if rows <= _max_rows(shape, chip))
    return next((each.shared_rows for each in tried if shared_memory(each, shape) <= chip.shared_memory), 0)


def dense_splits(config: LaunchConfig, shape: Shape, chip: Chip, tiles: int, queries: int, keys: int) -> int:
    """Split a dense batch's keys until its programs fill the chip, but leave each enough to pay for its part."""
    if not tiles:
        return 1
    if queries > DECODE_QUERIES:
        is_chunk = keys >= max(4096, 2 * queries) and not config.tiling.segment
        return _clamp(min(chip.processors // tiles, keys // 1024), 1, 16) if is_chunk else 1
    if config.tiling.segment:
        parts = -(-keys // config.tiling.segment) + 1  # with one for leading keys
        return parts if parts > 2 and tiles * parts * slot_bytes(config, shape) <= SEGMENT_SCRATCH else 1
    return _clamp(min(decode_wave(chip) // tiles, keys // (2 * config.tiling.keys)), 1, 64)
