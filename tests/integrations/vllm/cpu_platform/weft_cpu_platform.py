import os

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import DeviceCapability


class Platform(CpuPlatform):
    simple_compile_backend = "eager"  # Inductor takes a minute to build vLLM's small functions for a CPU

    @classmethod
    def pre_register_and_update(cls, parser=None):
        from weft_attn.integrations.vllm._cli.flags import inspect_models_here  # which imports this module

        inspect_models_here()

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        """Validate and use the selected backend, as the ROCm platform does. The CPU platform ignores it."""
        backend = selected_backend.get_class()
        reasons = backend.validate_configuration(
            device_capability=DeviceCapability(9, 0), **attn_selector_config._asdict()
        )
        if reasons:
            raise ValueError(reasons)
        return selected_backend.get_path()

    @classmethod
    def get_mla_prefill_backend_cls(cls, mla_selector_config):
        """Likewise."""
        from vllm.config import get_current_vllm_config  # which imports this module

        return get_current_vllm_config().attention_config.mla_prefill_backend.get_class()

    @classmethod
    def check_and_update_config(cls, vllm_config):
        scheduler, cache = vllm_config.scheduler_config, vllm_config.cache_config
        chunking = scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens, cache.enable_prefix_caching
        executor, block_size = vllm_config.parallel_config.distributed_executor_backend, cache.block_size
        start_method = os.environ.get("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
        vllm_config.parallel_config.worker_cls = "weft_cpu_worker.Worker"
        super().check_and_update_config(vllm_config)
        vllm_config.compilation_config.custom_ops = ["none"]  # the CUDA wheel has no CPU operators
        # Undo what only the CPU's own MLA backend and thread binding need.
        scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens, cache.enable_prefix_caching = chunking
        vllm_config.parallel_config.distributed_executor_backend, cache.block_size = executor, block_size
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = start_method
