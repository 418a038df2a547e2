"""What a GPU can do at best, by its maker's data sheet."""

from typing import NamedTuple


class Peaks(NamedTuple):
    bytes_per_second: float
    flops_per_second: float  # of dense 16-bit matrix products


# By whole name: variants of one chip differ, and a MIG slice, whose name is longer, has only a share.
PEAKS = {
    "AMD Instinct MI300X": Peaks(5300e9, 1307e12),
    "NVIDIA A100 80GB PCIe": Peaks(1935e9, 312e12),
    "NVIDIA A100-SXM4-40GB": Peaks(1555e9, 312e12),
    "NVIDIA A100-SXM4-80GB": Peaks(2039e9, 312e12),
    "NVIDIA B200": Peaks(8000e9, 2250e12),
    "NVIDIA H100 80GB HBM3": Peaks(3350e9, 989e12),
    "NVIDIA H100 NVL": Peaks(3900e9, 835e12),
    "NVIDIA H100 PCIe": Peaks(2000e9, 756e12),
    "NVIDIA H200": Peaks(4800e9, 989e12),
    "NVIDIA L40S": Peaks(864e9, 362e12),
}
