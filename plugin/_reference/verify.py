"""WEFT_VERIFY=N: checks every Nth eager call of each layer against the reference.

A wrong result is logged, not raised: an exception would end a server, and with it the chance to see which layers agree.
"""

import contextlib
import functools
import logging
from collections import Counter
from collections.abc import Callable, Iterator
from contextvars import ContextVar

import torch
from torch import Tensor

from weft_attn._arguments.options import Options
from weft_attn._base.settings import verify_period
from weft_attn._base.shape import product_dtype
from weft_attn._reference import attention as _reference
from weft_attn.telemetry import _recorder

Reference = Callable[..., tuple[Tensor, Tensor]]

_ROUNDINGS = 4  # a right result is within so many epsilons of its token's largest value
_FINEST_EPSILON = 2.0**-15  # float32's own leaves no room for sums over many keys, taken in another order
_NO_LAYER = contextlib.nullcontext()

_log = logging.getLogger("weft_attn")
_period = functools.cache(verify_period)
_layer = ContextVar("layer", default="an unnamed layer")
_calls: Counter[str] = Counter()
_reports: Counter[tuple[str, int]] = Counter()


def enabled() -> bool:
    """The setting is read once."""
    return _period() > 0


def layer(name: str) -> contextlib.AbstractContextManager[None]:
    """Give the calls within a name to be counted and reported by. `torch.compile` traces through it."""
    return _NO_LAYER if torch.compiler.is_compiling() or not enabled() else _named(name)


def check(arguments: tuple[Tensor, ...], options: Options, reference: Reference, out: Tensor) -> None:
    """Compare what the kernels wrote with the reference, if it is this call's turn."""
    capturing = out.is_cuda and torch.cuda.is_current_stream_capturing()
    if capturing or not out.numel() or not _is_due(_layer.get()):
        return
    if options.dropout_p > 0 and options.dropout_seed is None:
        return _skip("its dropout has no dropout_seed")
    if out.data_ptr() == arguments[0].data_ptr():
        return _skip("its output has overwritten q")
    try:
        with torch.no_grad(), torch.autocast(out.device.type, enabled=False):
            fault = find_fault(arguments, options, reference, out)
    except torch.OutOfMemoryError:
        return _skip("the reference ran out of memory")
    except Exception as error:
        return _skip(f"the reference raised {error!r}")
    _recorder.count_verification("mismatch" if fault else "match")
    if fault:
        _report(logging.ERROR, f"differs from the reference: {fault}. {_describe(arguments, options)}")


def find_fault(arguments: tuple[Tensor, ...], options: Options, reference: Reference, out: Tensor) -> str | None:
    """Say where `out` is further from the reference than rounding explains, if it is anywhere."""
    real, lse = reference(*arguments, options, torch.float32)
    step = torch.as_tensor(1.0 if options.out_scale is None else options.out_scale, device=out.device)[..., None]
    expected = _reference.stored(real, options.out_scale, out.dtype).float()
    error = (out.float() - expected).abs()
    rounding = functools.partial(_rounding, q=arguments[0], k=arguments[1], options=options)
    allowed = rounding(_token_maxima(real)) / step + _spacing(expected, out.dtype)
    comparable = real.isfinite() & expected.isfinite()
    wrong = comparable & ~(error <= allowed)
    if wrong.any():  # Values that cancel leave a small result, and the rounding errors of large terms.
        terms = real.nan_to_num(0, 0, 0).abs().mean() * _weight_norms(arguments, options, reference, lse)
        allowed = allowed.maximum(rounding(terms) / step + _spacing(expected, out.dtype))
        wrong &= ~(error <= allowed)
    if wrong.any():  # With huge scores, float32 itself is off, in the reference as in the kernels.
        exact, _ = reference(*arguments, options, torch.float64)
        wrong &= ~(error <= allowed + 8 * _token_maxima(real - exact) / step)
    if not wrong.any():
        return None
    worst = error.nan_to_num(torch.inf).where(wrong, 0).argmax()
    place = tuple(map(int, torch.unravel_index(worst, out.shape)))
    return (
        f"{int(wrong.sum()):,} of {out.numel():,} values are wrong, and out{list(place)} is "
        f"{out[place].item():.5g} instead of {expected[place].item():.5g}"
    )


@contextlib.contextmanager
def _named(name: str) -> Iterator[None]:
    token = _layer.set(name)
    try:
        yield
    finally:
        _layer.reset(token)


def _skip(reason: str) -> None:
    _recorder.count_verification("skipped")
    _report(logging.WARNING, f"was not checked: {reason}")


def _is_due(name: str) -> bool:
    """Each layer has its own count: a shared one could fall on the same layer at every step."""
    if not _calls:
        _log.warning(
            "WEFT_VERIFY: checking 1 in %d calls of each layer against the reference, which is slow. "
            "Calls that a CUDA graph replays are not checked.",
            _period(),
        )
    _calls[name] += 1
    return (_calls[name] - 1) % _period() == 0


def _token_maxima(values: Tensor) -> Tensor:
    return values.abs().nan_to_num(0, 0).amax((-2, -1), keepdim=True)


def _weight_norms(arguments: tuple[Tensor, ...], options: Options, reference: Reference, lse: Tensor) -> Tensor:
    """Each token's largest Euclidean norm of a head's weights, which many keys make small.

    Doubled scores give the sum of the weights' squares: exactly, but for a bias or a softcap.
    """
    doubled = options._replace(scale=2 * options.scale_for(arguments[0].shape[-1]))
    norms = (reference(*arguments, doubled, torch.float32)[1] / 2 - lse).exp()
    return _token_maxima(norms.clamp(max=1)[..., None])


def _rounding(size: Tensor, q: Tensor, k: Tensor, options: Options) -> Tensor:
    """What the kernels may lose by rounding weights and partial results, in values of that size."""
    formats = torch.finfo(product_dtype(q.dtype, k.dtype)), torch.finfo(options.partial_dtype)
    epsilon = max(_FINEST_EPSILON, *(info.eps for info in formats))
    return _ROUNDINGS * epsilon * size + max(info.tiny for info in formats)


def _spacing(values: Tensor, dtype: torch.dtype) -> Tensor | float:
    """The distance to the next number of the output's dtype, to which a right result may round instead."""
    if not dtype.is_floating_point:
        return 1.0
    info = torch.finfo(dtype)
    return info.eps * values.abs().clamp(min=info.tiny)


def _describe(arguments: tuple[Tensor, ...], options: Options) -> str:
    def brief(value: object) -> str:
        if isinstance(value, Tensor):
            return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
        return f"({', '.join(map(brief, value))})" if type(value) is tuple else repr(value)

    named = dict(zip("qkv", arguments, strict=False)) | options._asdict()
    given = (f"{name}={brief(value)}" for name, value in named.items() if isinstance(value, Tensor) or value)
    return f"The call had {', '.join(given)}"


def _report(level: int, finding: str) -> None:
    """Log a layer's 1st, 2nd, 4th, 8th... finding, so that a lasting fault does not flood the log."""
    name = _layer.get()
    _reports[name, level] += 1
    if (count := _reports[name, level]).bit_count() == 1:
        _log.log(level, "WEFT_VERIFY: call %d of %s %s (%d so far).", _calls[name], name, finding, count)
