"""Takes each implementation through each workload. One that fails costs only its own figure."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from weft_attn.integrations._errors import CommandError
from weft_attn.integrations.cli._bench import timing
from weft_attn.integrations.cli._bench.batch import Batch, Call, OverOwnCache, Unsupported, Variants
from weft_attn.integrations.cli._bench.implementations import Prepare
from weft_attn.integrations.cli._bench.machine import Machine
from weft_attn.integrations.cli._bench.quantized import QuantizedBatch, QuantizedWorkload
from weft_attn.integrations.cli._bench.reference import Expected, every_token, some_tokens
from weft_attn.integrations.cli._bench.report import TITLES, Mode, Result, Row
from weft_attn.integrations.cli._bench.sparse import SparseBatch, SparseWorkload
from weft_attn.integrations.cli._bench.suites import Suite
from weft_attn.integrations.cli._bench.workload import Workload
from weft_attn.integrations.cli._output import one_line

_POOL_SHARE = 0.8  # of the free memory; the reference and the kernels' scratch need the rest
_NO_ROOM = "does not fit in the GPU's free memory"


class Runner:
    def __init__(self, mode: Mode, machine: Machine, implementations: dict[str, Prepare]) -> None:
        self._mode, self._machine, self._implementations = mode, machine, implementations
        self._expect = every_token if mode == "accuracy" else some_tokens
        self._method = timing.QUICK if mode == "sweep" else timing.CAREFUL

    def rows(self, suite: Suite) -> Iterator[Row]:
        pool = self._pool(suite) if self._mode == "sweep" else None
        for name, work in suite.items():
            limit = self._machine.limit_microseconds(work)
            row = Row(name, len(work.lengths), work.max_keys, work.page_size, work.flops, work.bytes, limit)
            try:
                fits = pool is None or self._elements(work) <= len(pool)
                row = self._fill(row, work, pool) if fits else replace(row, skipped=_NO_ROOM)
            except torch.OutOfMemoryError:
                row = replace(row, skipped=_NO_ROOM)
            yield row

    def _elements(self, work: Workload) -> int:
        return self._method.layers(work) * math.prod(work.cache_shape)

    def _pool(self, suite: Suite) -> Tensor:
        """Values for the caches of every workload that fits, drawn once."""
        (dtype,) = {work.input_dtype for work in suite.values()}
        room = _POOL_SHARE * self._machine.free_bytes / dtype.itemsize
        size = max((size for size in map(self._elements, suite.values()) if size <= room), default=0)
        torch.manual_seed(0)
        try:
            return torch.randn(size, dtype=dtype, device=self._machine.device)
        except torch.OutOfMemoryError as error:
            raise CommandError("another program took the GPU's free memory; try again when it is idle") from error

    def _fill(self, row: Row, work: Workload, pool: Tensor | None) -> Row:
        exact = self._mode == "accuracy"
        batch = _make_batch(work, 1 if exact else self._method.layers(work), self._machine.device, pool)
        expected = self._expect(batch)
        measure = functools.partial(self._measure, batch, expected)
        results = {}
        for name, prepare in self._implementations.items():
            results[name] = _best(prepare(batch), measure, strict=name == "weft")
            if results[name].reason:
                self._check_device(f"{TITLES[name]} on {row.name}: {results[name].reason}")
        return replace(row, results=results, rounding=expected.error(expected.values.to(work.dtype)) if exact else None)

    def _measure(self, batch: Batch, expected: Expected, call: Call) -> Result:
        if isinstance(call, OverOwnCache):
            expected = self._expect(batch, call)
        batch.out.fill_(math.nan)
        out = call(0)
        error = expected.error(out) if self._mode == "accuracy" else None
        if fault := expected.fault(out):
            return Result("wrong", fault, error=error)
        if error:
            return Result("ok", error=error)
        return Result("ok", microseconds=timing.microseconds(call, len(batch.caches), self._method))

    def _check_device(self, failure: str) -> None:
        """After an illegal access, every later launch would fail too, and take the blame."""
        try:
            torch.zeros(1, device=self._machine.device).item()
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise CommandError(f"the GPU is unusable after {failure}\nLeave it out with --peers or --only") from error


def _make_batch(work: Workload, layers: int, device: str, pool: Tensor | None) -> Batch:
    if isinstance(work, SparseWorkload):
        return SparseBatch(work, layers, device)
    if isinstance(work, QuantizedWorkload):
        return QuantizedBatch(work, layers, device)
    return Batch(work, layers, device, pool)


def _best(variants: Variants, measure: Callable[[Call], Result], *, strict: bool) -> Result:
    """The result of the best variant that works, with the reason why another did not. If `strict`, all must work."""
    results = []
    try:
        for call in variants:
            results.append(measure(call))
    except Unsupported as reason:
        results.append(Result("skipped", str(reason)))
    except torch.OutOfMemoryError:
        results.append(Result("skipped", _NO_ROOM))
    except Exception as error:  # a peer can fail in any way
        results.append(Result("failed", f"{type(error).__name__}: {one_line(error)}"))
    sound, unsound = ([result for result in results if (result.status == "ok") is ok] for ok in (True, False))
    if not sound or (strict and unsound):
        return unsound[0]
    best = min(sound, key=lambda result: result.error.relative if result.error else result.microseconds or 0)
    return replace(best, reason=f"in another of its settings, {unsound[0].reason}") if unsound else best
