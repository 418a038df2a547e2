"""A tree's loss and gradients are those of its sequences unshared, in each form that a trainer passes."""

import sys
from types import SimpleNamespace

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from weft_attn import PrefixTree

from .tiny_models import DEVICE, build, error, gradients, tokens

PROMPT, OTHER = [5, 6, 7, 8, 9], [20, 21]
GROUPS = [(PROMPT, [[10, 11, 12], [13], [14, 15, 16, 17, 18]]), (OTHER, [[22, 23], [24, 25, 26]])]
SEQUENCES = [prompt + response for prompt, responses in GROUPS for response in responses]
TURNS = [*SEQUENCES, [*PROMPT, 10, 11, 30, 31], [*PROMPT, 10, 11, 30, 32], PROMPT, SEQUENCES[0]]

pytestmark = pytest.mark.filterwarnings("error:.*quadratic memory")


def ints(*values):
    return torch.tensor(values, device=DEVICE)


def trainable(family, implementation, **overrides):
    return build(family, implementation, **overrides).requires_grad_()


def loss_and_gradients(model, log_probs):
    values = torch.cat(list(log_probs))
    return values.detach(), gradients(model, values)


def chosen(logits, sequence):
    return logits[:-1].log_softmax(1).gather(1, ints(*sequence[1:])[:, None])[:, 0]


def errors(family, run, sequences, **overrides):
    """Of `run(model)`, which gives each sequence's log-probabilities, against eager attention on each alone."""
    weft, eager = (trainable(family, name, **overrides) for name in ("weft", "eager"))
    expected = loss_and_gradients(eager, (chosen(eager(ints(*ids)[None]).logits[0], ids) for ids in sequences))
    return list(map(error, loss_and_gradients(weft, run(weft)), expected))


def as_a_tree(model, **changes):
    tree = PrefixTree(TURNS, DEVICE)
    return tree.log_probs(model(**tree.model_inputs() | changes).logits[0])


@pytest.mark.parametrize("invariant", [False, True])
@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss", "gpt2"])
def test_the_public_tree(family, invariant, no_interpreter):
    assert max(errors(family, lambda model: as_a_tree(model, batch_invariant=invariant), TURNS)) <= 1e-4


def test_through_the_kernels():
    assert max(errors("mistral", as_a_tree, TURNS, num_hidden_layers=1)) <= 1e-4


def test_branches_that_see_each_other_would_fail(no_interpreter):
    rows = len(PrefixTree(TURNS).input_ids)
    one_run = {"tree_kv_index": ints(*range(rows)), "tree_cu_seqlens_q": ints(0, rows)}
    one_run["tree_cu_seqlens_k"] = ints(0, rows)
    assert min(errors("llama", lambda model: as_a_tree(model, **one_run), TURNS)) > 0.1


# The first group, laid out depth first. Its segments are the prompt and each response.
PATHS = [[0, 1, 2, 3, 4, *response] for response in ([5, 6, 7], [8], [9, 10, 11, 12, 13])]
TRL_1_20 = {"tree_kv_index": [0, 1, 2, 3, 4, *PATHS[0], *PATHS[1], *PATHS[2]], "tree_cu_seqlens_k": [0, 5, 13, 19, 29]}
TRL_1_21 = {
    "tree_kv_index": [*PATHS[0], *PATHS[1], *PATHS[2]],
    "tree_cu_chains_q": [0, 8, 9, 14],
    "tree_cu_chains_k": [0, 8, 14, 24],
}


@pytest.mark.parametrize("form", [TRL_1_20, TRL_1_21], ids=["segments", "chains"])
def test_trls_trees(form, no_interpreter):
    segments = {"tree_cu_seqlens_q": [0, 5, 8, 9, 14], "tree_segment_parents": [-1, 0, 0, 0]}
    inputs = {name: ints(*values) for name, values in (form | segments).items()}
    inputs |= {"tree_max_seqlen_q": 8, "tree_max_seqlen_k": 10, "tree_level_sizes": [1, 3], "tree_paths": object()}
    positions = ints(*range(8), 5, *range(5, 10))[None]

    def run(model):
        logits = model(ints(*range(5, 19))[None], position_ids=positions, use_cache=False, **inputs).logits[0]
        return (chosen(logits[path], ids) for path, ids in zip(PATHS, SEQUENCES, strict=False))

    assert max(errors("mistral", run, SEQUENCES[:3])) <= 1e-4


