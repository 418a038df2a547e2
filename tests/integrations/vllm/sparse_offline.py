"""A script that builds a family's model as vLLM would for an A100, with its real caches and builders, on the CPU.

    python sparse_offline.py FAMILY FOLDER TASK

Under Triton's interpreter, `lists` prints how far the indexer's lists agree with float64, and `roundings` how far the
stand-ins for vLLM's fused kernels agree with those. Without it, `compile` compiles each Triton kernel of the whole
model's steps, and prints their names. vLLM's CUDA operators do nothing.
"""

import json
import os
import sys
from itertools import chain, product
from pathlib import Path
from unittest import mock

import torch
from sparse_families import seed_weights, write_model
from torch.nn.functional import rms_norm
from torch.overrides import TorchFunctionMode
from triton.runtime import interpreter
from triton.runtime.autotuner import Autotuner

from weft_attn import Chip
from weft_attn._arguments import contents
from weft_attn.integrations.vllm._cli import fake_gpu

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
CPU, TOP_K, TOKENS, BLOCKS = torch.device("cpu"), 128, 512, 24


class OnCpu(TorchFunctionMode):
    """Tensors meant for the GPU stay on the CPU, and vLLM is not told, so that it takes its kernels."""

    def __torch_function__(self, function, _, args=(), kwargs=None):
        if function == torch.Tensor.is_cuda.__get__:
            return sys._getframe(1).f_globals["__name__"].startswith("vllm.")
        kwargs = dict(kwargs or {})
        if function is torch.Tensor.to:
            args = [CPU if fake_gpu._is_gpu(argument) else argument for argument in args]
        if fake_gpu._is_gpu(kwargs.get("device")):
            kwargs["device"] = CPU
        return function(*args, **kwargs)


