"""What a worker does as vLLM creates its builders: it checks its settings, says what it serves, and starts metrics."""

from collections import Counter
from weakref import WeakSet

import torch
from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.v1.attention.backends.mla.indexer import DeepseekV32IndexerBackend
from vllm.v1.kv_cache_interface import AttentionSpec

from weft_attn import Chip, telemetry
from weft_attn._host.kernels import Phase, Shape, explain, runs_kernels
from weft_attn._host.settings import batch_invariant, check_settings
from weft_attn.integrations.prometheus._relay import publish_in_background
from weft_attn.integrations.vllm import _contract, _packed_pages, _vision
from weft_attn.integrations.vllm._cache import PACKED
from weft_attn.integrations.vllm._planning import warm_up
from weft_attn.integrations.vllm._planning.group import Group, Layer
from weft_attn.integrations.vllm._planning.router import Router
from weft_attn.integrations.vllm._versions import NAME

_TUNED_GPU = "H100"

_logger = init_logger("vllm.weft")  # under vLLM's logger, so that it has vLLM's level and format
_reported: WeakSet[Layer] = WeakSet()  # by layer, as a process may go on to another engine


def start_builder(layer_names: list[str], config: VllmConfig, device: torch.device) -> None:
    """Check a builder's layers. An engine's first builder also starts the worker."""
    layers = [config.compilation_config.static_forward_context[name] for name in layer_names]
    warm_up.expect_step(vllm_warms_up=device.type == "cuda" and config.kernel_config.enable_jit_warmup)
    if _reported.isdisjoint(layers):
        _packed_pages.check_sharing(config)
        check_settings()
        report(config, device)
        _reported.update(filter(_attends, config.compilation_config.static_forward_context.values()))
        publish_in_background(_worker_labels(config))
    for layer in layers:
        _contract.check_layer(layer, config)


def make_router(spec: AttentionSpec, layer_names: list[str], config: VllmConfig, device: torch.device) -> Router:
    layers = [config.compilation_config.static_forward_context[name] for name in layer_names]
    for layer in layers:
        layer.impl.reservation.release()
    router = Router(Group(layers, config, spec.block_size, device, spec.dcp_sharded))
    warm_up.add(router)
    return router


def report(config: VllmConfig, device: torch.device) -> None:
    """Log which of this worker's attention layers Weft serves, and how."""
    served, others = split_layers(config)
    total, (in_encoders, left) = len(served) + len(others), _vision.count_layers()
    telemetry.set_layers(len(served) + in_encoders, total + in_encoders)  # one that is left to vLLM is no fault
    kernels = Counter(_kernels(layer, device) for layer in served)
    _logger.info("Weft serves %d of %d attention layers: %s.", len(served), total, _tally(kernels))
    caches = Counter(layer.impl.kv_cache_dtype for layer in served)
    if len(caches) > 1 and caches.keys() & PACKED:
        _logger.info("Their caches differ in type: %s.", _tally(caches, "in"))
    if in_encoders:
        _logger.info("Weft serves %d layers of multimodal encoders, on the Hopper kernel.", in_encoders)
    for reason, count in left.items():
        _logger.info("Weft leaves %d layers of multimodal encoders to vLLM: %s.", count, reason)
    if others:
        backends = _tally(count_backends(others))
        _logger.warning("Some attention layers bypass Weft, by the model's choice or yours: %s.", backends)
        if any(layer.is_draft_layer for layer in others) and config.speculative_config.attention_backend is None:
            _logger.warning('For the draft model, add "attention_backend": "%s" to --speculative-config.', NAME)
    chip = torch.cuda.get_device_name(device) if device.type == "cuda" else "a CPU"
    if _TUNED_GPU not in chip:
        _logger.warning("Weft was tuned for the %s, and not for %s.", _TUNED_GPU, chip)


def split_layers(config: VllmConfig) -> tuple[list[Layer], list[Layer]]:
    """The attention layers on Weft, and the others."""
    attending = list(filter(_attends, config.compilation_config.static_forward_context.values()))
    ours = [layer for layer in attending if layer.get_attn_backend().get_name() == NAME]
    return ours, [layer for layer in attending if layer not in ours]


def count_backends(layers: list[Layer]) -> Counter[str]:
    return Counter(layer.get_attn_backend().get_name() for layer in layers)


def _attends(layer: Layer) -> bool:
    """To vLLM, Mamba's layers and an indexer's cache are attention layers too."""
    if not isinstance(layer, AttentionLayerBase) or isinstance(layer, MambaBase):
        return False
    return not issubclass(layer.get_attn_backend(), DeepseekV32IndexerBackend)


def _tally(counts: Counter[str], preposition: str = "on") -> str:
    return "; ".join(f"{count} {preposition} {name}" for name, count in counts.items())


def _kernels(layer: Layer, device: torch.device) -> str:
    """Those of a long prompt and of a one-token decode."""
    prefill_shape, decode_shape = layer.impl.hopper_shapes(layer)
    prefill = layer.impl.other_prefill(layer) or _kernel(prefill_shape, device, "prefill")
    if layer.impl.is_sparse:
        sparse = f"{_kernel(decode_shape, device, 'sparse')} for sparse attention"
        return sparse if prefill_shape is None else f"{sparse} and {prefill} for dense prefill"
    decode = _kernel(decode_shape, device, "decode")
    if prefill == decode:
        return f"{prefill} for prefill and decode"
    return f"{prefill} for prefill and {decode} for decode"


def _kernel(shape: Shape | None, device: torch.device, phase: Phase) -> str:
    if not runs_kernels(device):
        return "the PyTorch reference"
    tier = shape and explain(shape, Chip.of(device), phase, batch_invariant=batch_invariant()).tier
    return "the Hopper kernel" if tier == "hopper" else "the portable kernel"


def _worker_labels(config: VllmConfig) -> dict[str, str]:
    """The labels of vLLM's own metrics, and the worker's rank within its engine."""
    return {
        "model_name": str(config.model_config.served_model_name),
        "engine": str(config.parallel_config.data_parallel_index),
        "rank": str(config.parallel_config.rank),
    }
