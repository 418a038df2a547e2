"""Picks from the registry the kernel of each launch, its tiles and its schedule."""

import functools
from dataclasses import replace
from typing import NamedTuple

from weft_attn._base.chip import Chip
from weft_attn._base.limits import MAX_LENGTH
from weft_attn._base.shape import Shape
from weft_attn._heuristics import hopper_backward, invariant, portable, schedules, sparse
from weft_attn._heuristics.constraints import Constraints
from weft_attn._heuristics.hopper_prefill import takes_drafts
from weft_attn._heuristics.portable import DECODE_QUERIES
from weft_attn._heuristics.registry import (
    HEAD_512_DRAFTS,
    HOPPER_BACKWARD,
    HOPPER_DRAFTS,
    HOPPER_HEAD_512,
    HOPPER_PREFILL,
    HOPPER_PREFIXES,
    INVARIANT_DECODE,
    INVARIANT_KERNELS,
    INVARIANT_PREFIXES,
    KERNELS,
    PORTABLE,
    KernelSpec,
    Phase,
)
from weft_attn.kernels.planner.schedule import Schedule
from weft_attn.kernels.problem import Problem
from weft_attn.kernels.tiles.config import LaunchConfig

_LONG = DECODE_QUERIES + 1  # all longer requests get the same tiles
_DECODE_QUERIES_IN_A_MIX = 8  # beside longer ones, the portable decode takes requests of up to this many


class Fallback(NamedTuple):
    """Why a faster kernel did not take a launch."""

    reason: str  # its label in weft_fallbacks_total
    why: str  # it follows "the kernel"


class Choice(NamedTuple):
    kernel: KernelSpec
    config: LaunchConfig
    fallback: Fallback | None


class SubBatchChoice(NamedTuple):
    choice: Choice
    schedule: Schedule
    prefixes: Choice | None = None  # a launch before it, for the prefixes that many rows share


def refusal(
    kernel: KernelSpec, shape: Shape, features: frozenset[str], problem: Problem | None, failure: str | None = None
) -> Fallback | None:
    reason, missing = kernel.shape_reason(shape), sorted(features - kernel.features)
    if reason is None and missing:
        reason = "num_splits" if "num_splits" in missing else "options"
        return Fallback(kernel.reason_prefix + reason, f"takes no {', '.join(missing)}")
    if reason is None and problem is not None:
        reason = kernel.layout_reason(problem)
    if reason is None and failure is not None:
        return Fallback(f"{kernel.reason_prefix}compile_error", f"did not compile: {failure}")
    return None if reason is None else Fallback(kernel.reason_prefix + reason, f"needs {kernel.needs[reason]}")


def choose_kernel(
    phase: Phase, shape: Shape, chip: Chip, constraints: Constraints, problem: Problem | None = None
) -> tuple[KernelSpec, Fallback | None]:
    """The fastest that takes the call, and why the first to refuse it did."""
    fallback, kernels = None, INVARIANT_KERNELS if constraints.batch_invariant else KERNELS
    for kernel in () if constraints.portable or constraints.forced else kernels:  # asking for it is no fallback
        if kernel.tier != "portable" and kernel.phase == phase and kernel.applies(shape, chip):
            if (refused := refusal(kernel, shape, constraints.features, problem)) is None:
                return kernel, fallback
            fallback = fallback or refused
    return PORTABLE[phase], fallback


def as_decode(prefill: KernelSpec, shape: Shape, constraints: Constraints) -> KernelSpec | None:
    """The form in which a shape's prefill kernel takes a planned batch of decodes, if it does."""
    if constraints.num_splits or (constraints.max_query_length or MAX_LENGTH) > DECODE_QUERIES:
        return None
    if prefill is HOPPER_HEAD_512:
        return HEAD_512_DRAFTS
    return HOPPER_DRAFTS if prefill is HOPPER_PREFILL and takes_drafts(shape, constraints) else None


def _choose(
    phase: Phase, shape: Shape, chip: Chip, constraints: Constraints, queries: int, problem: Problem | None = None
) -> Choice:
    kernel, fallback = choose_kernel(phase, shape, chip, constraints, problem)
    is_portable_invariant = constraints.batch_invariant and kernel.tier == "portable"
    configure = invariant.configure_portable if is_portable_invariant else kernel.configure
    return Choice(kernel, constraints.forced or configure(shape, chip, min(queries, _LONG)), fallback)


def select_dense(
    shape: Shape, chip: Chip, constraints: Constraints, queries: int, problem: Problem | None = None
) -> Choice:
    """The launch of a dense batch. It needs no plan, so a kernel that is fallen back to has its own tiles."""
    return _choose("decode" if queries <= DECODE_QUERIES else "prefill", shape, chip, constraints, queries, problem)


def select_sparse(shape: Shape, chip: Chip, constraints: Constraints, problem: Problem) -> Choice:
    kernel, config, fallback = _choose("sparse", shape, chip, constraints, 1, problem)
    if kernel.tier == "hopper":
        config = sparse.for_batch(config, shape, chip, len(problem.q.base))
    return Choice(kernel, config, fallback)


