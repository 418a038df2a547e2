"""What a compact mask was made from. Batch invariance needs more of it than which keys are seen."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from weft_attn._host.settings import batch_invariant
from weft_attn.integrations.transformers._masks.pattern import Pattern
from weft_attn.integrations.transformers._masks.visibility import Step


@dataclass
class Origin:
    """It is no part of a compiled graph, so a mask that one has built has none."""

    pattern: Pattern
    step: Step
    padding: Tensor | None
    knows_positions: bool = False
    unpadded: tuple[Tensor | None, Any] | None = None  # the last `position_ids` that a layer added, and the result


@torch.compiler.assume_constant_result
def invariant_by_default() -> bool:
    return batch_invariant()
