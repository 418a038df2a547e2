"""The command line's own options and mistakes."""

import pytest

from weft_attn.integrations.cli._main import main


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--help"], 0, "demo"),
        (["demo", "--help"], 0, "--prompt"),
        ([], 2, "required: COMMAND"),
        (["train"], 2, "invalid choice"),
        (["serve"], 2, "required: MODEL"),
        (["serve", "m", "--port", "8001"], 2, "transformers' flags go after --"),
        (["demo", "--prompt", " "], 2, "--prompt: must not be empty"),
        (["demo", "--model", ""], 2, "--model: must not be empty"),
        (["demo", "--prompt", "caf\udce9"], 2, "--prompt: is not valid UTF-8"),
        (["doctor", "--help"], 0, "--json"),
        (["doctor", "m", "--enforce-eager"], 2, "vLLM's flags go after --"),
        (["bench", "--", "--enforce-eager"], 2, "unrecognized arguments: --enforce-eager"),
        (["compare", "--help"], 0, "[-- vLLM flags]"),
        (["compare", "m"], 2, "compare needs --against BACKEND, or --kv-cache-dtype"),
        (["compare", "m", "--", "--kv-cache-dtype=fp8"], 2, "or --kv-cache-dtype NAMES before any --"),
        (["compare", "m", "--against=auto", "--kv-cache-dtype=fp8"], 2, "put --kv-cache-dtype after --"),
        (["compare", "m", "--kv-cache-dtype", " ,"], 2, "--kv-cache-dtype: must not be empty"),
        (["compare", "m", "--against=auto", "--enforce-eager"], 2, "vLLM's flags go after --"),
        (["compare", "m", "--against=auto", "--max-tokens=1"], 2, "--max-tokens: must be a whole number from 2"),
        (["compare", "m", "--against=auto", "--tolerance=nan"], 2, "--tolerance: must be a number"),
        (["compare", "m", "--against=auto", "--tolerance=0,1"], 2, "--tolerance: must be a number"),
        (["bench", "--help"], 0, "--chart FILE"),
        (["bench", "--only", "("], 2, "--only: is not a regular expression"),
        (["bench", "--page-size", "0"], 2, "--page-size: must be a whole number from 1"),
        (["bench", "--sweep", "--accuracy"], 2, "not allowed with"),
    ],
)
def test_usage(arguments, status, message, capsys):
    with pytest.raises(SystemExit) as stop:
        main(arguments)
    output = capsys.readouterr()
    assert stop.value.code == status
    assert message in (output.err if status else output.out)
