"""Kimi K3.1, GLM-5.3-Flash, HY V4 and Mistral Large 4 on Weft's indexer, as vLLM builds them for an A100."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("vllm")

from .conftest import LOOPBACK
from .runner import needs_vllm

pytestmark = needs_vllm("0.36")  # the script follows that release's engine

PLAIN = {"_write_index_keys", "_index_scores", "_index_top_k"}
POOLED = {"_write_index_pools", "_update_index_rings", "_index_scores", "_index_top_k", "_expand_index_pools"}
QUERIES = "_quantize_index_queries"


def run(family, folder, task):
    environment = os.environ | LOOPBACK | {"TRITON_INTERPRET": str(int(task != "compile")), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, Path(__file__).with_name("sparse_offline.py"), family, folder, task]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize("family", ["kimi", "glm-flash", "mistral"])
def test_chunks_and_decodes_list_what_vllms_own_inputs_give_in_float64(tmp_path, family):
    """Rounding may swap one pool of 32 in a rare list."""
    shares = run(family, tmp_path, "lists")
    assert shares["tokens"] > 140
    assert shares["mean"] >= 0.999 and shares["least"] >= 31 / 32


@pytest.mark.parametrize("family", ["mistral", "hy"])
def test_what_replaces_a_fused_kernel_rounds_as_it_does(tmp_path, family):
    """Float32's own rounding may tip a rare value. One more rounding to bfloat16 changes over 1% of them."""
    cases = run(family, tmp_path, "roundings")
    assert max(share for shares in cases.values() for share in shares.values()) <= 5e-4, cases


@pytest.mark.parametrize(
    ("family", "ours"),
    [("kimi", {*PLAIN, QUERIES}), ("glm-flash", {*POOLED, QUERIES}), ("hy-vl", PLAIN), ("mistral", {*PLAIN, QUERIES})],
    ids=["kimi", "glm-flash", "hy-vl", "mistral"],
)
def test_every_triton_kernel_of_the_model_compiles_for_sm_80(tmp_path, family, ours):
    """Queries are quantised even in vLLM's profiling run, so that kernel needs no warm-up while it has one variant."""
    used = run(family, tmp_path, "compile")
    assert {*ours, "_attend_lists"} <= {*used["kernels"]} and used["late"] == sorted(ours & {QUERIES})
    assert "hy_v4_ihc_boundary" not in used["operators"]
