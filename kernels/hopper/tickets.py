"""How a persistent launch's programs share a queue: each starts on an item of its own, and then claims more."""

import torch

from weft_attn.kernels.hopper.gluon import cluster_increment, gl, jit
from weft_attn.kernels.tiles.items import HEADER_SIZE, MAILBOXES, TICKETS, Queue


def dense_queue(like: torch.Tensor) -> Queue:
    """A dense batch's items follow from their indices, so it needs only the counters."""
    return Queue(like.new_zeros(HEADER_SIZE.value, dtype=torch.int32), None)


@jit
def first_index(count: gl.tensor, at_front: gl.tensor | None) -> gl.tensor:
    """If only `at_front` programs take items from the queue's front, the rest take them from its back."""
    index = gl.program_id(0)
    if at_front is not None and index >= at_front:
        index = count - 1 - (index - at_front)
    return index


@jit
def claim(header: gl.tensor, count: gl.tensor, programs: gl.tensor, at_front: gl.tensor | None) -> gl.tensor:
    """The index of an item that no program has taken, or else `count`."""
    index = count
    if count > programs:
        counters = (header + TICKETS).to(gl.pointer_type(gl.int64))
        if at_front is None:
            if gl.num_ctas() > 1:
                ticket = cluster_increment(header + TICKETS, header + MAILBOXES + gl.program_id(0))
            else:
                ticket = gl.atomic_add(header + TICKETS, 1, sem="relaxed")
            next_index = programs + ticket
        else:
            is_front = gl.program_id(0) < at_front
            both = gl.atomic_add(counters, gl.where(is_front, 1, 2**32), sem="relaxed")
            front, back = both.to(gl.int32), (both >> 32).to(gl.int32)
            ticket, next_index = front + back, at_front + gl.where(is_front, front, count - 1 - programs - back)
        if ticket == count - 1:  # the launch's last: leave the counters ready for the next launch
            gl.store(counters, 0)
        index = gl.where(ticket + programs < count, next_index, count)
    return index
