"""Random batches whose unused memory holds NaN, and their comparison with the float64 reference."""

import math
from dataclasses import dataclass, field
from itertools import accumulate

import torch

import weft_attn
from weft_attn import telemetry
from weft_attn._arguments.options import Options, parse_options
from weft_attn._reference import attention as _reference
from weft_attn.kernels.tiles.formats import NAMED_FORMATS
from weft_attn.kernels.tiles.items import BUSY_PROGRAMS, Item

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPES = [torch.float16, torch.float32] + [torch.bfloat16] * torch.cuda.is_available()
QUANTISED = [torch.float8_e4m3fn, torch.float8_e5m2, torch.int8]
NAMED = ["int4_per_token_head", "turboquant_4bit_nc", "turboquant_k8v4", "nvfp4"]
LAYOUTS = ["dense", "ragged", "paged"]


def ints(values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def nans(*shape, dtype=torch.float16):
    return torch.full(shape, math.nan, dtype=dtype, device=DEVICE)


@dataclass
class Batch:
    """Requests of (queries, keys) in one of the three layouts. A dense batch needs them all equal."""

    layout: str
    lengths: list
    heads: int = 4
    kv_heads: int = 2
    dim: int = 32
    value_dim: int | None = None
    dtype: torch.dtype = torch.float16
    page_size: int = 16
    padding: int = 0  # rows of q past the last offset
    index_dtype: torch.dtype = torch.int32
    head_major: bool = False  # heads outside tokens in memory, as in transformers and some caches
    latent: bool = False  # V is the first columns of K, as in MLA
    seed: int = 0
    index: tuple = field(init=False)

    def __post_init__(self):
        torch.manual_seed(self.seed)
        self.value_dim = self.value_dim or self.dim
        queries, keys = [q for q, _ in self.lengths], [k for _, k in self.lengths]
        offsets = ints([0, *accumulate(queries)], self.index_dtype)
        if self.layout == "dense":
            q_shape, kv_shape, self.index = (len(queries), queries[0]), (len(keys), keys[0]), ()
        elif self.layout == "ragged":
            q_shape, kv_shape = (sum(queries) + self.padding,), (sum(keys) + 5,)
            self.index = offsets, ints([0, *accumulate(keys)], self.index_dtype)
        else:
            counts = [math.ceil(n / self.page_size) for n in keys]
            table = torch.zeros(len(keys), max(counts, default=0) + 1, dtype=self.index_dtype)  # page 0 stays NaN
            for row, pages in zip(table, (torch.randperm(sum(counts)) + 1).split(counts), strict=False):
                row[: len(pages)] = pages
            q_shape, kv_shape = (sum(queries) + self.padding,), (sum(counts) + 2, self.page_size)
            self.index = offsets, ints(keys, self.index_dtype), table.to(DEVICE)

        self.q = self._empty(q_shape, self.heads, self.dim)
        self.q[: None if self.layout == "dense" else sum(queries)].normal_()
        self.k, self.v = self._empty(kv_shape, self.kv_heads, self.dim + self.value_dim).split(
            [self.dim, self.value_dim], -1
        )
        for request, n in enumerate(keys):
            for cache in self.k, self.v:
                self.fill(cache, request, torch.randn(n, *cache.shape[-2:], device=DEVICE))
        if self.latent:
            self.v = self.k[..., : self.value_dim]

    def _empty(self, outer, heads, dim):
        if self.head_major:
            return nans(*outer[:-1], heads, outer[-1], dim, dtype=self.dtype).transpose(-3, -2)
        return nans(*outer, heads, dim, dtype=self.dtype)

    def fill(self, cache, request, values, first=0):
        """Set a request's keys or values from position `first` on."""
        key = torch.arange(first, first + len(values), device=DEVICE)
        if self.layout == "dense":
            where = request, key
        elif self.layout == "ragged":
            where = self.index[1][request] + key
        else:
            where = self.index[2][request, key // self.page_size], key % self.page_size
        cache[where] = values.to(cache)

    @property
    def function(self):
        return "attention" if self.layout == "dense" else f"{self.layout}_attention"

    @property
    def arguments(self):
        return self.q, self.k, self.v, *self.index

    def quantise(self, dtype, by="number", q_too=False):
        """Store K and V, and perhaps q, in 8 bits. Returns the options that hold their scales."""
        scales, largest = {}, 127 if dtype == torch.int8 else 448
        for name in "kvq" if q_too else "kv":
            real = getattr(self, name)
            shape = {"number": (), "tensor": (), "head": real.shape[-2:-1], "token": real.shape[:-1]}
            scale = (1 + torch.rand(shape["head" if (name, by) == ("q", "token") else by], device=DEVICE)) * 4 / largest
            scale = scale.item() if by == "number" else scale
            stored = _reference.stored(real, scale, dtype)
            stored.view(torch.uint8)[real.isnan()] = 0x7F  # NaN in both FP8 formats
            if by == "token" and name != "q":
                scale[real[..., 0].isnan()] = math.nan
            setattr(self, name, stored)
            scales[f"{name}_scale"] = scale
        if self.latent:
            self.v, scales["v_scale"] = self.k[..., : self.value_dim], scales["k_scale"]
        return scales

    def compress(self, kv_dtype):
        """Store a paged K and V in a named format. Unused bytes are 0xFF, which is NaN in every kind of scale."""
        pages, page_size = self.k.shape[:2]
        sizes = pages, page_size, self.kv_heads, self.dim, self.value_dim
        caches = weft_attn.make_cache(*sizes, kv_dtype=kv_dtype, device=DEVICE)
        slots = torch.arange(pages * page_size, device=DEVICE).masked_fill(self.k[:, :, 0, 0].flatten().isnan(), -1)
        for real, cache, stored in zip((self.k, self.v), caches, NAMED_FORMATS[kv_dtype], strict=True):
            _reference.write_cache(real.flatten(0, 1), cache.fill_(0xFF), slots, None, stored)
        self.k, self.v = caches
        return {"kv_dtype": kv_dtype}

    def run(self, **options):
        """(output, LSE) from the public function, into memory that held NaN."""
        if "out_dtype" not in options:
            options.setdefault("out", nans(*self.q.shape[:-1], self.value_dim, dtype=self.dtype))
        return getattr(weft_attn, self.function)(*self.arguments, return_lse=True, **options)

    def reference(self, dtype=torch.float64, query_lengths=None, key_lengths=None, **options):
        options = parse_options(options, Options(query_lengths=query_lengths, key_lengths=key_lengths))
        return getattr(_reference, self.function)(*self.arguments, options, dtype)

    def compare(self, result=None, **options):
        """The real (output, LSE) of the kernels, of the float64 reference, and of PyTorch at the kernels' precision."""
        (out, lse), scale = result or self.run(**options), options.get("out_scale")
        plain_out, plain_lse = self.reference(self.dtype, **options)
        if scale is not None:
            step = torch.as_tensor(scale, device=DEVICE)[..., None]
            out, plain_out = (x.float() * step for x in (out, _reference.stored(plain_out, scale, out.dtype)))
        return (out, lse), self.reference(**options), (plain_out, plain_lse)

    def check(self, result=None, **options):
        result = result or self.run(**options)
        assert_accurate(*self.compare(result, **options))
        return result


def assert_accurate(results, exact, plain):
    """Allow twice the error of plain PyTorch at the same precision, plus the rounding of the result itself.

    The output has to pass token by token too, each against its own size: one with many keys is small.
    """
    for name, got, want, peer in zip(("output", "lse"), results, exact, plain, strict=True):
        assert got.shape == want.shape, name
        finite = want.isfinite()
        assert torch.equal(got[~finite].double(), want[~finite]), f"{name} differs where no key is seen"
        if finite.any():
            error, peer_error = ((x.double() - want)[finite].abs().max().item() for x in (got, peer))
            rounding = 2 * torch.finfo(got.dtype).eps * max(want[finite].abs().max().item(), name == "lse")
            assert error <= 2 * peer_error + rounding, f"{name} is off by {error:.3g}, PyTorch by {peer_error:.3g}"
            if name == "output":
                sizes = want.abs().amax((-2, -1), keepdim=True).clamp(min=torch.finfo(got.dtype).tiny)
                error, peer_error = (((x.double() - want) / sizes)[finite].abs().max().item() for x in (got, peer))
                message = f"a token is off by {error:.3g} of its size, PyTorch's by {peer_error:.3g}"
                assert error <= 2 * peer_error + 2 * torch.finfo(got.dtype).eps, message


def launches(kernel, tier="portable"):
    telemetry.flush()
    return telemetry.snapshot().latencies.get((kernel, tier), telemetry.Histogram()).count


def split_parts(kernel):
    telemetry.flush()
    return sum(work.split_parts for series, work in telemetry.snapshot().activity.items() if series.kernel == kernel)


def has_halves(plan):
    """Whether a plan with one sub-batch has cut a row tile in halves."""
    ((queue, *_),) = plan._launches.views(plan._buffers)
    items = [Item(*fields) for fields in queue.items[: queue.header[BUSY_PROGRAMS.value]].tolist()]
    return any(item.tokens < item.queries for item in items)