class Worker:
    """Does what vLLM's worker and its engine do to the caches, and describes steps of two requests."""

    def __init__(self, config):
        from vllm.model_executor.model_loader.utils import initialize_model, process_weights_after_loading
        from vllm.platforms import current_platform
        from vllm.utils.torch_utils import set_default_torch_dtype
        from vllm.v1.attention.backends.utils import get_supported_kv_cache_layouts, resolve_kv_cache_layout
        from vllm.v1.engine import core
        from vllm.v1.worker.gpu import attn_utils
        from vllm.v1.worker.workspace import init_workspace_manager

        init_workspace_manager(CPU)
        with set_default_torch_dtype(config.model_config.dtype):
            self.config, self.model = config, initialize_model(config)
            seed_weights(self.model)
            process_weights_after_loading(self.model, config.model_config, CPU)
        current_platform.update_block_size_for_backend(config)
        context = config.compilation_config.static_forward_context
        if size := core.resolve_mamba_block_size(config, [attn_utils.get_kv_cache_layer_configs(config)]):
            config.cache_config.mamba_block_size = size
        layers = attn_utils.get_kv_cache_layer_configs(config)
        layouts = get_supported_kv_cache_layouts([context[name].get_attn_backend() for name in layers])
        resolve_kv_cache_layout(config, [[layout.name for layout in layouts]], [*layers.values()])
        groups = core.get_global_kv_cache_groups(config, [layers])
        _, (self.caches,) = core.plan_kv_cache(config, [layers], [1 << 26], groups)
        active = {name for name in layers if "indexer" in name} if INTERPRETED else None  # the rest refuse bfloat16
        self.groups, _, sizes = attn_utils.init_attn_backend(self.caches, config, CPU, active)
        attn_utils.init_kv_cache(context, self.caches, CPU, sizes, config, attn_groups=chain(*self.groups))
        widths = [group.block_table_width(config, TOKENS) for group in self.caches.kv_cache_groups]
        blocks = iter(torch.randperm(BLOCKS - 1).add(1).tolist())
        self.tables = [torch.zeros(2, width, dtype=torch.int32) for width in widths]
        for table, group in zip(self.tables, self.caches.kv_cache_groups, strict=True):
            for row in table[:, : -(-TOKENS // group.block_size)]:
                row[:] = torch.tensor([next(blocks) for _ in row])

    def step(self, spans):
        """The tokens' requests and positions, and the context in which the model runs them."""
        from vllm.forward_context import set_forward_context
        from vllm.v1.worker.gpu import attn_utils

        positions, new = torch.cat([torch.arange(*span) for span in spans]), [stop - start for start, stop in spans]
        requests, lengths = torch.arange(2).repeat_interleave(torch.tensor(new)), torch.tensor(spans)[:, 1].int()
        offsets, slots = torch.tensor([0, new[0], sum(new)]).int(), torch.full((len(self.tables), sum(new)), -1)
        for row, table, group in zip(slots, self.tables, self.caches.kv_cache_groups, strict=True):
            if group.uses_slot_mapping:
                row[:] = (
                    table[requests, positions // group.block_size] * group.block_size + positions % group.block_size
                )
        metadata = attn_utils.build_attn_metadata(
            self.groups, 2, sum(new), offsets, offsets, max(new), lengths, int(lengths.max()), self.tables, slots,
            self.caches, lengths, positions=positions, is_prefilling=torch.tensor(new) > 1,
        )  # fmt: skip
        by_layer = attn_utils.build_slot_mappings_by_layer(slots, self.caches)
        return requests, positions, set_forward_context(metadata, self.config, slot_mapping=by_layer)


def compile_steps(worker, kernels):
    """The first step's metadata sets off Weft's warm-up. Those are late that it leaves out."""
    worker.step([(0, 1), (0, 1)])
    warm = set(kernels)
    for spans in [(0, 3), (0, 20)], [(3, 4), (20, 200)], [(4, 5), (200, 201)]:
        _, positions, context = worker.step(spans)
        positions = positions.expand(3, -1) if worker.config.model_config.uses_mrope else positions
        with context:
            worker.model(input_ids=torch.zeros(positions.shape[-1], dtype=torch.int32), positions=positions)
    return {
        "kernels": sorted({kernel.name for kernel in kernels}),
        "late": sorted(
            kernel.name for kernel in set(kernels) - warm if "_index_" in kernel.name and kernel.name[0] == "_"
        ),
        "operators": sorted({name for name, *_ in torch.ops._C.method_calls}),
    }


def vllms_inputs(family, module, call):
    """What vLLM's own layer would hand to DeepGEMM: q, the weights and k, and in GLM-5.3-Flash the gates."""
    got = []

    def op(hidden, q, k, weights, gate_score=None, **_):
        got.extend([q, weights, k, gate_score])

    def kimis_op(hidden, name, cache, q, q_scale, k, weights, *_, **__):
        op(hidden, q, k, weights)

    with (
        mock.patch.dict(vars(module), indexer_op=op, fuse_k_cache=False),
        mock.patch.object(torch.ops.vllm, "sparse_attn_indexer", kimis_op, create=True),
    ):
        ours, module.__class__ = type(module), type(module).__base__
        call()
        module.__class__ = ours
    return got


def vllms_keys(module, k, gates):
    """As the cache would hold them."""
    if gates is None:
        scales = 2 ** (k.float().abs().amax(1, keepdim=True) / 448).log2().ceil()
        return (k / scales).to(torch.float8_e4m3fn).double() * scales
    from vllm.models.glm5next.nvidia.ops.kpool_compress import kpool_compress_and_write_cache

    pool = module.index_kpool
    k, gates = (each[: len(k) // pool * pool].unflatten(0, (-1, pool)) for each in (k, gates))
    cache, bias = torch.empty(1, 64, 132, dtype=torch.uint8), module.index_kpool_compress_ape
    codes, scales = kpool_compress_and_write_cache(
        cache, k, gates, bias, torch.zeros(len(k)).long(), pool, return_compressed=True, write_cache=False
    )
    return codes.double() * scales[:, None]


def compare_lists(family, worker):
    """For each token with more keys than a list holds, the share of its list that vLLM's inputs give in float64."""
    module = next(module for module in worker.model.modules() if hasattr(module, "k_cache"))
    pool, ends = getattr(module, "index_kpool", 1), [140, 263]
    hidden = torch.randn(2, max(ends), worker.config.model_config.get_hidden_size()).bfloat16()

    def run(states, positions):
        if family != "mistral":
            return module(states, states[:, :512].contiguous(), positions, None)
        module.project_k(states)
        return module(states, positions, positions.add(1).log(), worker.model.model.rotary_emb)

    expected = []
    for states, end in zip(hidden, ends, strict=True):
        with worker.step([(0, 1), (0, 1)])[2]:
            q, weights, k, gates = vllms_inputs(family, module, lambda: run(states[:end], torch.arange(end)))  # noqa: B023
        scores = torch.einsum("th,thk->tk", weights.double(), (q.double() @ vllms_keys(module, k, gates).T).relu())
        expected.append(scores)

    shares = []
    decodes = ([(137 + step, 138 + step), (260 + step, 261 + step)] for step in range(3))
    for spans in [(0, 125), (0, 6)], [(125, 137), (6, 260)], *decodes:
        requests, positions, context = worker.step(spans)
        with context:
            lists = run(hidden[requests, positions], positions)
        for request, position, listed in zip(requests.tolist(), positions.tolist(), lists.tolist(), strict=False):
            closed, listed = (position + 1) // pool, [each for each in listed if each >= 0]
            pools = {*expected[request][position, :closed].topk(min(closed, TOP_K // pool)).indices.tolist(), closed}
            best = {each for each in range(position + 1) if each // pool in pools}
            assert len(listed) == len({*listed}) == len(best) and max(listed) <= position
            assert {*range(closed * pool, position + 1)} <= {*listed}
            if len(best) <= position:
                shares.append(len(best & {*listed}) / len(best))
    return {"tokens": len(shares), "mean": sum(shares) / len(shares), "least": min(shares)}


def share_unequal(ours, theirs):
    assert ours.dtype == theirs.dtype and ours.shape == theirs.shape and theirs.float().any()
    return (ours.float() != theirs.float()).float().mean().item()


def compare_mistrals_roundings(worker):
    """The rotary table is in float32 where vLLM finds FlashInfer, and some layers have none."""
    module = next(module for module in worker.model.modules() if hasattr(module, "k_cache"))
    cache, rotary, shares = module.k_cache.kv_cache, worker.model.model.rotary_emb, {}

    def prepare(kind, states, positions, rotary):
        cache.zero_()
        with mock.patch.object(module.indexer_op, "_list") as listing:
            module.project_k(states)
            kind.forward(module, states, positions, positions.add(1).log(), rotary)
        _, q, weights, _ = listing.call_args.args
        return q, cache.clone(), weights

    for table, fuse in product(("bfloat16", "float32", None), (True, False)):
        rotary.cos_sin_cache = rotary._compute_cos_sin_cache().to(getattr(torch, table or "float32"))
        for phase, spans in {"prefill": [(0, 8), (300, 340)], "decode": [(8, 9), (340, 341)]}.items():
            _, positions, context = worker.step(spans)
            inputs = torch.randn(len(positions), module.wq_b.input_size).bfloat16(), positions, table and rotary
            with context:
                fused = prepare(type(module).__base__, *inputs)
                with mock.patch.multiple(module, fuse_k=fuse, fuse_q_norm=fuse):  # as VLLM_ML4_FUSIONS chooses
                    q, keys, weights = prepare(type(module), *inputs)
            shares[f"{table=}, {fuse=}, {phase}"] = {
                "queries": share_unequal(q, fused[0]),
                "keys": (keys != fused[1]).sum().item() / (len(positions) * cache.shape[-1]),
                "weights": 1 - weights.isclose(fused[2], rtol=1e-6, atol=0).float().mean().item(),
            }
            assert fused[1].any()
    return shares


def compare_hys_roundings(worker):
    """The fused operator is CUDA's, so float64 stands in for it. It rounds the new channels, and the norm's output."""
    layer, shares = worker.model.model.layers[0], {}
    pre, norm = layer.hc_attn_layer.hc_pre, layer.input_layernorm
    pre.hc_scale.fill_(1)  # so that the gates depend on the token
    channels, output = (
        torch.randn(24, pre.hc_mult, pre.hidden_dim).bfloat16(),
        torch.randn(24, pre.hidden_dim).bfloat16(),
    )
    gates = 2 * torch.rand(24, pre.hc_mult)
    added = torch.addcmul(channels.double(), gates.double()[..., None], output.double()[:, None]).bfloat16()
    for name, pending, expected in ("first", (), channels), ("later", (output, gates), added):
        residual, hidden, next_gates = layer.ihc_attn_boundary(channels, *pending)
        flat = rms_norm(expected.double().flatten(1), [channels[0].numel()], eps=pre.layernorm_epsilon)
        into, out_of = (flat @ pre.hc_fn.weight.double().T + pre.hc_base).sigmoid().chunk(2, 1)
        mixed = torch.einsum("tc,tcd->td", into + pre.hc_eps, expected.double())
        normed = rms_norm(mixed, [pre.hidden_dim], norm.weight.double(), norm.variance_epsilon)
        torch.testing.assert_close(next_gates, (pre.magnitude * out_of + pre.hc_eps).float())
        shares[name] = {
            "channels": share_unequal(residual, expected),
            "hidden": share_unequal(hidden, normed.bfloat16()),
        }
    return shares


def convert_to_nearest(data, source, target, rounding, convert=interpreter._convert_float):
    """The interpreter's own conversions to bfloat16 and e4m3 do not round as a GPU's do."""
    kinds = {"bf16": (torch.bfloat16, torch.uint16), "fp8e4nv": (torch.float8_e4m3fn, torch.uint8)}
    if source.name != "fp32" or target.name not in kinds:
        return convert(data, source, target, rounding)
    dtype, bits = kinds[target.name]
    return torch.from_numpy(data.copy()).to(dtype).view(bits).numpy()


def pretend_a100():
    """Returns the list that collects compiled kernels."""
    os.environ["VLLM_TARGET_DEVICE"] = "cuda"
    vars(torch.cuda).update(set_stream=mock.Mock(), stream=mock.MagicMock(), is_current_stream_capturing=lambda: False)
    fake_gpu.install_gpu(Chip("cuda", 80, 108, 166912))
    from vllm.platforms import current_platform

    type(current_platform).dispatch_key = "CPU"
    vars(torch.ops).update(_C_cache_ops=mock.MagicMock())
    if INTERPRETED:
        interpreter._convert_float = convert_to_nearest
        return None
    sys.path.append(str(Path(__file__).parents[2] / "kernels"))
    import ahead_of_time

    contents.check_lists = mock.Mock()  # no kernel runs, so they hold anything
    Autotuner.prune_configs, Autotuner._bench = lambda self, _: self.configs[:1], mock.Mock(return_value=[0])
    return ahead_of_time.pretend("sm_80")


def main(family, folder, task):
    kernels = pretend_a100()
    from vllm import EngineArgs
    from vllm.config import set_current_vllm_config
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    sizes = {"max_model_len": TOKENS, "max_num_batched_tokens": TOKENS, "max_num_seqs": 2}
    arguments = (
        write_model(family, Path(folder), TOP_K, heads=16 if family == "glm-flash" else 8)
        | sizes
        | {"num_gpu_blocks_override": BLOCKS}
    )
    arguments["enable_prefix_caching"] = False  # under which linear attention needs more of the worker
    config = EngineArgs(**arguments, attention_backend="WEFT", enforce_eager=True).create_engine_config()
    torch.manual_seed(0)
    with (
        set_current_vllm_config(config),
        fake_gpu.first_of_ranks(config.parallel_config),
        mock.patch("weft_attn.integrations.vllm._startup.publish_in_background"),
        torch.inference_mode(),
        OnCpu(),
    ):
        with mock.patch.multiple(torch, Stream=mock.MagicMock, Event=mock.MagicMock):
            worker = Worker(config)
        tasks = {
            "compile": lambda: compile_steps(worker, kernels),
            "lists": lambda: compare_lists(family, worker),
            "roundings": lambda: {"mistral": compare_mistrals_roundings, "hy": compare_hys_roundings}[family](worker),
        }
        print(json.dumps(tasks[task]()))


if __name__ == "__main__":
    main(*sys.argv[1:])
