"""Gives a framework a process of its own, so that it starts with an empty GPU and its log stays out of the report."""

import os
import pickle
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from weft_attn.integrations._errors import CommandError
from weft_attn.integrations.cli._output import plain_console, printable

T = TypeVar("T")

_NOTICE = r"(?:WEFT_VERIFY:|Weft runs a|Weft serves|Some attention layers bypass) .*"
_EXCEPTION = r"(?:\w+\.)*\w*(?:Error|Exception): .*"
# Waits for the end of its input, and ends its process group. The second lets the members remove their shared memory.
_GUARD = "trap '' TERM; read _; kill -TERM 0; sleep 1; kill -KILL 0"


def run_isolated(job: Callable[[], T], title: str, **environment: str) -> T:
    """Pickle `job`, and return its result. The log can be followed meanwhile, and is kept if the job crashes."""
    console = plain_console(stderr=True)
    with (
        tempfile.TemporaryFile() as job_file,
        tempfile.NamedTemporaryFile(prefix="weft-attn-", suffix=".log", delete=False) as log_file,
        _guarded_group() as group,
    ):
        log = Path(log_file.name)
        pickle.dump(job, job_file)
        job_file.seek(0)
        console.print(printable(f"Running {title}, logging to {log}"))
        status = subprocess.run(
            [sys.executable, "-P", "-u", "-m", __name__, str(job_file.fileno())],
            stdin=subprocess.DEVNULL,
            stdout=log_file,
            stderr=log_file,
            env=os.environ | environment,
            pass_fds=[job_file.fileno()],
            process_group=group,
        ).returncode
        job_file.seek(0)
        result = pickle.load(job_file)

    text = log.read_text(encoding="utf-8", errors="replace")
    for notice in dict.fromkeys(re.findall(_NOTICE, text)):
        console.print(printable(notice))
    if callable(result):
        cause = _cause(text) or f"its process ended with status {status}"
        raise CommandError(f"{title} failed: {cause}\nThe whole log is in {log}")
    log.unlink()
    if isinstance(result, CommandError):
        raise result
    return result


@contextmanager
def _guarded_group() -> Iterator[int]:
    """A process group that ends with the block or with this process, even by SIGKILL: either closes the pipe."""
    with subprocess.Popen(["/bin/sh", "-c", _GUARD], stdin=subprocess.PIPE, process_group=0) as guard:
        yield guard.pid


def _cause(log: str) -> str | None:
    """The first exception that one of vLLM's own processes logged, or else the one that ended ours."""
    logged = re.findall(rf"\bERROR [^\]\n]*\] ({_EXCEPTION})", log)
    raised = re.findall(rf"^(?:\[rank\d+\]: )?({_EXCEPTION})", log, re.MULTILINE)
    return next(iter(logged + raised[::-1]), None)


if __name__ == "__main__":  # the job's process, which replaces the job in its file with the result
    with open(int(sys.argv.pop()), "r+b") as job_file:
        try:
            result = pickle.load(job_file)()
        except CommandError as refusal:
            result = refusal
        reply = pickle.dumps(result)
        job_file.seek(0)
        job_file.write(reply)
