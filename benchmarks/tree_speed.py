"""Times attention's forward plus backward pass over rollouts of one prompt: as a tree on Weft, and unshared on peers.

The tree's time includes gathering its keys, and summing their gradients. It prints a Markdown table.
"""

import argparse
import sys
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from triton.testing import do_bench

import weft_attn

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


def sdpa(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with sdpa_kernel(backend):
        by_head = (x.transpose(1, 2) for x in (q, k, v))
        return scaled_dot_product_attention(*by_head, is_causal=True, enable_gqa=True).transpose(1, 2)


def flash_attention_4(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    from vllm.vllm_flash_attn.cute.interface import flash_attn_func

    return flash_attn_func(q, k, v, causal=True)[0]


PEERS: dict[str, Attend] = {
    "FlashAttention-4": flash_attention_4,
    "cuDNN": partial(sdpa, SDPBackend.CUDNN_ATTENTION),
    "SDPA's flash": partial(sdpa, SDPBackend.FLASH_ATTENTION),
}


def milliseconds(attend: Attend, tensors: list[Tensor]) -> float:
    """`tensors` are q, k, v and the output's gradient."""
    inputs = [x.detach().requires_grad_() for x in tensors[:3]]
    return do_bench(lambda: torch.autograd.grad(attend(*inputs), inputs, tensors[3]), rep=500, return_mode="median")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    sizes = {"prompt": 4096, "rollouts": 16, "tokens": 512, "heads": 32, "kv-heads": 8, "dim": 128}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    size = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("There is no GPU.")

    torch.manual_seed(0)
    tree = weft_attn.PrefixTree([[0] * size.prompt + [1 + n] * size.tokens for n in range(size.rollouts)], "cuda")
    heads = size.heads, size.kv_heads, size.kv_heads, size.heads
    shared = [torch.randn(len(tree.input_ids), n, size.dim, dtype=torch.bfloat16, device="cuda") for n in heads]
    unshared = [torch.stack(tree.unpack(x)) for x in shared]
    from_tree = torch.stack(tree.unpack(tree.attention(*shared[:3])))

    times, differences = {}, {}
    for name, attend in PEERS.items():
        try:
            times[f"{name}, unshared"] = milliseconds(attend, unshared)
            differences[name] = (attend(*unshared[:3]) - from_tree).abs().max().item()
        except Exception as error:  # each peer has errors of its own for a missing package, GPU or shape
            print(f"{name} did not run: {error!r:.200}", file=sys.stderr)
    if not times:
        sys.exit("No peer ran.")
    best = min(times.values())
    times["Weft, unshared"] = milliseconds(partial(weft_attn.attention, causal=True), unshared)
    times["Weft, tree"] = milliseconds(tree.attention, shared)
    times["Weft, tree, batch-invariant"] = milliseconds(partial(tree.attention, batch_invariant=True), shared)

    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, bfloat16, {vars(size)}\n")
    print("| Attention | Forward plus backward, ms | Speed-up over the best peer |\n|---|--:|--:|")
    for name, time in times.items():
        print(f"| {name} | {time:.2f} | {best / time:.2f} |")
    print("\nThe tree's output differs by at most", ", ".join(f"{d:.2g} from {n}" for n, d in differences.items()))


if __name__ == "__main__":
    main()
