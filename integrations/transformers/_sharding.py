"""Refuses trainers' sequence parallelism, where it exchanges tokens only inside another attention implementation.

Each rank would attend to its own slice of the sequence, and nothing in the call would show it.
"""

import sys

import torch


def check_whole_sequences(layer: torch.nn.Module, is_causal: bool | None) -> None:
    if (ranks := _verl_ranks()) > 1:
        raise NotImplementedError(
            f"verl splits each sequence among {ranks} ranks, and joins them only for FlashAttention. Set "
            "ulysses_sequence_parallel_size=1, or use another attn_implementation than 'weft'"
        )
    # Accelerate's hook stands `is_causal` in for the mask.
    if is_causal and any(_is_accelerates(hook) for hook in layer._forward_pre_hooks.values()):
        raise NotImplementedError(
            "Accelerate's context parallelism splits each sequence among ranks, and joins them only for SDPA. Set "
            "cp_size=1, or use attn_implementation='sdpa'"
        )


@torch.compiler.assume_constant_result
def _verl_ranks() -> int:
    ulysses = sys.modules.get("verl.utils.ulysses")
    return 1 if ulysses is None else ulysses.get_ulysses_sequence_parallel_world_size()


def _is_accelerates(hook: object) -> bool:
    return getattr(hook, "__qualname__", "").startswith("_attach_context_parallel_hooks.")
