"""The mask function against the mask that transformers builds for eager attention."""

import copy

import pytest
import torch
from accelerate.utils import send_to_device
from transformers import masking_utils as hf

from weft_attn.integrations.transformers._masks.compact import CompactMask, visibility_of
from weft_attn.integrations.transformers._masks.make import make_mask
from weft_attn.integrations.transformers._masks.visibility import Visibility

pytestmark = pytest.mark.filterwarnings("ignore:This model computes with its attention mask")

PADDING = torch.tensor([[0, 0, 1, 1, 1, 1, 1, 1, 1], [1, 1, 0, 1, 0, 1, 1, 1, 0]], dtype=torch.bool)
DOCUMENTS = torch.tensor([[0, 0, 0, 0, 0, 1, 1, 2, 2], [0, 1, 1, 1, 1, 1, 1, 1, 1]])
FUNCTIONS = {
    "causal": hf.causal_mask_function,
    "bidirectional": hf.bidirectional_mask_function,
    "window": hf.sliding_window_causal_mask_function(3),
    "window of one": hf.sliding_window_causal_mask_function(1),
    "empty window": hf.sliding_window_causal_mask_function(0),
    "window with no right edge": hf.sliding_window_overlay(3),
    "band": hf.sliding_window_bidirectional_mask_function(2),
    "two windows": hf.and_masks(hf.sliding_window_bidirectional_overlay(1), hf.sliding_window_causal_mask_function(4)),
    "only the past": lambda batch, head, query, key: key <= query - 1,
    "only the future": lambda batch, head, query, key: key >= query,
    "chunks": hf.chunked_causal_mask_function(3, torch.tensor([2, 0])),
}
STEPS = {
    "prefill": {"q_length": 9, "kv_length": 9},
    "decode": {"q_length": 1, "kv_length": 9, "q_offset": 8},
    "append": {"q_length": 3, "kv_length": 9, "q_offset": 6},
    "sliding cache": {"q_length": 2, "kv_length": 5, "q_offset": 7, "kv_offset": 4},
    "static prefill": {"q_length": 9, "kv_length": 14},
    "static decode": {"q_length": 1, "kv_length": 14, "q_offset": torch.tensor(8)},
    "cross attention": {"q_length": 12, "kv_length": 9},
}
LONG_PADDING = PADDING.repeat_interleave(3, 1)
LONG_STEPS = {
    "prefill": {"q_length": 27, "kv_length": 27},
    "sliding cache": {"q_length": 20, "kv_length": 23, "q_offset": 7, "kv_offset": 4},
    "static prefill": {"q_length": 27, "kv_length": 40},
    "static append": {"q_length": 20, "kv_length": 40, "q_offset": torch.tensor(7)},
}


def assert_equals_eager(mask, **arguments):
    assert torch.equal(mask.clone(), hf.eager_mask(**arguments))


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("function", FUNCTIONS)
def test_known_masks_are_compact_and_equal_eagers(function, step):
    for padding in (None, PADDING):
        arguments = {"batch_size": 2, "mask_function": FUNCTIONS[function], "attention_mask": padding, **STEPS[step]}
        mask = make_mask(**arguments)
        assert isinstance(mask, CompactMask)
        assert_equals_eager(mask, **arguments)


@pytest.mark.parametrize("step", LONG_STEPS)
@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_prefill_sees_the_same_keys_by_spans_alone_once_they_are_unpadded(function, step):
    arguments = {"mask_function": FUNCTIONS[function], "attention_mask": LONG_PADDING, **LONG_STEPS[step]}
    queries, keys = arguments["q_length"], arguments["kv_length"]
    labels = torch.eye(keys).expand(2, 1, -1, -1)
    seen, moved, _ = visibility_of(make_mask(2, **arguments)).unpad(labels, labels)
    assert seen.mask is None
    counts = seen.table(queries, moved.shape[2], "cpu").float() @ moved
    assert torch.equal(counts, (hf.eager_mask(2, **arguments) == 0).float())
    assert_equals_eager(make_mask(2, **arguments), batch_size=2, **arguments)


@pytest.mark.parametrize("step", ["decode", "static decode"])
def test_spans_leave_out_the_padding_at_both_ends(step):
    padding = torch.cat([PADDING, torch.zeros(1, 9, dtype=torch.bool)])
    starts, ends = visibility_of(make_mask(3, attention_mask=padding, **STEPS[step])).spans[..., 0].tolist()
    assert (starts[:2], ends[:2]) == ([2, 0], [9, 8])
    assert starts[2] >= ends[2]


