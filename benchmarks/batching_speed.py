"""Times transformers' continuous batching on a ragged load, on Weft and on paged SDPA. It prints a Markdown table.

Each implementation serves the load once untimed, which compiles its kernels and captures its graphs. Each run has the
same lengths and other tokens, so none finds its prompts in the cache.
"""

import argparse
import statistics
import time
from importlib.metadata import version
from typing import Any, NamedTuple

import torch
import transformers

import weft_attn.integrations.transformers  # noqa: F401

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPE = torch.bfloat16 if DEVICE == "cuda" else torch.float32
PAGE_SIZE = 256
LLAMA_1B = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "num_hidden_layers": 16,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
}
# The implementation and `use_cuda_graph`. By default Weft has graphs and SDPA has none.
ROWS = {"weft": ("weft", None), "sdpa": ("sdpa", None), "sdpa-graphs": ("sdpa", True)}
PEERS = [row for row in ROWS if row != "weft"]


class Request(NamedTuple):
    prompt: int
    answer: int


def ragged_load(requests: int, longest: Request) -> list[Request]:
    """Lengths are log-uniform: prompts down to a 32nd of the longest, and answers to an 8th."""
    draws = torch.rand(requests, 2, generator=torch.Generator().manual_seed(0))
    lengths = torch.tensor(longest) * torch.tensor([32, 8]) ** -draws
    return [Request(*row) for row in lengths.ceil().long().tolist()]


def load_model(name: str | None) -> Any:
    if name is not None:
        return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=DTYPE).to(DEVICE)
    torch.manual_seed(0)
    with torch.device(DEVICE):
        return transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig(**LLAMA_1B), dtype=DTYPE)


def serve(manager: Any, load: list[Request], vocabulary: int, seed: int) -> tuple[float, list[int]]:
    """The seconds until the last answer, and each answer's first token."""
    generator = torch.Generator().manual_seed(seed)
    prompts = [torch.randint(vocabulary, (request.prompt,), generator=generator).tolist() for request in load]
    with manager.pause():  # so that every run forms the same steps, and finds their graphs
        names = [manager.add_request(ids, max_new_tokens=each.answer) for ids, each in zip(prompts, load, strict=True)]
        start, answers = time.perf_counter(), {}
    while len(answers) < len(load):
        if (result := manager.get_result(timeout=1)) is None:
            if not manager.is_running():
                raise RuntimeError("the generation loop has stopped")
        elif result.error is not None:
            raise RuntimeError(f"a request failed: {result.error}")
        elif result.is_finished():
            answers[result.request_id] = result.generated_tokens
    seconds = time.perf_counter() - start
    if [len(answers[name]) for name in names] != [request.answer for request in load]:
        raise RuntimeError("the answers do not have the lengths that were asked for")
    return seconds, [answers[name][0] for name in names]


def measure(model: Any, load: list[Request], graphs: bool | None, arguments: Any) -> tuple[float, list[int]]:
    longest = max(map(sum, load))
    config = transformers.ContinuousBatchingConfig(
        page_size=PAGE_SIZE,
        num_blocks=arguments.batch * (longest // PAGE_SIZE + 2),
        max_batch_tokens=arguments.longest_prompt,
        max_requests_per_batch=arguments.batch,
        use_cuda_graph=graphs,
        auto_switch_to_flash=False,
    )
    greedy = transformers.GenerationConfig(do_sample=False, eos_token_id=-1, max_new_tokens=arguments.longest_answer)
    with model.continuous_batching_context_manager(greedy, continuous_batching_config=config) as manager:
        runs = [serve(manager, load, model.config.vocab_size, seed) for seed in range(1 + arguments.repeats)]
    return statistics.median(seconds for seconds, _ in runs[1:]), runs[-1][1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a name or a folder (default: random weights in the shape of Llama 3.2 1B)")
    parser.add_argument("--requests", type=int, default=128)
    parser.add_argument("--batch", type=int, default=64, help="the most requests in a step")
    parser.add_argument("--longest-prompt", type=int, default=2048, help="also the most tokens in a step")
    parser.add_argument("--longest-answer", type=int, default=256)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
    arguments = parser.parse_args()

    model = load_model(arguments.model)
    load = ragged_load(arguments.requests, Request(arguments.longest_prompt, arguments.longest_answer))
    prompt_tokens, new_tokens = map(sum, zip(*load, strict=True))
    releases = ", ".join(f"{name} {version(name)}" for name in ("torch", "triton", "transformers"))
    print(f"{torch.cuda.get_device_name() if DEVICE == 'cuda' else 'CPU'}, {releases}")
    print(f"{len(load)} requests with {prompt_tokens:,} tokens of prompts and {new_tokens:,} of answers\n")
    print("| Attention | Seconds | New tokens a second | Weft's speed-up | First tokens equal to Weft's |")
    print("|---|--:|--:|--:|--:|")
    results = {}
    for row in "weft", *arguments.peers:
        implementation, graphs = ROWS[row]
        model.set_attn_implementation(implementation)
        seconds, firsts = results[row] = measure(model, load, graphs, arguments)
        weft_seconds, weft_firsts = results["weft"]
        equal = sum(ours == theirs for ours, theirs in zip(weft_firsts, firsts, strict=True))
        figures = f"{seconds:.2f} | {new_tokens / seconds:,.0f} | {seconds / weft_seconds:.2f} | {equal} of {len(load)}"
        print(f"| {row} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
