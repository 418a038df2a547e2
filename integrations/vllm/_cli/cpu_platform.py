"""Lets vLLM's CUDA build serve on a CPU, with attention under Triton's interpreter, for `weft-attn compare`.

This changes torch and vLLM for good, so it is for a process of its own. The engine runs in that process.
"""

import argparse
import os
from typing import Any

import torch

_INTERPRETED = ("WEFT", "TRITON_ATTN", "TRITON_MLA")
_CACHE_BYTES = 1 << 30


def install_platform() -> None:
    """Call it before anything asks for vLLM's platform."""
    os.environ.update(
        CUDA_VISIBLE_DEVICES="",  # vLLM then keeps Triton without a driver
        VLLM_ENABLE_V1_MULTIPROCESSING="0",
        VLLM_CPU_OMP_THREADS_BIND="nobind",
        VLLM_HOST_IP="127.0.0.1",
        GLOO_SOCKET_IFNAME="lo",
    )
    import vllm.platforms
    from vllm.platforms.cpu import CpuPlatform
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    capability = vllm.platforms.interface.DeviceCapability(9, 0)

    class Platform(CpuPlatform):
        simple_compile_backend = "eager"  # Inductor takes a minute to build vLLM's small functions for a CPU

        @classmethod
        def get_attn_backend_cls(cls, selected_backend: Any, attn_selector_config: Any, num_heads: Any = None) -> str:
            """As on CUDA. vLLM's own CPU platform ignores the choice, and takes kernels that this build lacks."""
            default = AttentionBackendEnum["TRITON_MLA" if attn_selector_config.use_mla else "TRITON_ATTN"]
            chosen = selected_backend or default
            backend = chosen.get_class()
            wanted = attn_selector_config._asdict()
            if reasons := backend.validate_configuration(device_capability=capability, **wanted):
                raise ValueError(f"{chosen.name} refuses this model: {'. '.join(reasons)}")
            return ".".join(backend.full_cls_name())

        @classmethod
        def check_and_update_config(cls, vllm_config: Any) -> None:
            super().check_and_update_config(vllm_config)
            vllm_config.compilation_config.custom_ops = ["none"]

    vllm.platforms.current_platform = Platform()
    vars(torch.ops._C).update(init_cpu_memory_env=lambda nodes: None)  # NUMA binding
    vars(torch.cuda).update(get_device_capability=lambda *_: tuple(capability))  # TRITON_ATTN's cache writer asks
    from weft_attn.integrations.vllm._cli.flags import inspect_models_here

    inspect_models_here()


def adapt_flags(parsed: argparse.Namespace) -> None:
    if parsed.attention_backend not in ("AUTO", *_INTERPRETED):
        raise ValueError("without a GPU only vLLM's Triton backends run: use --against auto")
    if parsed.tensor_parallel_size * parsed.pipeline_parallel_size * parsed.prefill_context_parallel_size > 1:
        raise ValueError("without a GPU the model runs in one process: leave out the flags for parallelism")
    parsed.enforce_eager = True
    parsed.block_size = parsed.block_size or 16  # so that a short prompt has several pages
    parsed.kv_cache_memory_bytes = parsed.kv_cache_memory_bytes or _CACHE_BYTES
    parsed.max_model_len = parsed.max_model_len or -1  # as much as the cache holds
