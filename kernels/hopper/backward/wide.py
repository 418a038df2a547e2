"""Heads over 128: one consumer sums the gradient of V, and hands its weights to the other, which sums that of K."""

from typing import NamedTuple

from weft_attn.kernels.hopper.backward.pipeline import (
    Pipeline,
    Ring,
    acquire,
    count_steps,
    is_masked,
    make_ring,
    pop_item,
    read_item,
    resident,
    signal,
    stages_of,
)
from weft_attn.kernels.hopper.backward.plan import Plan
from weft_attn.kernels.hopper.backward.steps import (
    accumulate,
    dproducts,
    start_product,
    step_deltas,
    store_item,
    weigh_step,
    zero_sums,
)
from weft_attn.kernels.hopper.gluon import Shared, gl, jit, product_layout, unpack, warpgroup_mma_wait
from weft_attn.kernels.hopper.rings import wait_for
from weft_attn.kernels.problem import Problem
from weft_attn.kernels.tiles.views import View

# A thread's four neighbouring registers lie side by side, and then come those of the next thread.
_BY_THREAD = gl.constexpr(
    gl.SharedLinearLayout(
        [[0, 1], [8, 0], [0, 2], [0, 4], [1, 0], [2, 0], [4, 0], [16, 0], [32, 0], [0, 8], [0, 16], [0, 32]]
    )
)


class Handover(NamedTuple):
    slopes: Shared  # float32 [64, 64], as `weigh` gives them
    ring: Ring


@jit
def make_handover() -> Handover:
    return Handover(gl.allocate_shared_memory(gl.float32, [64, 64], _BY_THREAD), make_ring(1, 1, 1))


@jit
def _multiply(keys: gl.tuple, rows: gl.tuple, n: gl.tensor) -> gl.tensor:
    return warpgroup_mma_wait(0, deps=[start_product([resident(tile, n) for tile in keys], stages_of(rows, n))])


@jit
def sum_values(
    pipe: Pipeline, handover: Handover, problem: Problem, plan: Plan, d_v: View, GEOMETRY: gl.constexpr
) -> None:
    TILING: gl.constexpr = GEOMETRY.tiling
    ordinal, n = 0, 0
    item = pop_item(pipe, ordinal)
    while item >= 0:
        tile, _ = read_item(plan, item, TILING)
        sums = zero_sums(pipe.v)
        wait_for(pipe.keys.full, ordinal)
        for step in range(count_steps(tile, TILING)):
            wait_for(pipe.rows.full, n)
            products = _multiply(pipe.k, pipe.q, n)
            weights, slopes = weigh_step(products, pipe, n, tile.start, is_masked(tile, step, TILING), problem.scoring)
            acquire(handover.ring, n)
            handover.slopes.store(slopes)
            signal(handover.ring.full, n)
            sums = accumulate(sums, unpack(weights, pipe.q[0].dtype, sums[0].type.layout), stages_of(pipe.d_out, n))
            signal(pipe.rows.empty, n)
            n += 1
        signal(pipe.keys.empty, ordinal)
        store_item(d_v, sums, problem.result.gain, plan, item, 0, TILING)
        ordinal += 1
        item = pop_item(pipe, ordinal)


@jit
def sum_keys(
    pipe: Pipeline, handover: Handover, problem: Problem, plan: Plan, d_k: View, GEOMETRY: gl.constexpr
) -> None:
    TILING: gl.constexpr = GEOMETRY.tiling
    ordinal, n = 0, 0
    item = pop_item(pipe, ordinal)
    while item >= 0:
        tile, _ = read_item(plan, item, TILING)
        sums = zero_sums(pipe.k)
        wait_for(pipe.keys.full, ordinal)
        for _step in range(count_steps(tile, TILING)):
            wait_for(pipe.rows.full, n)
            d_weights = _multiply(pipe.v, pipe.d_out, n)
            wait_for(handover.ring.full, n)
            slopes = handover.slopes.load(product_layout(64))
            d_products = dproducts(slopes, d_weights, step_deltas(pipe, n, slopes), problem)
            signal(handover.ring.empty, n)
            sums = accumulate(sums, d_products, stages_of(pipe.q, n))
            signal(pipe.rows.empty, n)
            n += 1
        signal(pipe.keys.empty, ordinal)
        store_item(d_k, sums, problem.scoring.scale, plan, item, 0, TILING)
        ordinal += 1
        item = pop_item(pipe, ordinal)
