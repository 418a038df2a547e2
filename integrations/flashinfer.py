"""Converts FlashInfer's page indices to what `paged_attention` takes."""

import torch
from torch import Tensor

from weft_attn.integrations._checks import check_index, check_range

__all__ = ["from_page_indices"]


def from_page_indices(
    indptr: Tensor, indices: Tensor, last_page_len: Tensor, page_size: int, max_pages: int | None = None
) -> tuple[Tensor, Tensor]:
    """Returns (`key_lengths`, `page_table`), on the device of `indices`.

    Request b has the pages `indices[indptr[b] : indptr[b + 1]]`, with `last_page_len[b]` keys in the last. The table
    is `max_pages` wide. Without that it fits the longest request, which costs a wait if `indptr` is on a GPU.
    """
    check_index("indptr", indptr, ("batch + 1",), indptr)
    check_index("indices", indices, ("pages",), indices)
    check_index("last_page_len", last_page_len, ("batch",), last_page_len, len(indptr) - 1)
    for name, size in ("page_size", page_size), ("max_pages", 1 if max_pages is None else max_pages):
        if not isinstance(size, int) or size < 1:
            raise ValueError(f"{name} must be a positive integer; got {size!r}")
    counts = indptr.diff()
    if max_pages is None:
        max_pages = max([1, *counts.tolist()])
    check_range("indptr", indptr, len(indices), "the length of indices")
    check_range("each request's count of pages in indptr", counts, max_pages, "which is max_pages")
    check_range("last_page_len", last_page_len, page_size, "which is page_size")

    starts, counts, last_page_len = (x.to(indices.device) for x in (indptr[:-1], counts, last_page_len))
    columns = torch.arange(max_pages, device=indices.device)
    entries = torch.where(columns < counts[:, None], starts[:, None] + columns, len(indices))
    key_lengths = ((counts - 1) * page_size + last_page_len).clamp(min=0)
    return key_lengths, torch.nn.functional.pad(indices, (0, 1))[entries]  # unused entries get the 0 at the end
