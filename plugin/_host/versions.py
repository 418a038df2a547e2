"""The releases of installed packages."""

import functools
from importlib import metadata


@functools.cache
def installed_version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:  # also ROCm's Triton, which has another name
        return None
