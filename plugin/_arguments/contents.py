"""Checks of what index and scale tensors hold. On a GPU they cost a sync, so there they run only under WEFT_CHECK=1."""

import torch
from torch import Tensor

from weft_attn._arguments.options import SCALES, Options, Scale
from weft_attn._base.settings import flag


def should_check(index: Tensor) -> bool:
    return index.is_cpu or (flag("WEFT_CHECK", False) and not torch.cuda.is_current_stream_capturing())


def _require(holds: Tensor, values: Tensor, name: str, rule: str) -> None:
    if not holds.all():
        place = (~holds).nonzero()[0].tolist()
        raise ValueError(f"{name}{place} is {values[tuple(place)].item()}, but {rule}")


def check_offsets(name: str, offsets: Tensor, rows: int) -> None:
    _require((offsets >= 0) & (offsets <= rows), offsets, name, f"offsets must lie between 0 and the {rows} rows")
    _require(offsets.diff(prepend=offsets[:1]) >= 0, offsets, name, "offsets must not decrease")


def check_query_lengths(offsets: Tensor, longest: int | None, source: str = "max_query_length") -> None:
    if longest is not None:
        lengths = offsets.diff()
        _require(lengths <= longest, lengths, "the query length of request ", f"{source} is {longest}")


def check_key_lengths(key_lengths: Tensor, page_table: Tensor, page_size: int) -> None:
    room = page_table.shape[1] * page_size
    rule = f"lengths must lie between 0 and the {room} tokens that a row of page_table spans"
    _require((key_lengths >= 0) & (key_lengths <= room), key_lengths, "key_lengths", rule)


def check_pages(offsets: Tensor, key_lengths: Tensor, page_table: Tensor, cache: Tensor, options: Options) -> None:
    """Only pages that a query sees need to exist: the rest of the table may hold anything."""
    pages, page_size = cache.shape[:2]
    queries, keys, (left, right) = offsets.diff()[:, None], key_lengths[:, None], options.reach
    diagonal = 0 if options.causal == "top_left" else keys - queries
    start = torch.arange(page_table.shape[1], device=page_table.device) * page_size
    seen = (start < keys) & (queries > 0)
    if left is not None:
        seen &= (start + page_size > diagonal - left) | (start < options.leading_keys)
    if right is not None:
        seen &= start < diagonal + queries + right
    table = page_table[: len(key_lengths)]
    _require(~seen | ((table >= 0) & (table < pages)), table, "page_table", f"the cache has {pages} pages")


def check_lists(indices: Tensor, counts: Tensor | None) -> None:
    """Entries need no check: one that names no row of the cache is no key."""
    if counts is not None:
        width = indices.shape[1]
        _require(
            (counts >= 0) & (counts <= width), counts, "counts", f"a count must lie between 0 and the width, {width}"
        )


def check_scale(name: str, scale: Scale) -> None:
    """Scales by token go unchecked: `write_cache` fills them, and those of unused slots may hold anything."""
    if isinstance(scale, Tensor) and scale.ndim <= 1:
        _require((scale > 0) & scale.isfinite(), scale, name, "a scale must be positive and finite")


def check_options(options: Options, tokens: Tensor | int, keys: Tensor | int) -> None:
    """`tokens` and `keys` are the room that each request has: numbers in a dense batch."""
    for name in SCALES:
        check_scale(name, getattr(options, name))
    for name, room in ("query_lengths", tokens), ("key_lengths", keys):
        if (lengths := getattr(options, name)) is not None:
            _require((lengths >= 0) & (lengths <= room), lengths, name, "a length must fit the rows of its request")
    if isinstance(tokens, Tensor) and isinstance(keys, Tensor):
        _check_tables(options, tokens, keys if options.key_lengths is None else options.key_lengths)


def _check_tables(options: Options, tokens: Tensor, keys: Tensor) -> None:
    """A table has to reach as far as the longest request, on each axis that it does not broadcast."""
    tables = ("bias", options.bias, 1), ("mask", options.mask, 1), ("packed_mask", options.packed_mask, 32)
    for name, table, keys_per_column in tables:
        if table is not None:
            rows, columns = (1, 1, *table.shape)[-2:]
            for size, lengths, kind in (rows, tokens, "query"), (columns * keys_per_column, keys, "key"):
                if size != 1:
                    _require(lengths <= size, lengths, f"the {kind} length of request ", f"{name} covers {size}")


def check_slots(slots: Tensor, cache: Tensor) -> None:
    room = cache.shape[0] * cache.shape[1]
    _require((slots >= -1) & (slots < room), slots, "slots", f"the cache has {room} slots, and only -1 skips a token")
