"""vLLM's indexer op on Weft's kernels. It writes the step's keys, and fills the model's lists."""

import inspect
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm import envs
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.config import CompilationMode, VllmConfig, get_current_vllm_config
from vllm.forward_context import get_forward_context
from vllm.model_executor.custom_op import CustomOp, op_registry_oot
from vllm.model_executor.layers.sparse_attn_indexer import SparseAttnIndexer
from vllm.utils.deep_gemm import mqa_logits_use_mx_scales

from weft_attn._host import indexer
from weft_attn.integrations.vllm import _contract
from weft_attn.integrations.vllm._indexer import choice
from weft_attn.integrations.vllm._indexer.builder import WeftIndexerBackend, WeftIndexerMetadata
from weft_attn.integrations.vllm._indexer.merge import merge_lists
from weft_attn.integrations.vllm._refusals import refuse

_KEYS = {"quant_block_size": indexer.HEAD_DIM, "head_dim": indexer.HEAD_DIM, "scale_fmt": "ue8m0"}
# They size vLLM's scratch memory, or say what the model has done already. It gives no keys if it wrote them.
_UNNEEDED = "max_model_len", "max_pool_len", "max_total_seq_len", "skip_k_cache_insert", "skip_topk_buffer_clear"


class Replacement(CustomOp):
    """What Weft's ops share. Each also derives from the op that it replaces, as vLLM's registry demands."""

    replaced: ClassVar[type[CustomOp]]
    backend: ClassVar[type[WeftIndexerBackend]] = WeftIndexerBackend
    kept: ClassVar[tuple[str, ...]] = "k_cache", "topk_tokens", "topk_indices_buffer"  # of the constructor's arguments

    @classmethod
    def register_in_place(cls) -> None:
        if op_registry_oot.get(cls.replaced.__name__) is not cls:
            cls.replaced.register_oot(cls)

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        config, replaced = get_current_vllm_config(), self.replaced
        if not choice.chosen(config):  # a registration lasts for the process, which may go on to another engine
            self.__class__ = replaced
            replaced.__init__(self, *arguments, **keywords)
            return
        CustomOp.__init__(self)  # vLLM's own constructor demands DeepGEMM
        given = _given(replaced, arguments, keywords)
        for name in self.kept:
            setattr(self, name, given.pop(name))
        if (size := given["head_dim"]) != indexer.HEAD_DIM:
            refuse(f"WEFT's indexer takes heads of {indexer.HEAD_DIM}, and this model's are of {size}")
        _contract.check_arguments({name: value for name, value in given.items() if value != _KEYS.get(name)})
        if config.kernel_config.sparse_indexer_topk_backend != "auto":
            refuse("WEFT's indexer has its own top-k: leave sparse_indexer_topk_backend at auto")
        if config.compilation_config.mode != CompilationMode.NONE:
            refuse("WEFT's indexer does not run under torch.compile: set VLLM_USE_BREAKABLE_CUDAGRAPH=1")
        self._heads, self._dtype = _count_heads(config), torch.get_default_dtype()
        self._packed_scales = mqa_logits_use_mx_scales()  # as the models' own writers leave them
        self._scratch_bytes = envs.VLLM_SPARSE_INDEXER_MAX_LOGITS_MB << 20
        self.k_cache.get_attn_backend, self.k_cache.warm_up = lambda: self.backend, self._warm_up

    def forward(self, hidden_states: Tensor, q_quant: Tensor, k: Tensor | None, weights: Tensor) -> Tensor:
        self.select(q_quant, k, weights, self.topk_indices_buffer)
        return self.topk_indices_buffer

    @eager_break_during_capture
    def select(self, q: Tensor, k: Tensor | None, weights: Tensor, lists: Tensor, *pooling: Tensor) -> None:
        metadata = get_forward_context().attn_metadata
        if not isinstance(metadata, dict):  # vLLM is measuring memory
            torch.empty(self._scratch_bytes + 2 * lists.nbytes, dtype=torch.uint8, device=q.device)
            return
        if k is not None:
            self._write(metadata, k, *pooling)
        self._list(metadata[self.k_cache.prefix], q, weights, lists)

    def _write(self, metadata: dict[str, Any], k: Tensor, *pooling: Tensor) -> None:
        slots = metadata[self.k_cache.prefix].slots[: len(k)]
        indexer.write_keys(k[: len(slots)], self.k_cache.kv_cache, slots, packed_scales=self._packed_scales)

    def _list(self, meta: Any, q: Tensor, weights: Tensor, lists: Tensor) -> None:
        self._find_best(meta, q, weights, lists[: len(meta.lengths), : self.topk_tokens])

    def _find_best(self, meta: WeftIndexerMetadata, q: Tensor, weights: Tensor, best: Tensor) -> None:
        rows = slice(len(best)) if meta.rows is None else meta.rows
        scores = None if meta.shard.ranks == 1 else torch.empty_like(best, dtype=torch.float32)
        indexer.select_keys(
            q[rows], weights[rows], self.k_cache.kv_cache, meta.step.block_table, meta.requests, meta.lengths, best,
            max_length=meta.max_length, scratch_bytes=self._scratch_bytes, one_token_each=meta.one_token_each,
            packed_scales=self._packed_scales, listed_scores=scores,
        )  # fmt: skip
        if scores is not None:
            merge_lists(best, scores, meta.shard, self._scratch_bytes)

    def _warm_up(self, metadata: WeftIndexerMetadata) -> None:
        """The step has one token, which pads it."""
        q = self.k_cache.kv_cache.new_zeros(1, self._heads, indexer.HEAD_DIM).view(torch.float8_e4m3fn)
        k, weights = q.new_empty(1, indexer.HEAD_DIM, dtype=self._dtype), q.new_empty(1, self._heads, dtype=torch.float)
        self._warm_up_writer(metadata, k)
        self._list(metadata, q, weights, torch.empty_like(self.topk_indices_buffer[:1]))

    def _warm_up_writer(self, metadata: WeftIndexerMetadata, k: Tensor) -> None:
        self._write({self.k_cache.prefix: metadata}, k)


class WeftIndexer(Replacement, SparseAttnIndexer):
    replaced = SparseAttnIndexer


def _given(replaced: type[CustomOp], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
    """The arguments for vLLM's constructor by name, without those at their defaults and those that are not needed."""
    signature = inspect.signature(replaced.__init__)
    _, *bound = signature.bind(None, *arguments, **keywords).arguments.items()
    defaults = {name: parameter.default for name, parameter in signature.parameters.items()}
    return {name: value for name, value in bound if name not in _UNNEEDED and value is not defaults[name]}


def _count_heads(config: VllmConfig) -> int:
    model = config.model_config.hf_text_config
    return model.dsa_config.index_num_heads if hasattr(model, "dsa_config") else model.index_n_heads
