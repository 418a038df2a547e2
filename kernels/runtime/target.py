"""What a kernel is being built for."""

import triton
import triton.language as tl

COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)  # the interpreter runs no assembly


@triton.constexpr_function
def has_ptx() -> bool:
    return COMPILED.value and tl.target_info.is_cuda()