def select_backward(
    shape: Shape, chip: Chip, constraints: Constraints, queries: int, problem: Problem, failure: str | None
) -> tuple[bool, Fallback | None]:
    """Whether the Hopper kernel takes a backward pass, and else why not. The mean request has `queries`."""
    if constraints.portable or not (
        HOPPER_BACKWARD.applies(shape, chip) and hopper_backward.is_faster(shape, chip, queries)
    ):
        return False, None
    fallback = refusal(HOPPER_BACKWARD, shape, constraints.features, problem, failure)
    return fallback is None, fallback


@functools.lru_cache(maxsize=256)
def select(shape: Shape, chip: Chip, constraints: Constraints) -> tuple[SubBatchChoice, ...]:
    """The launches of a planned batch: one for all requests, or one for decodes and then one for prefills."""

    def scheduled(choice: Choice, **sizes: int) -> tuple[Choice, Schedule]:
        config, schedule = choice.kernel.schedule(choice.config, shape, chip, constraints)
        return choice._replace(config=config), replace(schedule, **sizes)  # type: ignore[arg-type]

    longest, forced = constraints.max_query_length or MAX_LENGTH, constraints.forced
    decode = _choose("decode", shape, chip, constraints, longest)
    prefill = _choose("prefill", shape, chip, constraints, longest)
    persistent = prefill.kernel is HOPPER_PREFILL
    if drafts := as_decode(prefill.kernel, shape, constraints):
        decode = Choice(drafts, drafts.configure(shape, chip, longest), None)
    elif constraints.tiny and decode.kernel.tier == "portable" and not constraints.batch_invariant:
        decode = _choose("decode", shape, chip, constraints, 1)
    is_decode_config = forced is not None and not (forced.peels_masked_tiles or constraints.batch_invariant)
    if longest <= decode.kernel.max_queries or is_decode_config:
        decode, stream = scheduled(decode)
        tall = HOPPER_PREFIXES if constraints.many_rows and persistent and decode.kernel.tier == "portable" else None
        if stream.shared and (kernel := INVARIANT_PREFIXES if decode.kernel is INVARIANT_DECODE else tall):
            prefixes = Choice(kernel, kernel.configure(shape, chip, longest), None)
            return (SubBatchChoice(decode, schedules.with_tall(stream, prefixes.config, chip), prefixes),)
        return (SubBatchChoice(decode, stream),)
    if constraints.batch_invariant or forced:
        return (SubBatchChoice(*scheduled(prefill)),)

    prefill, tiles = scheduled(prefill)
    if constraints.num_splits is None:
        tiles = schedules.splitting_chunks(tiles, prefill.config, shape, chip, halves=persistent and shape.bits > 4)
        if prefill.kernel.tier == "hopper" and constraints.few_decodes:
            return (SubBatchChoice(prefill, tiles),)
    if persistent:  # it takes some of the SMs. On the others, the decode needs more loads in flight to fill the bus
        decode = decode._replace(config=portable.look_ahead(decode.config, shape, chip))
    limit = decode.kernel.max_queries
    if decode.kernel.tier == "portable":
        tokens = decode.config.tiling.tokens
        limit = max(tokens, min(2 * tokens, _DECODE_QUERIES_IN_A_MIX) if persistent else _DECODE_QUERIES_IN_A_MIX)
    (decode, stream), tiles = scheduled(decode, max_tokens=limit), replace(tiles, min_tokens=limit + 1)
    if persistent and constraints.num_splits is None:
        stream, tiles = schedules.side_by_side(stream, tiles, shape)
    if persistent and shape.bits == 4:
        tiles = schedules.with_scratch(tiles, shape, constraints)
    return SubBatchChoice(decode, stream), SubBatchChoice(prefill, tiles)


def refine(
    choice: Choice, shape: Shape, chip: Chip, constraints: Constraints, problem: Problem, failure: str | None = None
) -> Choice:
    """Fit a choice to a call, whose features `constraints` now holds. Any plan runs on the portable kernel.

    `failure` is the error with which the chosen kernel has failed to compile.
    """
    kernel, config, fallback = choice
    if kernel.tier != "portable":
        fallback = refusal(kernel, shape, constraints.features, problem, failure)
        if fallback is None:
            return choice
        kernel = PORTABLE[kernel.phase]
    if refused := refusal(kernel, shape, constraints.features, problem):
        raise NotImplementedError(f"Weft's portable kernel {refused.why}")
    if fallback and choice.kernel is not HOPPER_PREFILL:
        config = portable.fit(config, shape, chip)
    if config.tiling.segment and problem.masking.has_tables and not constraints.forced:
        config = invariant.for_tables(config, shape, chip)
    return Choice(kernel, portable.for_call(config, shape, chip, problem, constraints.forced is not None), fallback)
