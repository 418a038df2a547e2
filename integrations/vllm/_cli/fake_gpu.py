"""Lets vLLM build a model as it would for an NVIDIA GPU, with no GPU, driver or other rank. Nothing can run on it.

This changes torch and vLLM for good, so it is for a process of its own, before anything asks for vLLM's platform.
"""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any
from unittest.mock import MagicMock, patch

import torch
from torch.overrides import TorchFunctionMode

from weft_attn import Chip

# They link to the driver.
_EXTENSIONS = (
    "_C_stable_libtorch",
    "_moe_C_stable_libtorch",
    "_flashkda_C",
    "_flashmla_C",
    "_flashmla_extension_C",
    "vllm_flash_attn._vllm_fa2_C",
    "vllm_flash_attn._vllm_fa3_C",
)
_MEMORY = 80 << 30  # vLLM's default batch sizes depend on it, and the choice of a backend does not


def install_gpu(chip: Chip) -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # keeps off a real GPU, and makes vLLM keep Triton without a driver
    sys.modules.update({f"vllm.{name}": ModuleType(name) for name in _EXTENSIONS})
    major, minor = divmod(chip.capability, 10)
    properties = MagicMock(major=major, minor=minor, total_memory=_MEMORY, multi_processor_count=chip.processors)
    properties.name = f"NVIDIA sm_{chip.capability}"
    vars(torch.cuda).update(
        get_device_properties=lambda *_, **__: properties,
        current_device=lambda: 0,
        current_stream=MagicMock(),
        Stream=MagicMock,
        Event=MagicMock,
    )
    vars(torch.accelerator).update(current_device_index=lambda: 0)

    import vllm.platforms
    from vllm.platforms.cuda import NonNvmlCudaPlatform

    class Platform(NonNvmlCudaPlatform):
        @classmethod
        def device_count(cls) -> int:
            return 1024

        @classmethod
        def is_pin_memory_available(cls) -> bool:
            return False

    vllm.platforms.current_platform = Platform()
    from vllm import _cpu_ops, _custom_ops  # noqa: F401  # they register a fake for each operator that they find

    vars(torch.ops).update(_C=MagicMock(), _moe_C=MagicMock(), _flashkda_C=MagicMock(get_workspace_size=lambda *_: 0))
    from weft_attn.integrations.vllm._cli.flags import inspect_models_here

    inspect_models_here()


@contextmanager
def first_of_ranks(parallel: Any) -> Iterator[None]:
    """Make this process the first of vLLM's workers, in groups that never communicate."""
    from torch.testing._internal.distributed.fake_pg import FakeStore
    from vllm.distributed import parallel_state

    ranks = parallel.world_size_across_dp
    torch.distributed.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
    new_group, coordinator = torch.distributed.new_group, parallel_state.GroupCoordinator
    with (
        patch.object(torch.distributed, "new_group", lambda members, **_: new_group(members)),
        patch.object(
            parallel_state, "init_model_parallel_group", lambda groups, *_, **__: coordinator(groups, 0, "fake", False)
        ),
    ):
        parallel_state._WORLD = parallel_state.init_world_group(list(range(ranks)), 0, "fake")
        parallel_state.initialize_model_parallel(
            tensor_model_parallel_size=parallel.tensor_parallel_size,
            prefill_context_model_parallel_size=parallel.prefill_context_parallel_size,
            decode_context_model_parallel_size=parallel.decode_context_parallel_size,
        )
    try:
        yield
    finally:
        parallel_state.destroy_model_parallel()
        parallel_state.destroy_distributed_environment()


class WithoutStorage(TorchFunctionMode):
    """Puts on the meta device the tensors that are meant for a GPU."""

    def __torch_function__(self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if function is torch.Tensor.cuda:
            return args[0].to("meta")
        if function is torch.Tensor.to:
            args = ["meta" if _is_gpu(argument) else argument for argument in args]
        if _is_gpu(kwargs.get("device")):
            kwargs["device"] = "meta"
        return function(*args, **kwargs)


def _is_gpu(device: object) -> bool:
    return type(device) is int or (isinstance(device, str | torch.device) and str(device).startswith("cuda"))
