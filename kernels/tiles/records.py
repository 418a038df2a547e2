"""Tables of int32 records, which the planner's kernels write for each other and for the attention kernels."""

import triton
import triton.language as tl


@triton.jit
def load_records(table: tl.tensor, index: tl.tensor, live: tl.tensor, FIELDS: tl.constexpr) -> tl.tuple:
    """The fields of one record, or of a vector of them. Those that are not live are zero."""
    fields: tl.tuple = ()
    for field in tl.static_range(FIELDS):
        fields += (tl.load(table + index * FIELDS + field, live, 0),)
    return fields


@triton.jit
def store_records(table: tl.tensor, index: tl.tensor, record: tl.tuple, live: tl.tensor) -> None:
    for field in tl.static_range(len(record)):
        tl.store(table + index * len(record) + field, record[field], live)
