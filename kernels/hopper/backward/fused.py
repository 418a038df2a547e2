"""Heads of up to 128: each consumer has half of an item's keys, and stages half of each step's gradient of q."""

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
)
from weft_attn.kernels.hopper.backward.plan import Plan
from weft_attn.kernels.hopper.backward.slots import LINES
from weft_attn.kernels.hopper.backward.steps import (
    as_operand,
    dproducts,
    start_product,
    step_deltas,
    store_item,
    weigh_step,
    zeros,
)
from weft_attn.kernels.hopper.gluon import (
    Shared,
    barriers,
    fence_async_shared,
    gl,
    jit,
    swizzle,
    unpack,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from weft_attn.kernels.hopper.rings import stage_of, wait_for
from weft_attn.kernels.problem import Problem
from weft_attn.kernels.tiles.views import View


class Exchange(NamedTuple):
    """A step's gradient of q needs the gradients of both consumers' products."""

    d_products: Shared  # [1, keys, rows]
    written: Shared
    d_q: Shared  # [2 stages * 2 consumers, LINES, 32]
    staged: Ring


@jit
def make_exchange(DTYPE: gl.constexpr, GEOMETRY: gl.constexpr) -> Exchange:
    d_products = gl.allocate_shared_memory(DTYPE, [1, GEOMETRY.tiling.keys, GEOMETRY.tiling.rows], swizzle(64, 16))
    d_q = gl.allocate_shared_memory(gl.float32, [2 * 2, LINES, 32], swizzle(32, 32))
    return Exchange(d_products, barriers(1, 2), d_q, make_ring(2, 2, 1))


@jit
def _in_register_order(square: gl.tensor) -> gl.tensor:
    """A product's [64, 64] result as lines of 128 bytes, where threads take turns with four neighbouring registers."""
    return square.reshape([4, 2, 8, 8, 4, 2]).permute(3, 0, 2, 4, 1, 5).reshape([LINES, 32])


@jit
def _start_square(d_products: Shared, k: Shared, WG: gl.constexpr) -> gl.tensor:
    """This consumer's half of the step's gradient of q: of its columns, or else of its rows."""
    left = d_products if k.shape[1] == 128 else d_products.slice(WG * 64, 64, 1)
    right = k.slice(WG * 64, 64, 1) if k.shape[1] == 128 else k
    return warpgroup_mma(left.permute((1, 0)), right, zeros(64), use_acc=False, is_async=True)


@jit
def consume(
    pipe: Pipeline, exchange: Exchange, problem: Problem, plan: Plan, d_k: View, d_v: View, WG: gl.constexpr,
    GEOMETRY: gl.constexpr,
) -> None:  # fmt: skip
    """Five products a step. The gradient of q comes before that of K, which runs while it is staged."""
    TILING: gl.constexpr = GEOMETRY.tiling
    DTYPE: gl.constexpr = pipe.k[0].dtype
    ordinal, n = 0, 0
    item = pop_item(pipe, ordinal)
    while item >= 0:
        tile, _ = read_item(plan, item, TILING)
        k_sums, v_sums = zeros(GEOMETRY.columns), zeros(GEOMETRY.values)
        wait_for(pipe.keys.full, ordinal)
        for step in range(count_steps(tile, TILING)):
            k, v = resident(pipe.k[0], n).slice(WG * 64, 64), resident(pipe.v[0], n).slice(WG * 64, 64)
            q, d_out = stage_of(pipe.q[0], n), stage_of(pipe.d_out[0], n)
            wait_for(pipe.rows.full, n)
            products = start_product((k,), (q,))
            d_weights = start_product((v,), (d_out,))
            products = warpgroup_mma_wait(1, deps=[products])
            masked = is_masked(tile, step, TILING)
            weights, slopes = weigh_step(products, pipe, n, tile.start + WG * 64, masked, problem.scoring)
            weights, d_weights = unpack(weights, DTYPE, v_sums.type.layout), warpgroup_mma_wait(0, deps=[d_weights])
            d_products = as_operand(dproducts(slopes, d_weights, step_deltas(pipe, n, slopes), problem), k_sums, DTYPE)
            v_sums = warpgroup_mma(weights, d_out, v_sums, is_async=True)

            wait_for(exchange.staged.full, n - 1)  # both consumers have read those of the step before
            resident(exchange.d_products, n).slice(WG * 64, 64).store(d_products)
            fence_async_shared()
            signal(exchange.written, n)
            wait_for(exchange.written, n)
            square = _start_square(resident(exchange.d_products, n), resident(pipe.k[0], n), WG)
            k_sums = warpgroup_mma(d_products, q, k_sums, is_async=True)

            acquire(exchange.staged, n)
            stage_of(exchange.d_q, 2 * n + WG).store(_in_register_order(warpgroup_mma_wait(1, deps=[square])))
            fence_async_shared()
            signal(exchange.staged.full, n)
            k_sums, v_sums, weights, d_products = warpgroup_mma_wait(0, deps=[k_sums, v_sums, weights, d_products])
            signal(pipe.rows.empty, n)
            n += 1
        signal(pipe.keys.empty, ordinal)
        store_item(d_k, (k_sums,), problem.scoring.scale, plan, item, WG * 64, TILING)
        store_item(d_v, (v_sums,), problem.result.gain, plan, item, WG * 64, TILING)
        ordinal += 1
        item = pop_item(pipe, ordinal)
