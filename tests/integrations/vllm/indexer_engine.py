"""A script that runs the engine of a folder's `job.json` on seeded weights, and records its indexer's lists.

The folder gains `result.pt`. A request is known there by the length of its prompt.
"""

import json
import sys
import time
from pathlib import Path
from unittest import mock

import torch
import vllm
from engines import replay
from sparse_families import seed_weights
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
from vllm.model_executor.models import registry

from weft_attn import telemetry
from weft_attn.integrations.vllm._indexer import choice


def load_weights(loader, model, config, load_dummies=DummyModelLoader.load_weights):
    load_dummies(loader, model, config)
    seed_weights(model)


def record_lists(runner):
    """By request and position. They are read after each step, so a graph's replays are seen too."""
    indexer = next(module for module in runner.get_model().modules() if hasattr(module, "k_cache"))
    lists, batches, prepare, execute = {}, [], runner.prepare_inputs, runner.execute_model

    def prepare_inputs(*arguments, **keywords):
        batches.append(prepare(*arguments, **keywords))
        return batches[-1]

    def execute_model(*arguments, **keywords):
        output = execute(*arguments, **keywords)
        while batches:
            batch = batches.pop()
            requests = batch.prefill_len_np.repeat(batch.num_scheduled_tokens).tolist()
            places = zip(requests, batch.positions[: len(requests)].tolist(), strict=True)
            lists.update(zip(places, indexer.topk_indices_buffer[: len(requests)].short().cpu(), strict=True))
        return output

    runner.prepare_inputs, runner.execute_model = prepare_inputs, execute_model
    return lists


def main(folder):
    job = json.loads((folder / "job.json").read_text())
    registry._run_in_subprocess = lambda inspect: inspect()  # or it imports vLLM anew for each architecture
    if job["as_on_sm_80"]:
        choice.predates = lambda capability: True
    with mock.patch.object(DummyModelLoader, "load_weights", load_weights):
        llm = vllm.LLM(**job["engine"], load_format="dummy", enable_trace_replay=True)
    (lists,) = llm.collective_rpc(lambda worker: record_lists(worker.model_runner))
    time.sleep(1)  # Weft polls for the end of vLLM's warm-up
    logprobs = torch.cat([*map(torch.tensor, replay(llm, job["prompts"], job["answers"]))])
    late = [kernel for kernel, phase in telemetry.snapshot().compilations if phase == "serving"]
    torch.save({"logprobs": logprobs, "lists": lists, "late": late}, folder / "result.pt")
    llm.llm_engine.engine_core.shutdown()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
