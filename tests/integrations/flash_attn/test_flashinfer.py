"""The converter of FlashInfer's page indices."""

import pytest
import torch
from batches import ints

from weft_attn.integrations.flashinfer import from_page_indices

INDICES = {"indptr": [1, 3, 3, 6, 7], "indices": [99, 5, 2, 7, 1, 4, 3, 99], "last_page_len": [16, 0, 1, 9]}


def convert(page_size=16, max_pages=None, **changes):
    return from_page_indices(*map(ints, (INDICES | changes).values()), page_size, max_pages)


def test_each_request_gets_its_length_and_a_row_of_pages():
    key_lengths, page_table = convert()
    assert key_lengths.tolist() == [32, 0, 33, 9]
    assert page_table.tolist() == [[5, 2, 0], [0, 0, 0], [7, 1, 4], [3, 0, 0]]
    assert key_lengths.dtype == page_table.dtype == torch.int32
    assert torch.equal(convert(max_pages=5)[1], torch.nn.functional.pad(page_table, (0, 2)))


def test_a_batch_may_have_no_pages():
    key_lengths, page_table = convert(indptr=[0, 0], indices=[], last_page_len=[0])
    assert (key_lengths.tolist(), page_table.tolist()) == ([0], [[0]])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"max_pages": 2}, "which is max_pages; got 3"),
        ({"page_size": 0}, "page_size must be a positive"),
        ({"page_size": 8}, "last_page_len must lie .* got 16"),
        ({"indptr": [1, 3, 2, 6, 7]}, "count of pages in indptr .* got -1"),
        ({"indices": [1, 2]}, "the length of indices; got 3"),
        ({"last_page_len": [1]}, "last_page_len has shape"),
    ],
)
def test_bad_indices_are_named(changes, message):
    with pytest.raises(ValueError, match=message):
        convert(**changes)