@pytest.mark.parametrize("length", [5, 17, 32])
def test_tables_are_aligned_alike_at_every_length(length):
    seen = visibility_of(make_mask(2, length, length, attention_mask=torch.ones(2, length, dtype=torch.bool)))
    spans = [*seen.spans, *(() if seen.unpadded_spans is None else seen.unpadded_spans)]
    assert all(table.stride(0) % 16 == 0 and table.data_ptr() % 16 == 0 for table in (seen.mask, *spans))


@pytest.mark.skipif(not hasattr(hf, "remap_positions_for_packed_sequence"), reason="added after transformers 5.17")
@pytest.mark.parametrize("function", ["causal", "window", "band", "chunks"])
def test_packed_documents_whose_positions_restart(function):
    positions = torch.arange(9) - torch.searchsorted(DOCUMENTS, DOCUMENTS)
    restarted = hf.remap_positions_for_packed_sequence(FUNCTIONS[function], positions)
    packed = hf.and_masks(restarted, hf.packed_sequence_mask_function(DOCUMENTS))
    arguments = {"batch_size": 2, "mask_function": packed, **STEPS["prefill"]}
    mask = make_mask(**arguments)
    assert isinstance(mask, CompactMask)
    assert_equals_eager(mask, **arguments)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_packed_documents(function):
    packed = hf.and_masks(FUNCTIONS[function], hf.packed_sequence_mask_function(DOCUMENTS))
    arguments = {"batch_size": 2, "mask_function": packed, **STEPS["prefill"]}
    mask = make_mask(**arguments)
    assert isinstance(mask, CompactMask)
    assert_equals_eager(mask, **arguments)


@pytest.mark.parametrize(
    "function",
    [
        hf.or_masks(hf.causal_mask_function, hf.sliding_window_bidirectional_overlay(1)),
        hf.and_masks(hf.causal_mask_function, lambda batch, head, query, key: key % 2 == 0),
        hf.and_masks(hf.bidirectional_mask_function, hf.packed_sequence_mask_function(PADDING.long())),
        lambda batch, head, query, key: key != query,
        lambda batch, head, query, key: (key <= query) & (head == 0),
        lambda batch, head, query, key: (key <= query) & (query >= 2),
        lambda batch, head, query, key: query - key <= 2,
    ],
    ids=["union", "a model's own function", "interleaved documents", "not itself", "by head", "by query", "signed"],
)
def test_other_masks_are_built_in_full_with_a_warning(function):
    arguments = {"batch_size": 2, "mask_function": function, "use_vmap": True, **STEPS["prefill"]}
    with pytest.warns(UserWarning, match="no compact form"):
        mask = make_mask(**arguments)
    assert_equals_eager(mask, **arguments)


def test_a_table_that_is_not_transformers_own_is_not_taken_for_positions():
    def block_causal(batch, head, query, key):
        return DOCUMENTS[batch, key] <= DOCUMENTS[batch, query]

    arguments = {"batch_size": 2, "mask_function": block_causal, **STEPS["prefill"]}
    with pytest.warns(UserWarning, match="no compact form"):
        assert_equals_eager(make_mask(**arguments), **arguments)


def test_a_window_that_the_model_adds_is_compact():
    mask = make_mask(2, 9, 9, mask_function=FUNCTIONS["window"], use_vmap=True)
    assert visibility_of(mask) == Visibility(causal=True, window=(2, None))


def test_flags_alone_describe_the_first_prompt_in_a_static_cache():
    assert visibility_of(make_mask(2, **STEPS["static prefill"])) == Visibility(causal="top_left")


@pytest.mark.parametrize("step", ["prefill", "decode", "append", "sliding cache"])
def test_flags_alone_describe_an_unpadded_batch(step):
    assert visibility_of(make_mask(2, **STEPS[step])) == Visibility(causal=True)
    windowed = make_mask(2, mask_function=FUNCTIONS["window"], **STEPS[step])
    assert visibility_of(windowed) == Visibility(causal=True, window=(2, None))


@pytest.mark.parametrize("queries", [1, 20])
def test_no_value_is_read_on_the_host(queries):
    # Meta tensors hold no values, so anything that would wait for a GPU raises.
    padding, documents = LONG_PADDING.to("meta"), DOCUMENTS.repeat_interleave(3, 1).to("meta")
    chunks = hf.chunked_causal_mask_function(3, documents[:, 0])
    function = hf.and_masks(chunks, hf.packed_sequence_mask_function(documents))
    mask = make_mask(2, queries, 40, documents[0, 0], mask_function=function, attention_mask=padding, device="meta")
    assert visibility_of(mask).spans.shape == (2, 2, queries)


