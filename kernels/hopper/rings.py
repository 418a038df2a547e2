"""Rings of buffers and barriers in shared memory, whose n-th use goes through stage n % stages."""

from weft_attn.kernels.hopper.gluon import Shared, gl, jit, mbarrier


@jit
def stage_index(ring: Shared, n: gl.tensor) -> gl.tensor:
    return (n.to(gl.uint32) % ring.shape[0]).to(gl.int32)


@jit
def stage_of(ring: Shared, n: gl.tensor) -> Shared:
    return ring.index(stage_index(ring, n))


@jit
def wait_for(barriers: Shared, n: gl.tensor) -> None:
    """Wait until use n has filled or emptied its stage. Those before the first have.

    Phases differ only in their parity. So the use before n at its stage has to be over, or this passes at once.
    """
    STAGES: gl.constexpr = barriers.shape[0]
    later = (n + 2 * STAGES).to(gl.uint32)
    mbarrier.wait(stage_of(barriers, later), (later // STAGES & 1).to(gl.int32))
