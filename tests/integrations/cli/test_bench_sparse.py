"""The sparse suite's lists, and what it asks of each peer. Their kernels need a GPU, so PyTorch takes their place."""

from dataclasses import replace

import pytest
import torch

from weft_attn.integrations.cli._bench import sparse_implementations, suites
from weft_attn.integrations.cli._bench.batch import Unsupported
from weft_attn.integrations.cli._bench.reference import every_token
from weft_attn.integrations.cli._bench.sparse import SparseBatch, SparseWorkload
from weft_attn.integrations.cli._bench.timing import CAREFUL

SMALL = SparseWorkload([(2, 128)] * 3, heads=2, top_k=16)


def attend(q, rows, lists, scale):
    """Rows are [rows, columns], or the bytes of fp8_ds_mla."""
    assert lists.dtype == torch.int32 and lists.is_contiguous()
    keys = rows[lists]
    if rows.dtype == torch.uint8:
        codes, scales, rotary = (part.contiguous() for part in keys.split([512, 16, 128], -1))
        latent = codes.view(torch.float8_e4m3fn).float() * scales.view(torch.float32).repeat_interleave(128, -1)
        keys = torch.cat([latent, rotary.view(torch.bfloat16)], -1)
    return (q.float() @ keys.float().mT * scale).softmax(-1) @ keys[..., :512].float()


def faults(variants, batch):
    return [every_token(batch).fault(call(0)) for call in variants]


def test_the_published_workloads_stay_as_they_are_and_read_past_the_l2_cache():
    works = suites.SPARSE.values()
    assert (len(works), sum(work.flops for work in works)) == (14, 2 * 2048 * 1088 * (43_040 + 4096 * 160))
    assert suites.SPARSE["sparse decode fp8_ds_mla b32 h16"].bytes == 32 * 2048 * 656
    assert all(CAREFUL.layers(work) * work.bytes > 80e6 for work in works if work.max_queries <= 2)
    assert not suites.SPARSE.keys() & suites.STANDARD.keys()


@pytest.mark.parametrize("queries", [1, 2, 32])
def test_the_bytes_are_those_of_the_distinct_rows(queries):
    work = SparseWorkload([(queries, 4096)] * 4, heads=1, head_dim=2, value_dim=1, top_k=512)
    assert SparseBatch(work, 1, "cpu").table.unique().numel() * 4 == pytest.approx(work.bytes, rel=0.02)


def test_a_list_holds_distinct_keys_of_its_request_up_to_its_token():
    batch = SparseBatch(replace(SMALL, lengths=[(8, 32)] * 2, page_size=16, top_k=25), 1, "cpu")
    for token, rows in enumerate(batch.table.tolist()):
        pages = batch.pages[token // 8].tolist()
        positions = {16 * pages.index(row // 16) + row % 16 for row in rows}
        assert len(positions) == 25 and max(positions) <= 24 + token % 8


@pytest.mark.parametrize(("queries", "splits"), [(1, [1, 0]), (2, [1])])
def test_fa3_gets_each_list_as_a_table_of_one_token_pages(queries, splits):
    batch, seen = SparseBatch(replace(SMALL, lengths=[(queries, 128)] * 3), 1, "cpu"), []

    def kernel(q, k, v, *, q_v, block_table, softmax_scale, cu_seqlens_q, seqused_k, num_splits, **_):
        assert (k.shape[1:], v.shape[1:], k.stride(0)) == ((1, 1, 64), (1, 1, 512), 576)
        assert cu_seqlens_q.tolist() == list(range(len(q) + 1)) and seqused_k.tolist() == [16] * len(q)
        seen.append(num_splits)
        return attend(torch.cat([q_v, q], -1), torch.cat([v, k], -1).flatten(1), block_table, softmax_scale)

    assert faults(sparse_implementations.fa3((None, kernel), batch), batch) == [None] * len(splits)
    assert seen == splits


@pytest.mark.parametrize(
    ("ds_mla", "shapes"), [(False, [(6, 64, 576), (6, 2, 576)]), (True, [(3, 2, 64, 576), (1, 6, 64, 576)])]
)
def test_flashmla_runs_in_each_of_its_ways(ds_mla, shapes):
    batch, seen = SparseBatch(replace(SMALL, ds_mla=ds_mla), 1, "cpu"), {}

    def decode(q, cache, table, lengths, value_dim, plan, *, indices, is_fp8_kvcache, softmax_scale):
        assert (cache.shape[1:], value_dim, is_fp8_kvcache) == ((64, 1, 656), 512, True) and plan not in seen.values()
        seen[q.shape] = plan
        return attend(q, cache.view(-1, 656), indices, softmax_scale), None

    def prefill(q, cache, indices, scale, *, topk_length):
        assert (cache.shape[1:], indices.shape, topk_length.tolist()) == ((1, 576), (6, 1, 16), [16] * 6)
        seen[q.shape] = None
        return attend(q, cache[:, 0], indices[:, 0], scale), None, None

    kernels = lambda: (object(), None), decode, prefill
    assert faults(sparse_implementations.flashmla(kernels, batch), batch) == [None, None]
    assert list(seen) == shapes


@pytest.mark.parametrize(("peer", "reason"), [("fa3", "no fp8_ds_mla"), ("flashmla", "pages of 64")])
def test_a_peer_skips_what_it_cannot_take(peer, reason):
    batch = SparseBatch(replace(SMALL, ds_mla=True, page_size=16), 1, "cpu")
    with pytest.raises(Unsupported, match=reason):
        next(getattr(sparse_implementations, peer)([None] * (2 if peer == "fa3" else 3), batch))
