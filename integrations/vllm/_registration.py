"""Makes the name WEFT known to vLLM.

This runs in every process of every vLLM that Weft is installed beside, whatever its version and backend. So it imports
no kernel, starts no thread, writes no file, and raises only for a user who asked for Weft.
"""

import logging
import re
import sys
from typing import Any

from weft_attn.integrations.vllm import _bypasses
from weft_attn.integrations.vllm._indexer import choice
from weft_attn.integrations.vllm._model_checks import when_selected
from weft_attn.integrations.vllm._versions import NAME, refusal

_SELECTING_FLAG = re.compile(rf"(^| )--attention[-_](config\.)?backend[= ]{NAME}( |$)", re.IGNORECASE)

_logger = logging.getLogger(__name__)


def register() -> None:
    """Add the WEFT backend to vLLM, and its metrics to vLLM's `/metrics`."""
    reason = _refusal()
    if reason and _SELECTING_FLAG.search(" ".join(sys.argv[1:])):
        raise SystemExit(reason)
    try:
        member = _enum_member()
        if not reason:
            from weft_attn.integrations.prometheus._relay import collect_from_workers

            collect_from_workers()
            when_selected(member, _bypasses.ARCHITECTURES, _bypasses.warn)
            when_selected(member, choice.MODELS, choice.choose)
    except Exception as error:  # other releases keep their registry elsewhere, or take no new names
        _logger.warning("%s", reason or f"Weft could not register with vLLM: {error!r}")


def __getattr__(name: str) -> type:
    """Where vLLM finds the backend once it is selected, so that the version is checked before its API is touched."""
    if name != "WeftBackend":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if reason := _refusal():
        raise RuntimeError(reason)
    from weft_attn.integrations.vllm import _vision
    from weft_attn.integrations.vllm._backend import registered_class

    _vision.install()
    return registered_class()


def _refusal() -> str | None:
    import vllm

    return refusal(getattr(vllm, "__version__", "unknown"))


def _enum_member() -> Any:
    """Our member of vLLM's enum of backends, added if this process lacks it."""
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    if NAME not in AttentionBackendEnum.__members__:
        register_backend(NAME, f"{__name__}.WeftBackend")
        # A spawned engine unpickles its configuration before it loads plugins, so the member brings itself along.
        vars(AttentionBackendEnum[NAME])["__reduce_ex__"] = lambda protocol: (_enum_member, ())
    return AttentionBackendEnum[NAME]
