"""The backend's name, and the vLLM releases that it serves. This imports no vLLM."""

import re

from weft_attn._host.settings import flag

NAME = "WEFT"
OLDEST, NEWEST = (0, 35), (0, 36)


def refusal(version: str) -> str | None:
    """Why Weft will not run on this vLLM, or None if it will."""
    found = re.match(r"(\d+)\.(\d+)", version)  # a source tree without tags calls itself "dev"
    release = (int(found[1]), int(found[2])) if found else None
    if release is not None and OLDEST <= release <= NEWEST:
        return None

    oldest, newest = ("{}.{}".format(*end) for end in (OLDEST, NEWEST))
    problem = (
        f"The WEFT attention backend supports vLLM {oldest} to {newest}, but this is vLLM {version}. "
        f"Install 'vllm=={newest}.*'"
    )
    if release is not None and release < OLDEST:
        return f"{problem}."
    try:
        allowed = flag("WEFT_ALLOW_UNTESTED", False)
    except ValueError as error:  # a mistyped setting must not stop a server that uses another backend
        return str(error)
    return None if allowed else f"{problem}, or set WEFT_ALLOW_UNTESTED=1 to try this one."
