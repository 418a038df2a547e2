"""Finds out whether vLLM would take `--attention-backend WEFT`, without starting it."""

import os
from importlib.metadata import entry_points, version

from weft_attn.integrations.vllm._versions import NAME, refusal

_ENTRY_POINT = "weft"


def plugin_problem() -> str | None:
    """What keeps vLLM from the backend, with its remedy."""
    if reason := refusal(version("vllm")):
        return reason
    if _ENTRY_POINT not in entry_points(group="vllm.general_plugins").names:
        return "vLLM finds no entry point for Weft. Install Weft with pip, in the same environment as vLLM."
    if _ENTRY_POINT not in (allowed := os.environ.get("VLLM_PLUGINS", _ENTRY_POINT)).split(","):
        return f"VLLM_PLUGINS={allowed!r} leaves Weft out. Add {_ENTRY_POINT} to it, with no spaces, or unset it."

    from vllm.plugins import load_general_plugins
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    load_general_plugins()
    if NAME not in AttentionBackendEnum.__members__:
        return f"vLLM loaded its plugins, but has no backend named {NAME}. Install Weft and vLLM again."
    AttentionBackendEnum[NAME].get_class()
    return None
