"""What the warps of a program hand each other in shared memory: work items, the resident keys, and each step's rows."""

from typing import NamedTuple

from weft_attn.kernels.hopper.backward.plan import KeyTile, Plan, load_key_tile
from weft_attn.kernels.hopper.backward.slots import STATISTICS
from weft_attn.kernels.hopper.gluon import ONE_WARP, Shared, barriers, gl, jit, mbarrier, reinterpret, swizzle
from weft_attn.kernels.hopper.rings import stage_of, wait_for

_STAGES = gl.constexpr(2)  # of rows
_FLAT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


class Ring(NamedTuple):
    """The barriers of a buffer's stages, which it fills in turn. Uses are numbered from the start of the program."""

    full: Shared
    empty: Shared


class Pipeline(NamedTuple):
    item: Shared  # a key tile's index times the KV heads, plus a head. -1 tells every warp to stop
    items: Ring
    k: gl.tuple  # one or two column tiles, each [1, keys, width]
    v: gl.tuple
    keys: Ring
    q: gl.tuple  # likewise [stages, rows, width]
    d_out: gl.tuple
    statistics: Shared  # [stages, STATISTICS, rows]
    rows: Ring


@jit
def make_ring(STAGES: gl.constexpr, WRITERS: gl.constexpr, READERS: gl.constexpr) -> Ring:
    return Ring(barriers(STAGES, WRITERS), barriers(STAGES, READERS))


@jit
def stages_of(buffers: gl.tuple, n: gl.tensor) -> gl.tuple:
    return [stage_of(buffer, n) for buffer in buffers]


@jit
def resident(buffer: Shared, n: gl.tensor, STAGE: gl.constexpr = 0) -> Shared:
    """One stage, by an index that seems to vary with n. Or else its products' descriptors are hoisted, and spill."""
    return buffer.index(STAGE + (n >> 31))


@jit
def acquire(ring: Ring, n: gl.tensor) -> None:
    """Wait until use n may fill its stage."""
    wait_for(ring.empty, n - ring.empty.shape[0])


@jit
def signal(barrier: Shared, n: gl.tensor) -> None:
    mbarrier.arrive(stage_of(barrier, n))


@jit
def allocate_tiles(
    DTYPE: gl.constexpr, STAGES: gl.constexpr, ROWS: gl.constexpr, WIDTH: gl.constexpr, REST: gl.constexpr
) -> gl.tuple:
    tiles: gl.tuple = (gl.allocate_shared_memory(DTYPE, [STAGES, ROWS, WIDTH], swizzle(WIDTH, 16)),)
    if REST:
        tiles += (gl.allocate_shared_memory(DTYPE, [STAGES, ROWS, REST], swizzle(REST, 16)),)
    return tiles


@jit
def make_pipeline(DTYPE: gl.constexpr, GEOMETRY: gl.constexpr) -> Pipeline:
    ROWS: gl.constexpr = GEOMETRY.tiling.rows
    KEYS: gl.constexpr = GEOMETRY.tiling.keys
    return Pipeline(
        gl.allocate_shared_memory(gl.int32, [1], _FLAT),
        make_ring(1, 1, 4 if GEOMETRY.fused else 2),
        allocate_tiles(DTYPE, 1, KEYS, GEOMETRY.columns, GEOMETRY.rest),
        allocate_tiles(DTYPE, 1, KEYS, GEOMETRY.values, 0),
        make_ring(1, 1, 2),
        allocate_tiles(DTYPE, _STAGES, ROWS, GEOMETRY.columns, GEOMETRY.rest),
        allocate_tiles(DTYPE, _STAGES, ROWS, GEOMETRY.values, 0),
        gl.allocate_shared_memory(gl.int32, [_STAGES, STATISTICS, ROWS], gl.NVMMASharedLayout(0, 32)),
        make_ring(_STAGES, 1, 2),
    )


@jit
def push_item(pipe: Pipeline, ordinal: gl.tensor, item: gl.tensor) -> None:
    acquire(pipe.items, ordinal)
    pipe.item.store(gl.full([1], item, gl.int32, ONE_WARP))
    signal(pipe.items.full, ordinal)


@jit
def pop_item(pipe: Pipeline, ordinal: gl.tensor) -> gl.tensor:
    wait_for(pipe.items.full, ordinal)
    item = gl.max(pipe.item.load(gl.BlockedLayout([1], [32], [gl.num_warps()], [0])), 0)
    signal(pipe.items.empty, ordinal)
    return item


@jit
def read_item(plan: Plan, item: gl.tensor, TILING: gl.constexpr) -> tuple[KeyTile, gl.tensor]:
    """Its key tile and its KV head. Fields that go unused are not loaded."""
    return load_key_tile(plan, item // TILING.kv_heads), item % TILING.kv_heads


@jit
def count_steps(tile: KeyTile, TILING: gl.constexpr) -> gl.tensor:
    return (tile.stop - tile.first) * TILING.group


@jit
def _from_last(tile: KeyTile, step: gl.tensor, TILING: gl.constexpr) -> gl.tensor:
    """What a step's number would be with no lead."""
    step += tile.lead * TILING.group
    return gl.where(step < count_steps(tile, TILING), step, step - count_steps(tile, TILING))


@jit
def step_rows(
    tile: KeyTile, kv_head: gl.tensor, step: gl.tensor, TILING: gl.constexpr
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """A step's row tile, head and slot."""
    step = _from_last(tile, step, TILING)
    row_tile, head = tile.stop - 1 - step // TILING.group, kv_head * TILING.group + step % TILING.group
    return row_tile, head, tile.first_slot + row_tile * TILING.head_blocks + head


@jit
def is_masked(tile: KeyTile, step: gl.tensor, TILING: gl.constexpr) -> gl.tensor:
    first, stop = tile.stop - tile.unmasked_stop, tile.stop - tile.unmasked_first
    step = _from_last(tile, step, TILING)
    return (step < first * TILING.group) | (step >= stop * TILING.group)


@jit
def load_statistic(pipe: Pipeline, n: gl.tensor, WHICH: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """One for each of step n's rows."""
    tile = stage_of(pipe.statistics, n)
    return reinterpret(tile, gl.int32, tile.shape, _FLAT).index(WHICH).load(LAYOUT)
