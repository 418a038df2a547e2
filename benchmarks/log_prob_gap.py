"""Measures how far the log-probabilities of vLLM's rollouts lie from those of transformers' training pass.

Both hosts run the model in bfloat16, each in a process of its own. It prints a Markdown table.
"""

import argparse
import multiprocessing
import os
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from importlib.metadata import version
from typing import Any, NamedTuple

import torch

QUESTIONS = (
    "Explain how a loom turns thread into cloth.",
    "Write a short story about a lighthouse keeper who is afraid of the sea.",
    "A train covers 180 km in 2.5 hours. How far does it go in 4 hours? Reason step by step.",
    "Write a Python function that merges two sorted lists, and explain it.",
)


class Setup(NamedTuple):
    weft: bool
    switch: str | None  # the variable that is 1 in both hosts


SETUPS = {
    "The hosts' defaults": Setup(False, None),
    "The hosts' defaults, `VLLM_BATCH_INVARIANT=1`": Setup(False, "VLLM_BATCH_INVARIANT"),
    "Weft": Setup(True, None),
    "Weft, `WEFT_BATCH_INVARIANT=1`": Setup(True, "WEFT_BATCH_INVARIANT"),
    "Weft, `VLLM_BATCH_INVARIANT=1`": Setup(True, "VLLM_BATCH_INVARIANT"),
}


class Group(NamedTuple):
    """The rollouts of one prompt, which are equally long."""

    prompt: list[int]
    answers: list[list[int]]
    log_probs: list[list[float]]


def roll_out(setup: Setup, arguments: argparse.Namespace) -> list[Group]:
    import vllm

    engine = vllm.LLM(
        arguments.model, dtype="bfloat16", seed=0, max_model_len=arguments.tokens + 256, max_num_seqs=64,
        gpu_memory_utilization=0.8 / arguments.jobs, kv_cache_memory_bytes=arguments.cache_gib << 30,
        **({"attention_backend": "WEFT"} if setup.weft else {}),
    )  # fmt: skip
    sampling = vllm.SamplingParams(
        n=arguments.group, temperature=1.0, max_tokens=arguments.tokens, ignore_eos=True, logprobs=0, seed=0
    )
    if engine.get_tokenizer().chat_template is None:
        requests = engine.generate(list(QUESTIONS), sampling, use_tqdm=False)
    else:
        requests = engine.chat([[{"role": "user", "content": text}] for text in QUESTIONS], sampling, use_tqdm=False)
    return [
        Group(
            list(request.prompt_token_ids),
            [list(answer.token_ids) for answer in request.outputs],
            [[row[token].logprob for token, row in zip(a.token_ids, a.logprobs, strict=True)] for a in request.outputs],
        )
        for request in requests
    ]


def gaps(setup: Setup, folder: str, groups: list[Group], device: str = "cuda") -> list[float]:
    """Training's log-probability less the rollout's, of each sampled token. Weft takes each group as a tree."""
    from transformers import AutoModelForCausalLM

    import weft_attn.integrations.transformers

    attention = "weft" if setup.weft else None
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, attn_implementation=attention)
    model.to(device)  # with gradients and without dropout, as RL trains
    found = []
    for prompt, answers, sampled in groups:
        ids = torch.tensor([prompt + answer for answer in answers], device=device)
        if setup.weft:
            tree = weft_attn.PrefixTree(ids, device)
            trained = torch.stack(tree.log_probs(model(**tree.model_inputs()).logits[0])).detach()
        else:
            logits = model(ids, use_cache=False).logits[:, :-1].detach()
            trained = logits.log_softmax(2, dtype=torch.float32).gather(2, ids[:, 1:, None])[..., 0]
        found += (trained[:, len(prompt) - 1 :].cpu() - torch.tensor(sampled)).flatten().tolist()
    return found


def set_environment(setup: Setup) -> None:
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # the hosts' logs stay out of the table
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    for name in "VLLM_BATCH_INVARIANT", "WEFT_BATCH_INVARIANT":
        os.environ.pop(name, None)
    if setup.switch is not None:
        os.environ[setup.switch] = "1"


def in_a_process(function: Callable[..., Any], setup: Setup, *arguments: object) -> Any:
    """vLLM's invariant mode replaces torch's operators for the whole process, which a trainer's would not share."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), set_environment, (setup,)) as pool:
        return pool.submit(function, setup, *arguments).result()


def measure(arguments: argparse.Namespace, setup: Setup) -> str:
    groups = in_a_process(roll_out, setup, arguments)
    gap = torch.tensor(in_a_process(gaps, setup, arguments.model, groups), dtype=torch.float64)
    divergence = (gap.expm1() - gap).mean()  # an unbiased estimate of KL(rollout || training)
    return f"{gap.abs().mean():.4f} | {gap.abs().max():.3f} | {divergence:.1e} | {(gap == 0).double().mean():.1%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder with weights and a tokenizer")
    parser.add_argument("--group", type=int, default=8, help="rollouts of each prompt")
    parser.add_argument("--tokens", type=int, default=512, help="in each rollout")
    parser.add_argument("--cache-gib", type=int, default=4, help="each engine's KV cache")
    parser.add_argument("--jobs", type=int, default=1, help="rows that share the GPU at a time")
    arguments = parser.parse_args()
    if min(arguments.group, arguments.tokens, arguments.cache_gib, arguments.jobs) < 1:
        parser.error("each number must be at least 1")
    if not torch.cuda.is_available():
        sys.exit("There is no GPU.")

    hosts = ", ".join(f"{name} {version(name)}" for name in ("vllm", "transformers", "torch"))
    print(f"{torch.cuda.get_device_name()}, {hosts}, {len(QUESTIONS) * arguments.group * arguments.tokens} tokens\n")
    print("| Attention in both hosts | Mean gap | Largest gap | KL | Equal |\n|---|--:|--:|--:|--:|", flush=True)
    with ThreadPoolExecutor(arguments.jobs) as pool:
        rows = {name: pool.submit(measure, arguments, setup) for name, setup in SETUPS.items()}
        for name, row in rows.items():
            print(
                f"| {name} | {f'Failed: {row.exception()!r:.200}' if row.exception() else row.result()} |", flush=True
            )
    sys.exit(any(row.exception() for row in rows.values()))


if __name__ == "__main__":
    main()
