"""The plan of a paged batch: made once a step, used by every layer."""

import functools
import itertools
import logging
from collections.abc import Hashable, Mapping
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch._library.effects import EffectType
from torch.compiler import is_compiling

from weft_attn._api.staleness import CHANGED, Layout, PlannedBatch
from weft_attn._api.streams import StreamOrder
from weft_attn._arguments import checks, contents
from weft_attn._arguments.options import FIXED_OPTIONS, Causal, Keywords, Options, Window, parse_options
from weft_attn._base.chip import chip_for
from weft_attn._base.limits import MAX_LENGTH
from weft_attn._base.shape import KVDtype, Shape, make_shape
from weft_attn._base.values import check_limit, parse_bool, parse_int
from weft_attn._dispatch import keys
from weft_attn._dispatch.planned import Launches, Planning
from weft_attn._dispatch.prepared import PreparedCalls
from weft_attn._heuristics.config import KernelConfig
from weft_attn.kernels.planner.schedule import Capacity
from weft_attn.telemetry import _recorder
from weft_attn.telemetry._rings import capturing

PLANS: "WeakValueDictionary[int, Plan]" = WeakValueDictionary()

_handles = itertools.count(1)
_log = logging.getLogger("weft_attn")


class Plan:
    """The work of a `paged_attention` batch, in buffers whose addresses never change.

    It is built from shapes and capacities alone, and `update` fills it for each batch. A plan fixes the options
    that it takes here; the others may differ from call to call. `max_pages` bounds the width of the page table.
    A call that may bring another batch updates the plan first, unless `auto_update` is False.
    """

    def __init__(
        self,
        *,
        heads: int,
        kv_heads: int,
        head_dim: int,
        value_dim: int | None = None,
        page_size: int,
        dtype: torch.dtype,
        kv_dtype: KVDtype | None = None,
        device: torch.device | str,
        max_requests: int,
        max_tokens: int,
        max_pages: int | None = None,
        causal: Causal = False,
        window: Window | None = None,
        leading_keys: int = 0,
        num_splits: int | None = None,
        max_query_length: int | None = None,
        batch_invariant: bool = False,
        config: KernelConfig | None = None,
        auto_update: bool = True,
    ) -> None:
        self._sizes = heads, kv_heads, head_dim, value_dim, dtype, kv_dtype, page_size
        self._room = device, max_requests, max_tokens, max_pages
        self._keywords: Keywords = {
            "causal": causal,
            "window": window,
            "leading_keys": leading_keys,
            "kv_dtype": kv_dtype if isinstance(kv_dtype, str) else None,
            "num_splits": num_splits,
            "max_query_length": max_query_length,
            "batch_invariant": batch_invariant,
            "config": config,
        }
        self._auto_update, self._updated = parse_bool("auto_update", auto_update), False
        self._handle = 0  # by which ops find it. A plan that compiled code has made has none yet, and no buffers
        if not is_compiling():
            self._allocate()

    def _allocate(self) -> None:
        device, requests, tokens, pages = self._room
        self._shape, self._page_size = make_shape(*self._sizes), parse_int("page_size", self._sizes[-1], 1)
        self._capacity = Capacity(
            parse_int("max_requests", requests, 0, MAX_LENGTH),
            parse_int("max_tokens", tokens, 0, MAX_LENGTH),
            MAX_LENGTH if pages is None else parse_int("max_pages", pages, 0) * self._page_size,
        )
        self._options = parse_options(self._keywords)
        like = torch.empty(0, device=device)
        self._device = like.device  # "cuda" gets its index
        self._updates, self._calls = PreparedCalls(), PreparedCalls()
        self._launches = None
        if chip := chip_for(self._device, self._shape.dtype, self._shape.kv_dtype, self._options.partial_dtype):
            self._launches = Launches(self._shape, chip, self._options, self._capacity)
            self._buffers = self._launches.allocate(like, self._capacity)
        self._streams = StreamOrder(self._buffers.memory) if like.is_cuda else None
        self._batch: PlannedBatch | None = None
        self._captured = False  # a graph holds an update
        self._handle = next(_handles)
        PLANS[self._handle] = self
        _recorder.track_scratch(self, self.nbytes)

    def __getstate__(self) -> dict[str, Any]:
        """A copy gets buffers of its own, which its first call fills."""
        return {name: getattr(self, name) for name in ("_sizes", "_room", "_keywords", "_auto_update", "_updated")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._allocate()

    @property
    def nbytes(self) -> int:
        """The device memory that the plan holds."""
        return self._buffers.memory.nbytes if self._handle and self._launches else 0

    def update(self, input_row_offsets: Tensor, key_lengths: Tensor, page_table: Tensor) -> None:
        """Plan a batch. It neither allocates nor waits for the GPU, so a CUDA graph can capture it."""
        layout = input_row_offsets, key_lengths, page_table
        if not is_compiling():
            self._join()
            if call := self._updates.get(key := keys.plan_update(*layout, self._capacity)):
                call(self._buffers, *layout)
            else:
                self._update(key, *layout)
            self._batch, self._captured = PlannedBatch(layout), self._captured or capturing(self._device)
        elif self._handle:
            _update_plan(self._handle, *layout)
        self._updated = True

    def _update(self, key: Hashable, input_row_offsets: Tensor, key_lengths: Tensor, page_table: Tensor) -> None:
        requests = checks.check_paging(input_row_offsets, key_lengths, page_table, self._page_size, self._device)
        self._check_capacity(requests, 0, page_table)
        if contents.should_check(key_lengths):
            self._check_capacity(requests, int(input_row_offsets.max()), page_table)
            contents.check_offsets("input_row_offsets", input_row_offsets, self._capacity.tokens)
            contents.check_query_lengths(input_row_offsets, self._options.max_query_length)
            contents.check_key_lengths(key_lengths, page_table, self._page_size)
        if self._launches is not None:
            call = Planning(self._device, self._launches)
            call(self._buffers, input_row_offsets, key_lengths, page_table)
            self._updates.keep(key, call, key_lengths)

    def _join(self) -> None:
        if not self._handle:
            self._allocate()
        if self._streams is not None:
            self._streams.join()

    def _follow(self, layout: Layout) -> None:
        """Before a call: wait for other streams, and see that the plan holds the call's batch."""
        self._join()
        if not self._updated or self._launches is None or not all(map(torch.is_tensor, layout)):
            return  # the call's checks will speak
        if self._batch is None:
            self.update(*layout)
        elif not self._auto_update:
            if not self._captured and self._batch.differs(layout):
                raise ValueError(f"the plan is stale: {CHANGED}")
        elif doubt := self._batch.doubt(layout, self._captured):
            _warn_of_replanning(doubt)
            self.update(*layout)

    def _check_capacity(self, requests: int, tokens: int, page_table: Tensor) -> None:
        check_limit("the number of requests, against the plan's max_requests,", requests, self._capacity.requests)
        check_limit("the number of query tokens, against the plan's max_tokens,", tokens, self._capacity.tokens)
        pages = self._capacity.keys // self._page_size
        check_limit("the width of page_table, against the plan's max_pages,", page_table.shape[1], pages)

    def _call_options(self, keywords: Mapping[str, Any]) -> Options:
        """The options of a call that agrees with this plan."""
        options = parse_options(keywords, base=self._options)
        check_agreement(options, self._options)
        return options

    def _admit(self, q: Tensor, page_table: Tensor, shape: Shape, requests: int) -> None:
        if shape != self._shape or q.device != self._device:
            raise ValueError(f"the plan is for {self._shape} on {self._device}, but the call has {shape} on {q.device}")
        self._check_capacity(requests, q.shape[0], page_table)
        if not self._updated:
            raise ValueError("the plan is empty: call plan.update(input_row_offsets, key_lengths, page_table) first")


def check_agreement(options: Options, planned: Options) -> None:
    for name in FIXED_OPTIONS:
        if (given := getattr(options, name)) != (fixed := getattr(planned, name)):
            raise ValueError(f"{name}={given!r} disagrees with the plan, which was made with {name}={fixed!r}")


@functools.cache
def _warn_of_replanning(doubt: str) -> None:
    _log.warning(
        "A call updates its Plan again, which costs time, because %s. "
        "If you update the plan after each change yourself, make it with auto_update=False.",
        doubt,
    )


@torch.library.custom_op("weft::_update_plan", mutates_args=())
def _update_plan(plan: int, offsets: Tensor, key_lengths: Tensor, page_table: Tensor) -> None:
    PLANS[plan].update(offsets, key_lengths, page_table)


_update_plan.register_fake(lambda *arguments: None)
_update_plan.register_effect(EffectType.ORDERED)  # it stays in a graph, and in order with the calls that use a plan
