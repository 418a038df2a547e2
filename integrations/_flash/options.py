"""FlashAttention's arguments as Weft's options. Those at their defaults are left out, as each costs host time."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from weft_attn._host.kernels import DECODE_QUERIES
from weft_attn.integrations._checks import check_axes

Options = dict[str, Any]
Descales = tuple[Tensor | None, Tensor | None, Tensor | None]


def translate(
    softmax_scale: float | None, causal: bool, window_size: Sequence[int], softcap: float, s_aux: Tensor | None,
    return_lse: bool,
) -> Options:  # fmt: skip
    """The arguments that every function of both versions has."""
    options: Options = {"causal": True} if causal else {}
    try:
        left, right = window_size
        if left >= 0 or right >= 0:
            options["window"] = left if left >= 0 else None, right if right >= 0 else None
    except (TypeError, ValueError):
        raise TypeError(f"window_size must be two integers, -1 for an unbounded side; got {window_size!r}") from None
    if softmax_scale is not None:
        options["scale"] = softmax_scale
    if softcap and softcap > 0:
        options["softcap"] = softcap
    if s_aux is not None:
        options["sinks"] = s_aux
    if return_lse:
        options["return_lse"] = True
    return options


def bound_queries(options: Options, max_seqlen_q: int | Tensor | None) -> None:
    """Spare a batch of decodes the prefill's launch.

    Each bound has its own kernels, so it is rounded up to a power of two. A tensor gives none: to read it is to wait.
    """
    if isinstance(max_seqlen_q, int) and 0 < max_seqlen_q <= DECODE_QUERIES:  # a larger bound saves no launch
        options["max_query_length"] = 1 << (max_seqlen_q - 1).bit_length()


def add_descales(
    options: Options, q: Tensor, k: Tensor, descales: Descales, batch: int, by_key: Callable[[Tensor], Tensor] | None
) -> None:
    """Each is [batch, kv_heads]. One that varies by request is a scale for each key, which `by_key` makes of it."""
    shape, scales = (batch, k.shape[-2]), {}
    for letter, stored, descale in zip("qkv", (q, k, k), descales, strict=True):
        if descale is None:
            continue
        check_axes(name := f"{letter}_descale", descale, ("batch", "kv_heads"))
        if stored.itemsize != 1:
            raise ValueError(f"{name} is for 8-bit tensors, but {letter} has dtype {stored.dtype}")
        if descale.shape != shape:
            raise ValueError(f"{name} must have shape {list(shape)}; got {list(descale.shape)}")
        varies = batch != 1 and descale.stride(0) != 0
        if varies and by_key is None:
            raise NotImplementedError(
                f"{name} cannot vary by request over a cache: pass one row, as in {name}[:1].expand({batch}, -1)"
            )
        scales[letter] = descale if varies else descale[0]
    if "q" in scales:  # it goes by KV head, and multiplies the scores as K's does
        scales["k"] = scales.pop("q") * scales["k"] if "k" in scales else scales.pop("q")
    for letter, scale in scales.items():
        options[f"{letter}_scale"] = by_key(scale) if by_key is not None and scale.ndim > 1 else scale
