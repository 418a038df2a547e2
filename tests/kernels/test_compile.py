"""Both tiers compile for every supported chip, within its shared memory. `make compile-all` tries many more cases."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import triton
from packaging.version import Version

SAMPLE = {
    "sm_80": ["llama", "sparse_ds_mla", "mla_fp8", "backward_options"],
    "sm_86": ["llama", "widest", "every_option"],
    "sm_89": ["llama", "sparse", "mla_fp8", "small_kernels"],
    "sm_90": ["llama", "gpt_oss_dense", "gemma_split", "invariant", "invariant_decode", "small_kernels", "backward"],
    "sm_100": ["llama", "widest", "192_16bit_backward"],
    "sm_120": ["llama", "float32"],
    "gfx942": ["llama", "sparse_ds_mla", "mla_fp8", "small_kernels"],
}


def compile_for(chip, cases):
    command = [sys.executable, Path(__file__).with_name("ahead_of_time.py"), "--chips", chip, "--cases", *cases]
    run = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr[-3000:]
    assert "error:" not in run.stderr  # LLVM reports PTX in an AMD kernel, and goes on
    assert run.stdout.count(chip) == len(cases)
    return run.stdout


@pytest.mark.parametrize("chip", SAMPLE)
def test_compiles_and_fits(chip):
    assert ("_prefill=" in compile_for(chip, SAMPLE[chip])) == (chip == "sm_90")


def test_the_hopper_kernels_compile():
    cases = ["fp8_products", "mla_fp8", "mla", "drafts", "widest", "512_16bit_fp8", "sparse", "sparse_ds_mla"]
    kernels = compile_for("sm_90", [*cases, "512_16bit_decode8"])
    assert all(f" {name}=" in kernels for name in ("_prefill", "_latent_decode", "_gather_latent", "_merge"))


def test_the_hopper_backward_compiles():
    kernels = compile_for("sm_90", ["long_backward", "long_backward_wide"])
    names = (
        ["_backward", "_backward_wide_queries"] if Version(triton.__version__).release >= (3, 8) else ["_backward_keys"]
    )
    assert all(f" {name}=" in kernels for name in names)
