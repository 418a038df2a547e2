"""`PrefixTree`, and the gather under it."""

import random

import pytest
import torch
from batches import DEVICE

import weft_attn
from weft_attn import PrefixTree
from weft_attn._api.gather import gather_rows


@pytest.mark.parametrize("seed", range(10))
def test_each_prefix_has_one_row_and_unpacks_in_the_given_order(seed):
    draw = random.Random(seed)
    sequences = [draw.choices(range(2), k=draw.randint(1, 6)) for _ in range(draw.randint(1, 12))]
    tree = PrefixTree(sequences, DEVICE)
    assert len(tree.input_ids) == len({tuple(ids[: end + 1]) for ids in sequences for end in range(len(ids))})
    assert [ids.tolist() for ids in tree.unpack(tree.input_ids)] == sequences
    assert [ids.tolist() for ids in tree.unpack(tree.position_ids)] == [list(range(len(ids))) for ids in sequences]

    logits = torch.randn(len(tree.input_ids), 2, device=DEVICE)
    for ids, own, log_probs in zip(sequences, tree.unpack(logits), tree.log_probs(logits), strict=True):
        torch.testing.assert_close(log_probs, own.log_softmax(1)[range(len(ids) - 1), ids[1:]])


def test_attention_and_its_gradients_are_those_of_the_sequences_alone():
    tree = PrefixTree([[1, 2, 3, 4, 5], [1, 2, 3, 6], [1, 7]], DEVICE)
    torch.manual_seed(0)
    inputs = [torch.randn(7, heads, 16, device=DEVICE, requires_grad=True) for heads in (2, 1, 1)]
    shared = torch.cat(tree.unpack(tree.attention(*inputs, window=(2, 0))))
    sequences = zip(*(tree.unpack(x) for x in inputs), strict=True)
    alone = torch.cat([weft_attn.attention(q[None], k[None], v[None], window=(2, 0))[0] for q, k, v in sequences])
    upstream = torch.randn_like(alone)
    torch.testing.assert_close(shared, alone)
    torch.testing.assert_close(*(torch.autograd.grad(out, inputs, upstream) for out in (shared, alone)))


def test_scales_by_token_follow_their_keys():
    tree = PrefixTree([[1, 2, 3], [1, 2, 4, 5], [7]], DEVICE)
    (q, k, v), (k_scale, v_scale) = torch.randn(3, 6, 2, 16, device=DEVICE), torch.rand(2, 6, 2, device=DEVICE) + 0.5
    scaled = tree.attention(q, k * k_scale[..., None], v * v_scale[..., None])
    torch.testing.assert_close(tree.attention(q, k, v, k_scale=k_scale, v_scale=v_scale, mask=None), scaled)


@pytest.mark.parametrize("trains", [False, True])
def test_attention_traces_whole(trains):
    tree, inputs = PrefixTree([[1, 2], [1, 3]], DEVICE), torch.randn(3, 3, 1, 16, device=DEVICE, requires_grad=trains)
    torch.compiler.reset()
    compiled = torch.compile(tree.attention, backend="aot_eager", fullgraph=True)
    assert torch.equal(compiled(*inputs), tree.attention(*inputs))


def test_the_gathers_gradient():
    index = torch.tensor([3, 0, 3, 1, 3], device=DEVICE)  # rows 2 and 4 have no copy
    inputs = [torch.randn(shape, dtype=torch.float64, device=DEVICE, requires_grad=True) for shape in ((5, 2, 3), 5)]
    assert torch.autograd.gradcheck(lambda *tensors: gather_rows(index, *tensors), inputs)


def test_the_gather_rounds_a_rows_gradient_once():
    """In bfloat16, a running sum of ones would stop at 256."""
    rows = torch.zeros(2, 64, dtype=torch.bfloat16, device=DEVICE, requires_grad=True)
    gather_rows(torch.arange(1024, device=DEVICE) % 2, rows)[0].sum().backward()
    assert (rows.grad == 512).all()


@pytest.mark.gpu
def test_gradients_repeat_bit_for_bit():
    tree = PrefixTree([[0] * 1000 + [rollout] * 100 for rollout in range(1, 17)], DEVICE)
    shapes = [(len(tree.input_ids), heads, 128) for heads in (8, 2, 2, 8)]
    *inputs, upstream = (torch.randn(x, dtype=torch.bfloat16, device=DEVICE, requires_grad=True) for x in shapes)
    first, *others = (torch.autograd.grad(tree.attention(*inputs), inputs, upstream) for _ in range(20))
    assert all(all(map(torch.equal, first, other)) for other in others)


@pytest.mark.parametrize(
    ("sequences", "message"),
    [
        ([], "sequences is empty"),
        ([[1], []], r"sequences\[1\] must have shape \[tokens\]"),
        ([1, 2], r"sequences\[0\] must have shape \[tokens\]"),
        (["text"], r"sequences\[0\] must be a list or a tensor"),
        ([[0.5]], "int32 or int64"),
        ([[1, -100]], "not negative; got -100"),
    ],
)
def test_bad_sequences_are_named(sequences, message):
    with pytest.raises((TypeError, ValueError), match=message):
        PrefixTree(sequences)


def test_bad_tensors_and_options_are_named():
    tree, x = PrefixTree([[1, 2], [1, 3]]), torch.zeros(3, 1, 16)
    with pytest.raises(ValueError, match=r"logits must have shape \[3, ...\]"):
        tree.log_probs(torch.zeros(1, 3, 4))
    with pytest.raises(ValueError, match=r"v must have shape \[3, ...\]"):
        tree.attention(x, x, x[:2])
    with pytest.raises(ValueError, match="values is on meta, but the tree is on cpu"):
        tree.unpack(x.to("meta"))
    with pytest.raises(ValueError, match="a vocabulary of 3, but a token's id is 3"):
        tree.log_probs(torch.zeros(3, 3))
    with pytest.raises(ValueError, match=r"alibi_slopes must have shape \[heads\]"):
        tree.attention(x, x, x, alibi_slopes=torch.ones(2, 1))
    with pytest.raises(ValueError, match="takes no mask"):
        tree.attention(x, x, x, mask=torch.ones(2, dtype=torch.bool))
