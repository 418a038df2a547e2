"""Files of prompts, as people save them."""

import pytest

from weft_attn.integrations._errors import CommandError
from weft_attn.integrations.cli._compare.prompts import read_prompts


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("name", "text", "prompts"),
    [
        ("p.txt", "café au lait \n\n [1, 2]\n", ["café au lait", "[1, 2]"]),
        ("P.JSONL", '"a\\nb"\n\n [1, 2] \n{"prompt": "é", "id": 3}', ["a\nb", [1, 2], "é"]),
    ],
)
def test_line_ends_marks_and_spaces_do_not_matter(name, text, prompts, encoding, newline, tmp_path):
    (tmp_path / name).write_text(text, encoding=encoding, newline=newline)
    assert read_prompts(tmp_path / name) == prompts


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("absent.txt", None, "cannot read .*absent.txt: No such file"),
        ("p.txt", b" \n", "holds no prompts"),
        ("p.txt", "hello".encode("utf-16"), "is not UTF-8"),
        ("p.jsonl", b'"a"\n\nbare words', "line 3 of .* is not JSON"),
        ("p.json", b'[\n"a"\n]', "line 1 of .* is not JSON by itself"),
        ("p.jsonl", b'{"text": "a"}', 'line 1 of .* must be .* "prompt"'),
        pytest.param("p.jsonl", b"[" * 200_000, "line 1 of .* is not JSON", id="nested"),
        ("p.jsonl", b"[1, 2.5]", "line 1 of .* must be"),
    ],
)
def test_a_bad_file(name, content, message, tmp_path):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(CommandError, match=message):
        read_prompts(tmp_path / name)
