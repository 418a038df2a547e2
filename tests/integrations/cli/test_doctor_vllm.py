"""What `doctor MODEL` says of vLLM. The fake GPU needs a process of its own, so one examines every case."""

import json
import os
import subprocess
import sys

import pytest

from .helpers import save_config

pytestmark = pytest.mark.vllm

ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "gpt_oss": "GptOssForCausalLM",
    "deepseek_v3": "DeepseekV3ForCausalLM",
    "deepseek_v32": "DeepseekV32ForCausalLM",
    "glm_moe_dsa": "GlmMoeDsaForCausalLM",
    "deepseek_v4": "DeepseekV4ForCausalLM",
}
CASES = {
    "llama -tp 4 -pp 2 --kv-cache-dtype fp8": "ok 2 layers: 8 heads of 128 on 8 KV for each GPU, cache in fp8",
    "llama --attention-backend WEFT --dtype float32": "prefill: portable (fallback reason: dtype)",
    "llama --block-size 8": "problem refuses to start: WEFT needs a --block-size that is a multiple of 16",
    "llama --kv-cache-dtype int4_per_token_head": "for each GPU, cache in int4_per_token_head",
    "llama --kv-cache-dtype turboquant_4bit_nc --hf-overrides.num_hidden_layers 5": (
        "ok 1 layer: 32 heads of 128 on 32 KV for each GPU, cache in turboquant_4bit_nc"
    ),
    'llama --kv-cache-dtype nvfp4 --kv-transfer-config {"kv_connector":"ExampleConnector","kv_role":"kv_both"}': (
        "problem refuses to start: WEFT does not support the KV connector ExampleConnector"
    ),
    "gpt_oss --kv-cache-dtype nvfp4": "window of 128, cache in nvfp4",
    "gpt_oss": "ok 1 layer: 64 heads of 64 on 8 KV for each GPU, window of 128",
    "deepseek_v3": "128 heads of 576 on 1 KV for each GPU, values of 512\nprefill: hopper; decode: hopper",
    "deepseek_v3 --kv-cache-dtype fp8": "decode: hopper",
    "deepseek_v32 -tp 8": "16 heads of 576 on 1 KV for each GPU, values of 512\nsparse attention: hopper",
    "deepseek_v32 --kv-cache-dtype nvfp4_ds_mla": "problem refuses to start: WEFT does not support the KV cache type",
    "glm_moe_dsa --kv-cache-dtype fp8_ds_mla": "cache in fp8_ds_mla\nsparse attention: hopper; dense prefill: hopper",
    "glm_moe_dsa": "note Weft's indexer takes the place of vLLM's: DeepGEMM finds no nvcc",
    "deepseek_v4": "problem never runs Weft: the model picks its own backends",
}
PROGRAM = """
import json, sys
from weft_attn.integrations.cli._doctor.model_in_vllm import H100, examine
from weft_attn.integrations.vllm._cli.fake_gpu import install_gpu

install_gpu(H100)
found = {case: list(examine(f"./{case.split()[0]}", case.split()[1:], H100, "an H100")) for case in sys.argv[1:]}
print(json.dumps({case: " ".join(f"{line.status} {line.detail}" for line in lines) for case, lines in found.items()}))
"""


def test_vllm_answers_for_its_models_and_flags(tmp_path):
    for family, architecture in ARCHITECTURES.items():
        save_config(tmp_path / family, family, num_hidden_layers=2, architectures=[architecture])
    command, no_nvcc = [sys.executable, "-P", "-c", PROGRAM, *CASES], os.environ | {"CUDA_HOME": str(tmp_path)}
    done = subprocess.run(command, cwd=tmp_path, env=no_nvcc, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    answers = json.loads(done.stdout.splitlines()[-1])
    assert {case: answer for case, answer in answers.items() if CASES[case] not in answer} == {}
