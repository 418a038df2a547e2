"""The plan of a paged batch: made once a step, used by every layer."""

import torch
from torch import Tensor

from weft_attn import _checks, _contents, _recorder
from weft_attn._chip import chip_for
from weft_attn._kernel_config import KernelConfig
from weft_attn._lanes import Lanes
from weft_attn._limits import MAX_LENGTH
from weft_attn._options import Causal, Keywords, Options, Window, parse_options
from weft_attn._replay import Replays
from weft_attn._shape import Shape, make_shape
from weft_attn._values import check_limit, parse_int
from weft_attn.kernels._schedule import Capacity
from weft_attn.kernels._walk import Problem

FIXED_OPTIONS = {"causal", "window", "leading_keys", "num_splits", "max_query_length", "batch_invariant", "config"}


class Plan:
    """The work of a `paged_attention` batch, in buffers whose addresses never change.

    It is built from shapes and capacities alone, and `update` fills it for each batch. A plan fixes the options
    that it takes here; the others may differ from call to call. `max_pages` bounds the width of the page table.
    Its scratch memory serves one call at a time, so give each stream its own plan.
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
        kv_dtype: torch.dtype | None = None,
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
    ) -> None:
        self._shape = make_shape(heads, kv_heads, head_dim, value_dim, dtype, kv_dtype, page_size)
        self._page_size = parse_int("page_size", page_size, 1)
        self._capacity = Capacity(
            parse_int("max_requests", max_requests, 0, MAX_LENGTH),
            parse_int("max_tokens", max_tokens, 0, MAX_LENGTH),
            MAX_LENGTH if max_pages is None else parse_int("max_pages", max_pages, 0) * self._page_size,
        )
        self._options = parse_options(
            Keywords(
                causal=causal,
                window=window,
                leading_keys=leading_keys,
                num_splits=num_splits,
                max_query_length=max_query_length,
                batch_invariant=batch_invariant,
                config=config,
            )
        )
        like = torch.empty(0, device=device)
        self._device = like.device  # "cuda" gets its index
        self._updated = False
        self._updates, self._calls = Replays(), Replays()
        chip = chip_for(self._device, dtype, kv_dtype, self._options.partial_dtype)
        self._lanes = chip and Lanes(self._shape, chip, like, self._capacity, self._options)
        _recorder.track_scratch(self, self.nbytes)

    @property
    def nbytes(self) -> int:
        """The device memory that the plan holds."""
        return self._lanes.nbytes if self._lanes else 0

    def update(self, input_row_offsets: Tensor, key_lengths: Tensor, page_table: Tensor) -> None:
        """Plan a batch. It neither allocates nor waits for the GPU, so a CUDA graph can capture it."""
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self.update)(input_row_offsets, key_lengths, page_table)
        self._updates.call(self._update, (input_row_offsets, key_lengths, page_table))

    def _update(self, input_row_offsets: Tensor, key_lengths: Tensor, page_table: Tensor) -> None:
        requests = _checks.check_paging(input_row_offsets, key_lengths, page_table, self._page_size, self._device)
        self._check_capacity(requests, 0, page_table)
        if _contents.should_check(key_lengths):
            _contents.check_offsets("input_row_offsets", input_row_offsets, self._capacity.tokens)
            _contents.check_query_lengths(input_row_offsets, self._options.max_query_length)
            _contents.check_key_lengths(key_lengths, page_table, self._page_size)
        if self._lanes is not None:
            self._lanes.plan(input_row_offsets, key_lengths, page_table)
        self._updated = True

    def _check_capacity(self, requests: int, tokens: int, page_table: Tensor) -> None:
        check_limit("the number of requests, against the plan's max_requests,", requests, self._capacity.requests)
        check_limit("the number of rows of q, against the plan's max_tokens,", tokens, self._capacity.tokens)
        pages = self._capacity.keys // self._page_size
        check_limit("the width of page_table, against the plan's max_pages,", page_table.shape[1], pages)

    def _admit(self, q: Tensor, page_table: Tensor, shape: Shape, requests: int, keywords: Keywords) -> Options:
        """The options of a call that agrees with this plan."""
        options = parse_options(keywords, base=self._options)
        for name in keywords.keys() & FIXED_OPTIONS:
            if (given := getattr(options, name)) != (fixed := getattr(self._options, name)):
                raise ValueError(f"{name}={given!r} disagrees with the plan, which was made with {name}={fixed!r}")
        if shape != self._shape or q.device != self._device:
            raise ValueError(f"the plan is for {self._shape} on {self._device}, but the call has {shape} on {q.device}")
        self._check_capacity(requests, q.shape[0], page_table)
        if not self._updated:
            raise ValueError("the plan is empty: call plan.update(input_row_offsets, key_lengths, page_table) first")
        return options

    def _run(self, problem: Problem, page_table: Tensor) -> None:
        assert self._lanes is not None
        self._lanes.run(problem, page_table)
