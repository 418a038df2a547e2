"""Gives each trial a process, so that it starts with an empty GPU and its host's log stays out of the report."""

import pickle
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from weft_attn.integrations.cli._output import CommandError, plain_console, printable
from weft_attn.integrations.cli._trial import Outcome, Trial

_NOTICE = r"(?:WEFT_VERIFY:|Weft runs a|Weft serves) .*"
_EXCEPTION = r"(?:\w+\.)*\w*(?:Error|Exception): .*"


def run_isolated(trial: Trial) -> Outcome:
    """The log can be followed meanwhile, and is kept if the host fails."""
    console = plain_console(stderr=True)
    with (
        tempfile.NamedTemporaryFile(prefix="weft-compare-", suffix=".pickle") as letter_file,
        tempfile.NamedTemporaryFile(prefix="weft-compare-", suffix=".log", delete=False) as log_file,
    ):
        letter, log = Path(letter_file.name), Path(log_file.name)
        letter.write_bytes(pickle.dumps(trial))
        console.print(f"Running {trial.host} with {printable(trial.backend)}, logging to {log}")
        command = [sys.executable, "-P", "-u", "-m", f"{__package__}._worker", str(letter)]
        status = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=log_file, stderr=log_file).returncode
        result = pickle.loads(letter.read_bytes())

    text = log.read_text(encoding="utf-8", errors="replace")
    for notice in dict.fromkeys(re.findall(_NOTICE, text)):
        console.print(printable(notice))
    if isinstance(result, Trial):
        cause = _cause(text) or f"its process ended with status {status}"
        raise CommandError(f"{trial.host} failed with {trial.backend}: {cause}\nThe whole log is in {log}")
    log.unlink()
    if isinstance(result, CommandError):
        raise result
    return result


def _cause(log: str) -> str | None:
    """The first exception that one of vLLM's own processes logged, or else the one that ended ours."""
    logged = re.findall(rf"\bERROR [^\]\n]*\] ({_EXCEPTION})", log)
    raised = re.findall(rf"^(?:\[rank\d+\]: )?({_EXCEPTION})", log, re.MULTILINE)
    return next(iter(logged + raised[::-1]), None)