def test_memory_is_linear():
    length = 2**16
    padding = torch.ones(2, length, dtype=torch.bool)
    seen = visibility_of(make_mask(2, length, length, mask_function=FUNCTIONS["chunks"], attention_mask=padding))
    assert sum(part.untyped_storage().nbytes() for part in seen if torch.is_tensor(part)) <= 32 * padding.numel()


def test_a_static_caches_counter_may_advance_afterwards():
    counter = torch.tensor(4)
    mask = make_mask(1, 1, 9, counter)
    counter += 1
    assert_equals_eager(mask, batch_size=1, q_length=1, kv_length=9, q_offset=4)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_handing_a_mask_on_keeps_it_compact(mode):
    with mode():
        arguments = {"batch_size": 2, "attention_mask": LONG_PADDING, **LONG_STEPS["prefill"]}
        mask = make_mask(**arguments)
        moved = send_to_device(mask, "meta")
        cast = mask.to("cpu").to(torch.float16).contiguous().detach()
        assert all(visibility_of(each) is not None for each in (mask, moved, cast))
        assert [part.device.type for part in (moved, *visibility_of(moved)) if torch.is_tensor(part)] == ["meta"] * 5
        assert_equals_eager(cast, dtype=torch.float16, **arguments)
        assert torch.equal(mask.bool(), hf.eager_mask(**arguments).bool())


def test_writes_to_a_mask_are_kept():
    mask, expected = make_mask(2, 9, 9), hf.eager_mask(2, 9, 9)
    for target in (mask, expected):
        target[:, :, :4, :4] = 0
        target.clamp_(min=-100)
    assert visibility_of(mask) is None
    assert torch.equal(mask.clone(), expected)


ALIASES = {
    "data": lambda mask: mask.data,
    "detach": lambda mask: mask.detach(),
    "ellipsis": lambda mask: mask[...],
    "alias of an alias": lambda mask: mask.detach().data[...],
    "slice": lambda mask: mask[:, :, 2:],
    "view": lambda mask: mask.view(-1),
    "to": lambda mask: mask.to("cpu", torch.float32).contiguous(),
    "shallow copy": copy.copy,
    "numpy": lambda mask: torch.from_numpy(mask.numpy()),
    "dlpack": torch.from_dlpack,
    "subclass": lambda mask: mask.as_subclass(torch.Tensor),
    # These are copies, which share nothing.
    "cast": lambda mask: mask.to(torch.float64),
    "copying to": lambda mask: mask.to(copy=True),
    "deep copy": copy.deepcopy,
}
EDITS = [
    torch.Tensor.zero_,
    lambda mask: mask[..., -1].fill_(-3),
    lambda mask: torch.clamp(mask, min=-2, out=mask),
]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("alias", ALIASES)
def test_an_edit_shows_in_a_masks_aliases_as_in_eagers(alias, mode):
    for edit in EDITS:
        for edited in 0, 1:
            with mode():
                ours, eagers = ((mask, ALIASES[alias](mask)) for mask in (make_mask(2, 9, 9), hf.eager_mask(2, 9, 9)))
                edit(ours[edited]), edit(eagers[edited])
                for mask, expected in zip(ours, eagers, strict=True):
                    if isinstance(mask, CompactMask) and visibility_of(mask) is not None:  # a layer would see no edit
                        assert torch.equal(expected.float(), hf.eager_mask(2, 9, 9))
                    assert torch.equal(mask.clamp(min=-9), expected.clamp(min=-9))


def test_new_data_reach_a_mask_and_not_its_aliases():
    mask = make_mask(2, 9, 9)
    alias = mask.detach()
    mask.data = torch.ones(2, 1, 9, 9)
    assert visibility_of(mask) is None
    assert mask.eq(1).all()
    assert_equals_eager(alias, batch_size=2, q_length=9, kv_length=9)


def test_the_callers_padding_may_change_afterwards():
    padding = PADDING[:1].clone()
    mask = make_mask(1, attention_mask=padding, **STEPS["decode"])
    padding.fill_(True)
    assert_equals_eager(mask, batch_size=1, attention_mask=PADDING[:1], **STEPS["decode"])
