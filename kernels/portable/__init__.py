"""The Triton kernels that run on every chip and under the interpreter, and take every option."""
