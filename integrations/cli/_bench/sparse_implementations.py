"""How Weft and its peers run a sparse batch. Padding the heads is done before the calls, which favours FlashMLA."""

import functools
from typing import Any

from torch import Tensor
from torch.nn.functional import pad

from weft_attn.integrations.cli._bench.batch import Unsupported, Variants
from weft_attn.integrations.cli._bench.sparse import SparseBatch

_FLASHMLA_HEADS, _FLASHMLA_PAGE = 64, 64


def weft(weft: Any, batch: SparseBatch) -> Variants:
    lists = batch.table, batch.key_lengths
    yield lambda layer: weft.sparse_attention(batch.q, batch.stored[layer], None, *lists, out=batch.out)


def fa3(kernels: Any, batch: SparseBatch) -> Variants:
    """As vLLM's FLASH_ATTN_MLA_SPARSE calls it."""
    (_, attend), work = kernels, batch.work
    if work.ds_mla:
        raise Unsupported("takes no fp8_ds_mla cache")
    latent_q, rotary_q = batch.q.tensor_split([work.value_dim], -1)

    def call(splits: int, layer: int) -> Tensor:
        k, v = batch.caches[layer]
        return attend(
            rotary_q, k[..., work.value_dim :], v, max_seqlen_q=1, cu_seqlens_q=batch.offsets, max_seqlen_k=work.top_k,
            seqused_k=batch.key_lengths, block_table=batch.table, q_v=latent_q, softmax_scale=batch.scale, causal=True,
            num_splits=splits, fa_version=3,
        )  # fmt: skip

    for splits in (1, 0) if work.max_queries == 1 else (1,):  # 0 is its own heuristic
        yield functools.partial(call, splits)


def flashmla(kernels: Any, batch: SparseBatch) -> Variants:
    """As vLLM's FLASHMLA_SPARSE calls it."""
    (plan_for, decode, prefill), work = kernels, batch.work
    padded = pad(batch.q, (0, 0, 0, -work.heads % _FLASHMLA_HEADS))

    def over_16_bits(q: Tensor, layer: int) -> Tensor:
        out = prefill(q, batch.stored[layer], batch.table[:, None], batch.scale, topk_length=batch.key_lengths)[0]
        return out[:, : work.heads]

    def over_fp8(q: Tensor, lists: Tensor, plan: Any, layer: int) -> Tensor:
        cache, options = batch.stored[layer].unflatten(0, (-1, work.page_size)), {"softmax_scale": batch.scale}
        out = decode(q, cache, None, None, work.value_dim, plan, indices=lists, is_fp8_kvcache=True, **options)[0]
        return out.flatten(0, 1)[:, : work.heads]

    if not work.ds_mla:
        for q in (padded, batch.q) if work.heads < _FLASHMLA_HEADS else (padded,):  # this kernel can take fewer heads
            yield functools.partial(over_16_bits, q)
    elif work.page_size != _FLASHMLA_PAGE:
        raise Unsupported(f"needs pages of {_FLASHMLA_PAGE}")
    else:
        for shape in dict.fromkeys([(len(work.lengths), work.max_queries), (1, work.tokens)]):  # by request, or as one
            yield functools.partial(
                over_fp8, padded.unflatten(0, shape), batch.table.unflatten(0, shape), plan_for()[0]
            )
