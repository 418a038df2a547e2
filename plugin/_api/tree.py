"""Token sequences packed as a prefix tree, so that a training pass computes what they share once."""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any, Unpack

import torch
from torch import Tensor

from weft_attn._api.functions import ragged_attention
from weft_attn._api.gather import gather_rows
from weft_attn._arguments.autocast import autocast
from weft_attn._arguments.options import Keywords
from weft_attn._base.shape import INDICES

# These go by a query's place in its request, or by the request, and a branch is only the end of a sequence.
_NOT_FOR_TREES = "causal", "mask", "packed_mask", "bias", "query_lengths", "key_lengths"


class PrefixTree:
    """Sequences in one row, which holds each prefix that they share once: a prompt, or an agent's earlier turns.

    `input_ids` and `position_ids` are [tokens]. The row is a run of branches, each the part of one sequence that the
    branches before it lack. A branch attends to a copy of its whole sequence's keys, so that they lie in the tiles
    that they would have alone, and `batch_invariant` gives each token the bits that it had in its rollout.
    """

    def __init__(self, sequences: Iterable[Sequence[int] | Tensor], device: torch.device | str = "cpu") -> None:
        tokens = [_parse_sequence(number, sequence) for number, sequence in enumerate(sequences)]
        if not tokens:
            raise ValueError("sequences is empty, but a tree needs at least one")

        # In this order, no sequence shares more with an earlier one than with the last, and a prefix adds no branch.
        order = sorted(range(len(tokens)), key=lambda number: tokens[number].tolist(), reverse=True)
        paths: dict[int, Tensor] = {}  # the row of each token of a sequence
        branches: list[tuple[int, int]] = []  # a sequence, and the number of its tokens that came before
        previous = path = torch.empty(0, dtype=torch.int64)
        rows = 0
        for number in order:
            shared = _shared_length(previous, tokens[number])
            previous, new = tokens[number], len(tokens[number]) - shared
            path = paths[number] = torch.cat([path[:shared], torch.arange(rows, rows + new)])
            rows += new
            if new:
                branches.append((number, shared))

        self.input_ids = torch.cat([tokens[number][shared:] for number, shared in branches]).to(device)
        self.position_ids = torch.cat([torch.arange(shared, len(tokens[n])) for n, shared in branches]).to(device)
        self._parents = torch.cat([paths[number].roll(1)[shared:] for number, shared in branches]).to(device)
        self._key_rows = torch.cat([paths[number] for number, _ in branches]).to(device)
        self._offsets = _offsets((len(tokens[number]) - shared for number, shared in branches), device)
        self._key_offsets = _offsets((len(tokens[number]) for number, _ in branches), device)
        self._paths = torch.cat([paths[number] for number in range(len(tokens))]).to(device)
        self._lengths = [len(sequence) for sequence in tokens]
        self._highest_id = max(int(sequence.max()) for sequence in tokens)

    def model_inputs(self) -> dict[str, Any]:
        """The keywords of a transformers model that uses "weft". Other attention implementations ignore the tree."""
        return {
            "input_ids": self.input_ids[None],
            "position_ids": self.position_ids[None],
            "tree_kv_index": self._key_rows,
            "tree_cu_seqlens_q": self._offsets,
            "tree_cu_seqlens_k": self._key_offsets,
            "use_cache": False,
        }

    def attention(self, q: Tensor, k: Tensor, v: Tensor, **options: Unpack[Keywords]) -> Any:
        """Causal attention of each token to its own sequence, for [tokens, heads, dim] tensors."""
        given: dict[str, Any] = dict(options)
        for name in _NOT_FOR_TREES:
            if given.get(name) is not None:
                raise ValueError(f"a tree's attention is causal along each sequence, and takes no {name}")
        if isinstance(slopes := given.get("alibi_slopes"), Tensor) and slopes.ndim > 1 and len(slopes) > 1:
            raise ValueError(f"sequences share rows, so alibi_slopes must have shape [heads]; got {list(slopes.shape)}")
        for name, tensor in ("q", q), ("k", k), ("v", v):
            self._check_rows(name, tensor)
        for name in "k_scale", "v_scale":
            if isinstance(scale := given.get(name), Tensor) and scale.ndim > 1:  # one for each token
                self._check_rows(name, scale)
                given[name] = scale[self._key_rows]
        q, k, v = autocast(q, k, v)
        k, v = gather_rows(self._key_rows, k, v)
        given["causal"] = True
        return ragged_attention(q, k, v, self._offsets, self._key_offsets, **given)

    def unpack(self, values: Tensor) -> tuple[Tensor, ...]:
        """From [tokens, ...] to a tensor for each sequence, in the order that they were given."""
        self._check_rows("values", values)
        return gather_rows(self._paths, values)[0].split(self._lengths)

    def log_probs(self, logits: Tensor) -> tuple[Tensor, ...]:
        """From [tokens, vocabulary] to the log-probabilities of each sequence's tokens after its first, in float32.

        Unlike `unpack(logits)`, it copies no shared logits.
        """
        self._check_rows("logits", logits)
        if logits.ndim != 2:
            raise ValueError(f"logits must have shape [tokens, vocabulary]; got {list(logits.shape)}")
        if logits.shape[1] <= self._highest_id:  # a GPU would answer with an assertion that ends the process
            raise ValueError(f"logits has a vocabulary of {logits.shape[1]}, but a token's id is {self._highest_id}")
        dtype = torch.promote_types(logits.dtype, torch.float32)
        chosen = logits.log_softmax(1, dtype=dtype)[self._parents, self.input_ids]
        return tuple(sequence[1:] for sequence in self.unpack(chosen))  # a first token has no parent

    def _check_rows(self, name: str, tensor: Tensor) -> None:
        rows, device = self.input_ids.shape[0], self.input_ids.device
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor; got {type(tensor).__name__}")
        if tensor.shape[:1] != (rows,):
            raise ValueError(f"{name} must have shape [{rows}, ...], a row for each token; got {list(tensor.shape)}")
        if tensor.device != device:
            raise ValueError(f"{name} is on {tensor.device}, but the tree is on {device}")


def _parse_sequence(number: int, sequence: Sequence[int] | Tensor) -> Tensor:
    name = f"sequences[{number}]"
    try:
        tokens = torch.as_tensor(sequence, device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{name} must be a list or a tensor of token ids: {error}") from error
    if tokens.ndim != 1 or not len(tokens):
        raise ValueError(f"{name} must have shape [tokens], with at least one; got {list(tokens.shape)}")
    if tokens.dtype not in INDICES:
        raise TypeError(f"{name} must hold token ids, as int32 or int64; got {tokens.dtype}")
    if tokens.min() < 0:
        raise ValueError(f"{name} must hold token ids, which are not negative; got {int(tokens.min())}")
    return tokens.long()


def _shared_length(a: Tensor, b: Tensor) -> int:
    return int((a[: len(b)] == b[: len(a)]).cumprod(0).sum())


def _offsets(lengths: Iterable[int], device: torch.device | str) -> Tensor:
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)
