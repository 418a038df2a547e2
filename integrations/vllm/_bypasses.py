"""Warns of the architectures that never ask for the selected backend. No layer of Weft's may exist there to do it."""

from typing import Any

_NO_LAYER = "Weft serves no layer of %s, which has its own attention: omit --attention-backend."
_NO_SPARSE_LAYER = "Weft serves none of the sparse attention layers of %s, which have a backend of the model's own."

ARCHITECTURES = {
    "DeepseekV4ForCausalLM": _NO_LAYER,
    "DeepseekV4ForConditionalGeneration": _NO_LAYER,
    "DeepseekV41ForCausalLM": f"{_NO_LAYER} Naming any backend slows its decode on Hopper, and stops it on Ampere.",
    "Dots3NoteForCausalLM": _NO_LAYER,
    "HYV4FlashForCausalLM": _NO_LAYER,
    "HYV4FlashVLForConditionalGeneration": _NO_LAYER,
    "InklingForCausalLM": _NO_LAYER,
    "InklingForConditionalGeneration": _NO_LAYER,
    "Inkling2ForConditionalGeneration": _NO_LAYER,
    "Inkling2LoopForConditionalGeneration": _NO_LAYER,
    "MiniMaxM3SparseForCausalLM": _NO_SPARSE_LAYER,
    "MiniMaxM3SparseForConditionalGeneration": _NO_SPARSE_LAYER,
    "Nemotron4ForConditionalGeneration": _NO_SPARSE_LAYER,
    "Qwen4ExpForCausalLM": _NO_SPARSE_LAYER,
    "Qwen4ExpForConditionalGeneration": _NO_SPARSE_LAYER,
    "Step5ForCausalLM": _NO_SPARSE_LAYER,
    "Step5ForConditionalGeneration": _NO_SPARSE_LAYER,
}


def warn(config: Any, architecture: str) -> None:
    from vllm.logger import init_logger

    init_logger("vllm.weft").warning(ARCHITECTURES[architecture], architecture)
