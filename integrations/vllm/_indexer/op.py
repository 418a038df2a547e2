"""vLLM's indexer op on Weft's kernels. It writes the step's keys, and fills the model's lists."""

import inspect
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.config import CompilationMode, get_current_vllm_config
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
_UNNEEDED = "max_model_len", "max_total_seq_len", "skip_k_cache_insert", "skip_topk_buffer_clear"


def register() -> None:
    if op_registry_oot.get(SparseAttnIndexer.__name__) is not WeftIndexer:
        SparseAttnIndexer.register_oot(WeftIndexer)


class WeftIndexer(SparseAttnIndexer):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        config = get_current_vllm_config()
        if not choice.chosen(config):  # a registration lasts for the process, which may go on to another engine
            self.__class__ = SparseAttnIndexer
            SparseAttnIndexer.__init__(self, *arguments, **keywords)
            return
        CustomOp.__init__(self)  # vLLM's own constructor demands DeepGEMM
        given = _given(arguments, keywords)
        self.k_cache, self.topk_tokens = given.pop("k_cache"), given.pop("topk_tokens")
        self.topk_indices_buffer = given.pop("topk_indices_buffer")
        _contract.check_arguments({name: value for name, value in given.items() if value != _KEYS.get(name)})
        if config.kernel_config.sparse_indexer_topk_backend != "auto":
            refuse("WEFT's indexer has its own top-k: leave sparse_indexer_topk_backend at auto")
        if config.compilation_config.mode != CompilationMode.NONE:
            refuse("WEFT's indexer does not run under torch.compile: set VLLM_USE_BREAKABLE_CUDAGRAPH=1")
        self._heads, self._dtype = config.model_config.hf_text_config.index_n_heads, torch.get_default_dtype()
        self._packed_scales = mqa_logits_use_mx_scales()  # as the models' own writers leave them
        self._scratch_bytes = envs.VLLM_SPARSE_INDEXER_MAX_LOGITS_MB << 20
        self.k_cache.get_attn_backend, self.k_cache.warm_up = lambda: WeftIndexerBackend, self._warm_up

    def forward(self, hidden_states: Tensor, q_quant: Tensor, k: Tensor | None, weights: Tensor) -> Tensor:
        self.select(q_quant, k, weights, self.topk_indices_buffer)
        return self.topk_indices_buffer

    @eager_break_during_capture
    def select(self, q: Tensor, k: Tensor | None, weights: Tensor, lists: Tensor) -> None:
        metadata = get_forward_context().attn_metadata
        if isinstance(metadata, dict):
            self._select(q, k, weights, lists, metadata[self.k_cache.prefix])
        else:  # vLLM is measuring memory
            torch.empty(self._scratch_bytes + 2 * lists.nbytes, dtype=torch.uint8, device=q.device)

    def _select(self, q: Tensor, k: Tensor | None, weights: Tensor, lists: Tensor, meta: WeftIndexerMetadata) -> None:
        cache, step, tokens = self.k_cache.kv_cache, meta.step, len(meta.lengths)
        if k is not None:
            slots = step.slot_mapping[: len(k)]
            indexer.write_keys(k[: len(slots)], cache, slots, packed_scales=self._packed_scales)
        rows, lists = slice(tokens) if meta.rows is None else meta.rows, lists[:tokens, : self.topk_tokens]
        scores = None if meta.shard.ranks == 1 else torch.empty_like(lists, dtype=torch.float32)
        indexer.select_keys(
            q[rows], weights[rows], cache, step.block_table, meta.requests, meta.lengths, lists,
            max_length=meta.max_length, scratch_bytes=self._scratch_bytes, one_token_each=meta.one_token_each,
            packed_scales=self._packed_scales, listed_scores=scores,
        )  # fmt: skip
        if scores is not None:
            merge_lists(lists, scores, meta.shard, self._scratch_bytes)

    def _warm_up(self, metadata: WeftIndexerMetadata) -> None:
        """The step has one token, which pads it."""
        q = self.k_cache.kv_cache.new_zeros(1, self._heads, indexer.HEAD_DIM).view(torch.float8_e4m3fn)
        k, weights = q.new_empty(1, indexer.HEAD_DIM, dtype=self._dtype), q.new_empty(1, self._heads, dtype=torch.float)
        lists = torch.empty_like(self.topk_indices_buffer[:1])
        self._select(q, k, weights, lists, metadata)


def _given(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
    """The arguments for vLLM's constructor by name, without those at their defaults and those that are not needed."""
    signature = inspect.signature(SparseAttnIndexer.__init__)
    _, *bound = signature.bind(None, *arguments, **keywords).arguments.items()
    defaults = {name: parameter.default for name, parameter in signature.parameters.items()}
    return {name: value for name, value in bound if name not in _UNNEEDED and value is not defaults[name]}
