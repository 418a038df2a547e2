"""Which kernel runs a launch. On Hopper, a prefill that leaves the Gluon kernel is logged and counted."""

import logging
from typing import NamedTuple

import torch

from weft_attn import _hopper, _recorder, _settings
from weft_attn._chip import Chip
from weft_attn._config import check_fits, fit
from weft_attn._demands import Demands
from weft_attn._shape import Shape
from weft_attn.kernels._attend import Work, attend
from weft_attn.kernels._config import LaunchConfig
from weft_attn.kernels._walk import Problem

_log = logging.getLogger("weft_attn")
_failures: dict[Shape, str] = {}  # shapes for which the Gluon kernel did not compile, with the error


class Tier(NamedTuple):
    """How a shape's prefill runs on a chip."""

    shape: Shape
    chip: Chip
    forced: bool  # the caller gave the config
    wants_hopper: bool
    obstacle: str | None  # why the Hopper kernel cannot take it: one of _hopper.REASONS

    @property
    def hopper(self) -> bool:
        return self.wants_hopper and self.obstacle is None


def tier_for_shape(shape: Shape, chip: Chip, demands: Demands) -> Tier:
    """Asking for the portable kernel, by a setting, a config or batch invariance, is no fallback."""
    automatic = _settings.tier() == "auto"
    wants_hopper = automatic and chip.capability == 90 and not (demands.forced or demands.batch_invariant)
    return Tier(shape, chip, demands.forced is not None, wants_hopper, _hopper.shape_obstacle(shape, demands))


def tier_for_call(tier: Tier, problem: Problem) -> Tier:
    obstacle = _hopper.call_obstacle(problem) if tier.hopper else None
    return tier._replace(obstacle=obstacle) if obstacle else tier


def table_bytes(problem: Problem) -> int:
    """What the masks and the bias hold for each query and key."""
    masking = problem.masking
    return sum(table.base.itemsize for table in (masking.allowed, masking.allowed_bits, masking.bias) if table)


def _run_portable(kernel: str, problem: Problem, work: Work, config: LaunchConfig, tier: Tier) -> None:
    if problem.masking.has_tables:
        pair_bytes = table_bytes(problem)
        if tier.forced:
            check_fits(config, tier.shape, tier.chip, pair_bytes)
        config = fit(config, tier.shape, tier.chip, pair_bytes)
    attend(problem, work, config, _recorder.timer(problem.q.base.device, kernel))


def run_decode(problem: Problem, work: Work, config: LaunchConfig, tier: Tier) -> None:
    _run_portable("decode", problem, work, config, tier)


def run_prefill(problem: Problem, work: Work, config: LaunchConfig, tier: Tier) -> None:
    if tier.hopper and tier.shape not in _failures:
        timer = _recorder.timer(problem.q.base.device, "prefill", "hopper")
        try:
            from weft_attn.kernels.hopper._prefill import prefill

            return prefill(problem, work, config.tiling, tier.chip.processors, timer)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Gluon's API moves between releases, and fails with any kind of error
            _failures[tier.shape] = repr(error)
    if tier.wants_hopper:
        reason = tier.obstacle or "compile_error"
        if _recorder.count_fallback(reason) == 1:
            why = _hopper.REASONS[reason] + ("" if tier.obstacle else _failures[tier.shape])
            _log.warning("Weft runs a prefill on its slower portable kernel, because the Hopper kernel %s", why)
    _run_portable("prefill", problem, work, config, tier)
