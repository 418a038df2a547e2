"""Decode context parallelism: two processes each hold half of the keys, and merge their results over gloo.

Under ShardQ they each hold all the keys, and exchange their heads for half of the tokens.
"""

import math
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("vllm")

from vllm.distributed import init_distributed_environment, initialize_model_parallel

from weft_attn.integrations.vllm._indexer.builder import WeftIndexerMetadataBuilder
from weft_attn.integrations.vllm._indexer.merge import merge_lists
from weft_attn.integrations.vllm._planning.shards import Shard

from .mla_runner import MLARunner, deepseek, make_mla_layer
from .packed_runner import PackedRunner
from .runner import DECODE, DEVICE, DIM, LLAMA, Runner, configured, make_layer
from .sparse_runner import SparseRunner, make_sparse_layer, sparse_deepseek

RANKS = 2
MIXED = [(1, 70), (3, 33), (10, 52), (2, 2)]

forks = pytest.mark.skipif(DEVICE.type != "cpu", reason="the ranks are forked, which CUDA does not survive")


class Sharded:
    """The ranks draw the same keys and values, but their own queries, as under tensor parallelism."""

    def draw(self, tokens):
        (q, *rest), stored = super().draw(tokens)
        return (q.roll(self.shard[0], dims=-1), *rest), stored

    def prepare(self, shapes, *arguments, **keywords):
        """One row of padding is enough: the interpreter takes vLLM's merge row by row."""
        batch, rows = super().prepare(shapes, *arguments, **keywords), 1 + sum(new for new, _ in shapes)
        batch.inputs = [tensor[:rows] for tensor in batch.inputs]
        batch.common = batch.common.unpadded(rows, batch.common.num_reqs)
        return batch


class DenseRunner(Sharded, Runner):
    pass


class ShardedPackedRunner(Sharded, PackedRunner):
    pass


class LatentRunner(Sharded, MLARunner):
    pass


class ShardedSparseRunner(SparseRunner):
    def draw(self, tokens):
        (q, *rest), stored = super().draw(tokens)
        return (q.roll(torch.distributed.get_rank(), dims=-1), *rest), stored


def dense(config, rank):
    sinks = torch.tensor([3.0 - rank, -math.inf if rank else 0.5])
    for turn, collective, options in [(1, "ag_rs", {"sinks": sinks}), (4, "a2a", {"per_layer_sliding_window": 9})]:
        config.parallel_config.cp_kv_cache_interleave_size = turn
        config.parallel_config.dcp_comm_backend = collective
        layer = make_layer(collective, heads=(2, 1, DIM), **options)
        runner = DenseRunner(config, layer, shard=(rank, RANKS, turn))
        runner.step(MIXED)
        metadata = runner.step(DECODE)  # one request has no key on the second rank
    batch = runner.prepare([(1, 82), (1, 5), (1, 17)])
    runner.builder.update_draft_decode_metadata(metadata)
    runner.check(batch, metadata)


def packed(config, rank):
    config.cache_config.cache_dtype = "int4_per_token_head"
    layer = make_layer(heads=(2, 1, DIM), cache_config=config.cache_config)
    runner = ShardedPackedRunner(config, layer, shard=(rank, RANKS, 1))
    runner.step(MIXED)
    runner.step(DECODE)


def latent(config, rank):
    runner = LatentRunner(config, make_mla_layer(config), shard=(rank, RANKS, 1))
    assert not runner.builder._may_prefill_in_one_pass, "a rank's cache lacks the other ranks' keys"
    runner.step(DECODE)
    runner.step(MIXED)


def sparse(config, rank):
    layer = make_sparse_layer(config, sinks=torch.tensor([3.0 + rank, -math.inf if rank else 4.5]))
    ShardedSparseRunner(config, layer, shard=(rank, RANKS, 1)).step([(1, 1), (1, 70), (3, 33)])

    shard, scores = Shard(rank, RANKS, interleave=4), torch.randn(3, 40, generator=torch.Generator().manual_seed(1))
    scores[torch.arange(40) >= torch.tensor([[40], [11], [3]])] = -math.inf
    own_scores, own = scores[:, torch.arange(40) // 4 % RANKS == rank].topk(6)
    merge_lists(lists := own.int().masked_fill(own_scores.isinf(), -1), own_scores, shard, scratch_bytes=800)
    best, expected = scores.topk(6)
    assert torch.equal(lists.sort().values, expected.masked_fill(best.isinf(), -1).int().sort().values)


def sparse_with_shardq(config, rank):
    config.attention_config.sparse_mla_shard_q_min_tokens = 8
    layer = make_sparse_layer(config, shardq_eligible=True, sinks=torch.tensor([3.0 + rank, 5.0 - 3 * rank]))
    runner = ShardedSparseRunner(config, layer)
    batch = runner.prepare([(1, 70), (9, 52)])
    batch.common = batch.common.unpadded(10, 2)
    metadata = runner.builder.build(0, batch.common)
    lists, ours = layer.impl.topk_indices_buffer, 1 + metadata.shardq.local_token_ids
    assert 0 < len(ours) < 9
    lists[1 : 1 + len(ours)] = lists[ours]  # as an indexer leaves them
    runner.check(batch, metadata)

    config.compilation_config.static_forward_context["indexer"] = SimpleNamespace(use_shardq=True)
    scored = WeftIndexerMetadataBuilder(runner.spec, ["indexer"], config, DEVICE).build(0, batch.common)
    assert scored.rows.tolist() == [0, *ours.tolist()] and scored.lengths.tolist() == [70, *(43 + ours).tolist()]


def join(rank, folder, model, work):
    from .cpu_platform import weft_cpu_interpreter  # noqa: F401

    torch.set_num_threads(1)  # a fork lacks its parent's OpenMP threads, and would wait for them forever
    with configured(folder / str(rank), model) as config:
        parallel, shards = config.parallel_config, 1 if work is sparse_with_shardq else RANKS
        parallel.tensor_parallel_size = parallel.world_size = RANKS
        parallel.decode_context_parallel_size = shards
        init_distributed_environment(RANKS, rank, f"file://{folder}/store", rank, "gloo")
        initialize_model_parallel(RANKS, decode_context_model_parallel_size=shards)
        work(config, rank)


@forks
@pytest.mark.parametrize(
    ("model", "work"),
    [
        (LLAMA, dense),
        (LLAMA, packed),
        (deepseek(rank=256), latent),
        (sparse_deepseek(), sparse),
        (sparse_deepseek(), sparse_with_shardq),
    ],
    ids=["dense", "int4", "MLA", "sparse", "ShardQ"],
)
def test_two_ranks_match_the_textbook(tmp_path, monkeypatch, model, work):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("VLLM_HOST_IP", "127.0.0.1")
    for rank in range(RANKS):
        (tmp_path / str(rank)).mkdir()
    torch.multiprocessing.start_processes(join, (tmp_path, model, work), RANKS, start_method="fork")


@pytest.mark.parametrize(("ranks", "turn"), [(1, 1), (2, 1), (3, 4)])
def test_a_shard_counts_its_keys(ranks, turn):
    positions = torch.arange(50)
    for rank in range(ranks):
        held = positions // turn % ranks == rank
        assert torch.equal(Shard(rank, ranks, turn).keys_before(positions + 1), held.cumsum(0))


def test_alibi_is_refused(config, monkeypatch):
    monkeypatch.setattr("vllm.distributed.parallel_state.get_dcp_world_size_and_rank", lambda enabled: (RANKS, 0))
    with pytest.raises(NotImplementedError, match="ALiBi with decode context parallelism"):
        make_layer(alibi_slopes=[1.0] * 4)
