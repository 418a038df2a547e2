"""A script that runs a `vllm.LLM` for each folder named on stdin, each in a process of its own.

The folder's `job.json` gives the engine's arguments, and names one of the scenarios below with its own. The folder
gains `engine.log` and, if all goes well, `result.json`.
"""

import json
import multiprocessing
import os
import random
import sys
import time
from pathlib import Path
from unittest import mock

import torch

# Each engine would otherwise import these for itself.
import vllm.compilation.backends
import vllm.entrypoints.llm
import vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors
import vllm.model_executor.models.transformers
import vllm.v1.worker.gpu_worker
from vllm.model_executor.models import registry

from weft_attn import telemetry

GREEDY = {"temperature": 0, "ignore_eos": True, "detokenize": False}


def logprobs(tokens, candidates):
    return [options[token].logprob for token, options in zip(tokens, candidates, strict=True)]


def generate(llm, prompts, new_tokens, score_prompts=True):
    sampling = vllm.SamplingParams(
        max_tokens=new_tokens, logprobs=0, prompt_logprobs=0 if score_prompts else None, **GREEDY
    )
    requests = []
    for request in llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], sampling, use_tqdm=False):
        prompt, (answer,) = request.prompt_token_ids, request.outputs
        scores = logprobs(prompt[1:], request.prompt_logprobs[1:]) if score_prompts else []
        scores += logprobs(answer.token_ids, answer.logprobs)
        requests.append({"tokens": [*prompt, *answer.token_ids], "logprobs": scores})
    return requests


def replay(llm, prompts, answers):
    """Log-probabilities as `generate` gives them, of answers that the engine is made to decode token by token."""
    scores = [request["logprobs"][:-1] for request in generate(llm, prompts, 1)]
    forced = {"logprobs": 0, "skip_reading_prefix_cache": True, **GREEDY}
    samplings = [vllm.SamplingParams(max_tokens=len(each), trace_decode_token_ids=each, **forced) for each in answers]
    requests = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], samplings, use_tqdm=False)
    return [
        of_prompt + logprobs(answer, request.outputs[0].logprobs)
        for of_prompt, answer, request in zip(scores, answers, requests, strict=True)
    ]


def score_with_images(llm, prompts):
    """Each prompt is its text and its images' files. The report is of Weft's work on them alone."""
    from PIL import Image

    def prefill_flops():
        telemetry.flush()
        prefills = (work for series, work in telemetry.snapshot().activity.items() if series.kernel == "prefill")
        return sum(size.flops for work in prefills for size in work.sizes.values())

    time.sleep(1)  # Weft polls for the end of vLLM's warm-up
    inputs = [{"prompt": text, "multi_modal_data": {"image": [*map(Image.open, files)]}} for text, files in prompts]
    before, sampling = prefill_flops(), vllm.SamplingParams(max_tokens=1, prompt_logprobs=0, **GREEDY)
    requests = llm.generate(inputs, sampling, use_tqdm=False)
    flops, snapshot = prefill_flops() - before, telemetry.snapshot()
    return {
        "tokens": [request.prompt_token_ids for request in requests],
        "logprobs": [logprobs(request.prompt_token_ids[1:], request.prompt_logprobs[1:]) for request in requests],
        "prefill_flops": flops,
        "layers": snapshot.layers,
        "fallbacks": snapshot.fallbacks,
        "ready": snapshot.ready,
        "late": [kernel for kernel, phase in snapshot.compilations if phase == "serving"],
    }


def embed(llm, prompts):
    requests = llm.embed([{"prompt_token_ids": prompt} for prompt in prompts], use_tqdm=False)
    return [request.outputs.embedding for request in requests]


def alone_and_under_load(llm, prompts, new_tokens):
    """The last prompt's answer, twice."""
    return [generate(llm, batch, new_tokens)[-1] for batch in (prompts[-1:], prompts)]


def before_and_after_sleep(llm, prompts, new_tokens):
    """The deepest sleep discards the weights too, so they are loaded again."""
    before = generate(llm, prompts, new_tokens)
    llm.sleep(level=2)
    llm.wake_up()
    llm.collective_rpc("reload_weights")
    return [before, generate(llm, prompts, new_tokens)]


def soak(llm, rounds, requests):
    """Random lengths; a third of the requests share a prefix, and a tenth are cancelled. Reports after each round."""
    engine, draw, reports = llm.llm_engine, random.Random(0), []
    vocabulary, longest = llm.model_config.get_vocab_size(), llm.model_config.max_model_len
    prefixes = [draw.choices(range(vocabulary), k=longest // part) for part in (60, 8, 3)]
    time.sleep(1)  # Weft polls for the end of vLLM's warm-up
    for turn in range(rounds):
        names = [f"{turn}-{number}" for number in range(requests)]
        for name in names:
            prompt = draw.choices(range(vocabulary), k=int((longest / 2) ** draw.random()))
            prompt = draw.choice(prefixes) + prompt if draw.random() < 1 / 3 else prompt
            sampling = vllm.SamplingParams(max_tokens=draw.randint(2, longest // 20), logprobs=0, **GREEDY)
            engine.add_request(name, {"type": "token", "prompt_token_ids": prompt}, sampling)
        doomed, ended = set(draw.sample(names, requests // 10)), {}
        while engine.has_unfinished_requests():
            for request in engine.step():
                if request.finished or request.request_id in doomed:
                    ended[request.request_id] = request.outputs[0].cumulative_logprob
                    engine.abort_request([] if request.finished else [request.request_id])
        snapshot = telemetry.snapshot()
        late = [kernel for kernel, phase in snapshot.compilations if phase == "serving"]
        memory = torch.cuda.memory_allocated()
        reports.append({"logprobs": [*ended.values()], "ready": snapshot.ready, "late": late, "memory": memory})
    return reports


def run(folder):
    with (folder / "engine.log").open("w") as log:
        for stream in sys.stdout, sys.stderr:
            os.dup2(log.fileno(), stream.fileno())
    job = json.loads((folder / "job.json").read_text())
    registry._run_in_subprocess = lambda inspect: inspect()  # or it imports vLLM anew for each architecture
    llm = vllm.LLM(**job["engine"], disable_log_stats=False)
    output = globals()[job["scenario"]](llm, *job["arguments"])
    counters = {metric.name: metric.value for metric in llm.get_metrics() if hasattr(metric, "value")}
    (folder / "result.json").write_text(json.dumps({"output": output, "counters": counters}))
    llm.llm_engine.engine_core.shutdown()


if __name__ == "__main__":
    # A fork saves importing vLLM again, but CUDA does not survive one.
    processes = multiprocessing.get_context("fork" if os.environ.get("TRITON_INTERPRET") else "spawn")
    for line in sys.stdin:
        folder = Path(line.strip())
        with mock.patch.dict(os.environ, json.loads((folder / "job.json").read_text())["environment"]):
            engine = processes.Process(target=run, args=(folder,))
            engine.start()
        engine.join()
        print("finished", flush=True)
