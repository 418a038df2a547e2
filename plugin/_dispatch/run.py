"""Which kernel runs a launch. On Hopper, a prefill or MLA decode that leaves its Gluon kernel is logged and counted."""

import functools
import importlib
import logging
from dataclasses import replace
from typing import Any, NamedTuple

from triton import OutOfResources

from weft_attn._base import settings
from weft_attn._base.chip import Chip
from weft_attn._base.shape import Shape
from weft_attn._heuristics import hopper_mla, hopper_prefill
from weft_attn._heuristics.constraints import Constraints
from weft_attn._heuristics.portable import check_fits, fit, for_tables
from weft_attn.kernels.portable.kernel import attend
from weft_attn.kernels.problem import Problem, Work
from weft_attn.kernels.runtime.launch import CompileError
from weft_attn.kernels.steps.tma import suits_tma
from weft_attn.kernels.tiles.config import LaunchConfig
from weft_attn.telemetry import _recorder

_HOPPER_MODULES = {
    "prefill": "weft_attn.kernels.hopper.prefill.kernel",
    "decode": "weft_attn.kernels.hopper.mla.kernel",
}

_log = logging.getLogger("weft_attn")
_failures: dict[tuple[str, Shape], str] = {}  # the Gluon kernels that did not compile for a shape, with the error


class Tier(NamedTuple):
    """How a shape runs on a chip."""

    shape: Shape
    chip: Chip
    forced: bool  # the caller gave the config
    wants_hopper: bool
    obstacle: str | None  # why the Hopper kernel cannot take its prefills: one of hopper_prefill.REASONS
    latent_obstacle: str | None  # nor its decodes: one of hopper_mla.REASONS

    @property
    def hopper(self) -> bool:
        return self.wants_hopper and self.obstacle is None

    @property
    def wants_latent(self) -> bool:
        return self.wants_hopper and hopper_mla.is_latent(self.shape)

    @property
    def latent(self) -> bool:
        return self.wants_latent and self.latent_obstacle is None


def tier_for_shape(shape: Shape, chip: Chip, constraints: Constraints) -> Tier:
    """Asking for the portable kernel, by a setting, a config or batch invariance, is no fallback."""
    automatic = settings.tier() == "auto"
    wants_hopper = automatic and chip.capability == 90 and not (constraints.forced or constraints.batch_invariant)
    obstacles = hopper_prefill.shape_obstacle(shape, constraints), hopper_mla.shape_obstacle(shape, constraints)
    return Tier(shape, chip, constraints.forced is not None, wants_hopper, *obstacles)


def tier_for_call(tier: Tier, problem: Problem) -> Tier:
    obstacle = hopper_prefill.call_obstacle(problem) if tier.hopper else None
    return tier._replace(obstacle=obstacle) if obstacle else tier


def table_bytes(problem: Problem) -> int:
    """What the masks and the bias hold for each query and key."""
    masking = problem.masking
    return sum(table.base.itemsize for table in (masking.allowed, masking.allowed_bits, masking.bias) if table)


def _admits_tma(problem: Problem) -> bool:
    """Tables can hide any key, and a hidden key must not be loaded."""
    cache = problem.cache
    is_plain = not (problem.masking.has_tables or cache.latent or cache.v_scale)
    return is_plain and suits_tma(cache.k.base) and suits_tma(cache.v.base)


def _run_portable(kernel: str, problem: Problem, work: Work, config: LaunchConfig, tier: Tier) -> None:
    if config.uses_tma and not _admits_tma(problem):
        config = replace(config, uses_tma=False)
    if problem.masking.bias:
        config = replace(config, tiling=replace(config.tiling, keeps_row_sums=True))
    if problem.masking.has_tables and tier.forced:
        check_fits(config, tier.shape, tier.chip, table_bytes(problem))
    elif problem.masking.has_tables:
        config = for_tables(config, tier.shape, tier.chip, table_bytes(problem))
    attend(problem, work, config, _recorder.timer(problem.q.base.device, kernel))


@functools.cache
def _import_hopper(kernel: str) -> Any:
    try:
        return importlib.import_module(_HOPPER_MODULES[kernel])
    except (ImportError, AttributeError, TypeError) as error:  # Gluon's names and signatures move between releases
        raise CompileError(repr(error)) from error


def _ran_on_hopper(kernel: str, tier: Tier, problem: Problem, *arguments: object) -> bool:
    """Only a failure to import or compile turns a kernel off. Any other error is the caller's."""
    if (kernel, tier.shape) in _failures:
        return False
    timer = _recorder.timer(problem.q.base.device, kernel, "hopper")
    try:
        getattr(_import_hopper(kernel), kernel)(problem, *arguments, timer)
    except (CompileError, OutOfResources) as error:
        _failures[kernel, tier.shape] = str(error)
        return False
    return True


def _report_fallback(kernel: str, obstacle: str | None, tier: Tier) -> None:
    reason = obstacle or ("mla_compile_error" if kernel == "decode" else "compile_error")
    if _recorder.count_fallback(reason) == 1:
        why = (hopper_prefill.REASONS | hopper_mla.REASONS)[reason] + (
            "" if obstacle else _failures[kernel, tier.shape]
        )
        _log.warning("Weft runs a %s on its slower portable kernel, because the Hopper kernel %s", kernel, why)


def run_decode(problem: Problem, work: Work, config: LaunchConfig, tier: Tier) -> None:
    if tier.wants_latent:
        obstacle = tier.latent_obstacle or hopper_mla.call_obstacle(problem)
        if obstacle is None and _ran_on_hopper("decode", tier, problem, work, config):
            return
        _report_fallback("decode", obstacle, tier)
        config = fit(config, tier.shape, tier.chip)
    _run_portable("decode", problem, work, config, tier)


def run_prefill(problem: Problem, work: Work, config: LaunchConfig, tier: Tier) -> None:
    if tier.wants_hopper:
        if tier.obstacle is None and _ran_on_hopper(
            "prefill", tier, problem, work, config.tiling, tier.chip.processors
        ):
            return
        _report_fallback("prefill", tier.obstacle, tier)
    _run_portable("prefill", problem, work, config, tier)
