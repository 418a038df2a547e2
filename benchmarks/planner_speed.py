"""Times `Plan.update` on the GPU, for 256 ragged requests of Llama 3 8B's heads. It prints a Markdown table."""

import statistics
import sys
from itertools import accumulate, pairwise

import torch

import weft_attn

REQUESTS, PAGE_SIZE, SHARED_KEYS, PREFILL_TOKENS = 256, 16, 8192, 512
UPDATES, REPLAYS = 20, 15


def make_batch(last_queries: int, shared_keys: int) -> list[torch.Tensor]:
    """Row offsets, key lengths and a page table. All requests but the last are decodes."""
    torch.manual_seed(0)
    keys = (1024 * torch.randn(REQUESTS).exp()).int() + last_queries + shared_keys
    table = torch.randperm(REQUESTS * (int(keys.max()) // PAGE_SIZE + 1)).view(REQUESTS, -1)
    table[1:, : shared_keys // PAGE_SIZE] = table[0, : shared_keys // PAGE_SIZE]
    offsets = torch.tensor([0, *accumulate([1] * (REQUESTS - 1) + [last_queries])])
    return [x.to("cuda", torch.int32) for x in (offsets, keys, table)]


def microseconds(last_queries: int, shared_keys: int) -> float:
    batch = make_batch(last_queries, shared_keys)
    plan = weft_attn.Plan(
        heads=32, kv_heads=8, head_dim=128, page_size=PAGE_SIZE, dtype=torch.bfloat16, device="cuda", causal=True,
        max_requests=REQUESTS, max_tokens=REQUESTS + last_queries, max_query_length=last_queries,
    )  # fmt: skip
    plan.update(*batch)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(UPDATES):
            plan.update(*batch)
    events = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS + 1)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in pairwise(events)) * 1000 / UPDATES


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("There is no GPU.")
    print("| Batch | Nothing shared, µs | All share 8k tokens, µs |\n|---|--:|--:|")
    for name, queries in ("Decodes", 1), ("Decodes and one prefill", PREFILL_TOKENS):
        print(f"| {name} | {microseconds(queries, 0):.1f} | {microseconds(queries, SHARED_KEYS):.1f} |")
