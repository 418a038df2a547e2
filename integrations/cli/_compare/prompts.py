"""The prompts that `compare` runs: the user's file, or a text of our own."""

import json
import random
from pathlib import Path

from weft_attn.integrations._errors import CommandError

Prompt = str | list[int]

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_JSON_FORMS = 'a string, a list of token ids, or an object with either as its "prompt"'


def read_prompts(path: Path) -> list[Prompt]:
    """One prompt from each line that is not blank."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise CommandError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise CommandError(f"{path} is not UTF-8 text: save it in that encoding") from error
    lines = {number: line.strip() for number, line in enumerate(text.split("\n"), 1) if line.strip()}
    if not lines:
        raise CommandError(f"{path} holds no prompts")
    if path.suffix.lower() not in _JSON_SUFFIXES:
        return list(lines.values())
    return [_parse(line, f"line {number} of {path}") for number, line in lines.items()]


def _parse(line: str, place: str) -> Prompt:
    try:
        value = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise CommandError(f"{place} is not JSON by itself. Each line must be {_JSON_FORMS}") from error
    prompt = value.get("prompt") if isinstance(value, dict) else value
    if isinstance(prompt, str) or (isinstance(prompt, list) and all(type(token) is int for token in prompt)):
        return prompt
    raise CommandError(f"{place} must be {_JSON_FORMS}")


def logbook(entries: int) -> str:
    """A text as long as needed, always the same. It quotes its earlier lines, so predicting it takes distant keys."""
    draw = random.Random(0)
    skippers = "Ada", "Bruno", "Chiara", "Dev", "Esther", "Farid", "Greta", "Hugo"
    cargoes = "figs", "rope", "salt", "lamp oil", "wool", "tea", "slate", "paper"
    ports = "Bergen", "Cadiz", "Dover", "Genoa", "Lisbon", "Riga"
    lines, voyages = ["This is the harbour master's logbook. It says who sailed on each day, and with what."], []
    for day in range(1, entries + 1):
        skipper, crates, cargo, port = map(draw.choice, (skippers, range(2, 99), cargoes, ports))
        voyages.append(f"On day {day}, {skipper} took {crates} crates of {cargo} to {port}.")
        lines.append(voyages[-1] if day % 3 else f"{voyages[-1]} A clerk checked an entry: {draw.choice(voyages)}")
    return "\n".join(lines)


def quote(prompt: list[int], start: float, length: int) -> list[int]:
    """The passage at `start`, from 0 to 1. A model predicts it from the prompt's keys there, so their loss shows."""
    return [prompt[(int(start * len(prompt)) + offset) % len(prompt)] for offset in range(length)]