class GroupInfo(list):
    """As in the `prefix_grouper` package, a sequence that takes attributes."""


@pytest.mark.parametrize("side", ["right", "left"])
def test_verls_prefix_grouper(side, no_interpreter):
    def rows(values):
        return pad_sequence([ints(*row) for row in values], batch_first=True, padding_side=side)

    ids = rows([*prompt, *(token for response in responses for token in response)] for prompt, responses in GROUPS)
    positions = rows([[*range(8), 5, *range(5, 10)], [0, 1, 2, 3, 2, 3, 4]])
    groups = GroupInfo(SimpleNamespace(prefix_len=len(p), suffix_lens=list(map(len, rs))) for p, rs in GROUPS)
    grouper = SimpleNamespace(group_info=groups, padding_mask=ids > 0)
    paths = [*PATHS, [14, 15, 16, 17], [14, 15, 18, 19, 20]]

    def run(model):
        output = model(ids, attention_mask=ids > 0, position_ids=positions, use_cache=False, prefix_grouper=grouper)
        return (chosen(output.logits[ids > 0][path], own) for path, own in zip(paths, SEQUENCES, strict=True))

    assert max(errors("gpt_oss", run, SEQUENCES)) <= 1e-4


ROWS = len(PrefixTree(TURNS).input_ids)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("llama4_text", {}, "chunked_attention layers cannot follow"),
        ("recurrent_gemma", {}, "(recurrent|linear_attention) layers cannot follow"),
        ("bert", {}, "needs causal self-attention"),
        ("llama", {"attention_mask": torch.ones(1, ROWS, device=DEVICE)}, "leave out `attention_mask`"),
        ("llama", {"attention_mask": torch.zeros(1, 1, ROWS, ROWS, device=DEVICE)}, "full attention mask"),
        ("llama", {"cu_seq_lens_q": ints(0, ROWS)}, "`cu_seq_lens_q`, which Weft does not take beside"),
        ("llama", {"tree_cu_seqlens_k": None}, "needs `tree_cu_seqlens_k` as a tensor"),
        ("llama", {"tree_kv_index": [0]}, "`tree_kv_index` must be"),
        ("llama", {"tree_kv_index": None}, "passed `tree_cu_seqlens_q`"),
        ("llama", {"tree_kv_index": None, "prefix_grouper": 3}, "must be a PrefixGrouper"),
        ("llama", {"tree_depths": 3}, "passed `tree_depths`"),
    ],
)
def test_what_a_tree_cannot_serve_is_refused(family, changes, message, no_interpreter):
    with pytest.raises((NotImplementedError, TypeError, ValueError), match=message):
        as_a_tree(build(family, "weft"), **changes)


def test_verls_sequence_parallelism_is_refused(monkeypatch, no_interpreter):
    model, ulysses = build("llama", "weft"), SimpleNamespace(get_ulysses_sequence_parallel_world_size=lambda: 1)
    monkeypatch.setitem(sys.modules, "verl.utils.ulysses", ulysses)
    model(tokens(1, 3))
    ulysses.get_ulysses_sequence_parallel_world_size = lambda: 2
    with pytest.raises(NotImplementedError, match="ulysses_sequence_parallel_size=1"):
        model(tokens(1, 3))


def test_accelerates_context_parallelism_is_refused(no_interpreter):
    model = build("llama", "weft")
    pytest.importorskip("accelerate.big_modeling")._attach_context_parallel_hooks(model)
    with pytest.raises(NotImplementedError, match="cp_size=1"):
        model(tokens(1, 3))


def test_a_window_holds_where_a_trainer_drops_the_mask(no_interpreter):
    """As DeepSpeed's sequence parallelism does."""
    model, ids = build("mistral", "weft"), tokens(1, 9)
    for layer in model.model.layers:
        layer.self_attn.register_forward_pre_hook(lambda _, a, k: (a, k | {"attention_mask": None}), with_kwargs=True)
    assert error(model(ids).logits, build("mistral", "eager")(ids).logits) <= 1e-4
