"""Decode context parallelism: two processes each hold half of the keys, and merge their results over gloo."""

import math

import pytest
import torch

pytest.importorskip("vllm")

from vllm.distributed import init_distributed_environment, initialize_model_parallel

from weft_attn.integrations.vllm._planning.shards import Shard

from .mla_runner import MLARunner, deepseek, make_mla_layer
from .runner import DECODE, DEVICE, DIM, LLAMA, Runner, configured, make_layer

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


class LatentRunner(Sharded, MLARunner):
    pass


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


def latent(config, rank):
    runner = LatentRunner(config, make_mla_layer(config), shard=(rank, RANKS, 1))
    assert not runner.builder._may_prefill_in_one_pass, "a rank's cache lacks the other ranks' keys"
    runner.step(DECODE)
    runner.step(MIXED)


def join(rank, folder, model, work):
    from .cpu_platform import weft_cpu_interpreter  # noqa: F401

    torch.set_num_threads(1)  # a fork lacks its parent's OpenMP threads, and would wait for them forever
    with configured(folder / str(rank), model) as config:
        parallel = config.parallel_config
        parallel.tensor_parallel_size = parallel.decode_context_parallel_size = parallel.world_size = RANKS
        init_distributed_environment(RANKS, rank, f"file://{folder}/store", rank, "gloo")
        initialize_model_parallel(RANKS, decode_context_model_parallel_size=RANKS)
        work(config, rank)


@forks
@pytest.mark.parametrize(("model", "work"), [(LLAMA, dense), (deepseek(rank=256), latent)], ids=["dense", "MLA"])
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
