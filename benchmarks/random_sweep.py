"""Times Weft beside the best installed peer at seeded random points, and prints the worst of them.

A point follows from the seed and its number alone, so `--seed` and `--only` bring it back.
"""

import argparse
import json
import math
import random
import secrets
import sys
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import torch

from weft_attn.integrations._errors import CommandError
from weft_attn.integrations.cli._bench import implementations
from weft_attn.integrations.cli._bench.command import measure
from weft_attn.integrations.cli._bench.report import TITLES, Report, Row
from weft_attn.integrations.cli._bench.saved import to_json
from weft_attn.integrations.cli._bench.workload import Lengths, Workload
from weft_attn.integrations.cli._preflight import check_settings

T = TypeVar("T")

LATENT = 576, 512
# Each choice with its weight, which favours what is served most.
HEAD_SIZES = {(64, 64): 3, (72, 72): 1, (80, 80): 1, (96, 96): 1, (128, 128): 8, (192, 128): 1, (256, 256): 3}
HEAD_SIZES |= {(512, 512): 1, LATENT: 3}
KV_HEADS = {1: 2, 2: 2, 4: 3, 8: 4, 16: 1}
GROUPS = {1: 2, 2: 2, 3: 1, 4: 4, 5: 1, 6: 1, 7: 1, 8: 4, 12: 1, 16: 2}
LATENT_HEADS = {8: 1, 16: 3, 32: 2, 64: 2, 128: 2}
DTYPES = {"bfloat16": 5, "float16": 2, "fp8": 3}
PAGE_SIZES = {16: 4, 32: 1, 64: 3, 128: 1, 256: 1}

MAX_HEADS, MAX_KEYS, MAX_FLOPS, MAX_BYTES = 128, 128 * 1024, 3e12, 3e9  # a call then takes a few milliseconds


def pick(rng: random.Random, weights: dict[T, int]) -> T:
    return rng.choices(list(weights), list(weights.values()))[0]


def log_uniform(rng: random.Random, low: int, high: int) -> int:
    return round(low * (high / low) ** rng.random())


def ragged(rng: random.Random, requests: int, median: int) -> list[int]:
    """Lengths that are all equal, close to each other, or log-normal with a long tail."""
    spread = rng.choice((0.0, 0.3, 1.0))
    return [min(MAX_KEYS, math.ceil(median * rng.lognormvariate(0, spread))) for _ in range(requests)]


def with_contexts(rng: random.Random, queries: list[int]) -> Lengths:
    contexts = ragged(rng, len(queries), log_uniform(rng, 128, MAX_KEYS))
    return [(new, new + context) for new, context in zip(queries, contexts, strict=True)]


def decodes(rng: random.Random) -> Lengths:
    return with_contexts(rng, [1] * log_uniform(rng, 1, 512))


def drafts(rng: random.Random) -> Lengths:
    return with_contexts(rng, [log_uniform(rng, 2, 16)] * log_uniform(rng, 1, 128))


def turns(rng: random.Random) -> Lengths:
    return with_contexts(rng, ragged(rng, log_uniform(rng, 1, 32), log_uniform(rng, 16, 512)))


def chunks(rng: random.Random) -> Lengths:
    return with_contexts(rng, ragged(rng, log_uniform(rng, 1, 4), log_uniform(rng, 256, 8192)))


def prompts(rng: random.Random) -> Lengths:
    return [(length, length) for length in ragged(rng, log_uniform(rng, 1, 64), log_uniform(rng, 64, 16384))]


def mixed(rng: random.Random) -> Lengths:
    return [*decodes(rng), *rng.choice((turns, chunks, prompts))(rng)]


MIXES = {decodes: 6, drafts: 3, turns: 3, chunks: 2, prompts: 3, mixed: 3}
LATENT_MIXES = {mix: MIXES[mix] for mix in (decodes, drafts)}  # servers prefill MLA on its heads of 192/128


def point(seed: int, number: int) -> tuple[str, Workload]:
    """A name and its workload. Only the lengths are drawn again to fit, so that large shapes keep their share."""
    rng = random.Random(f"{seed} {number}")
    (head_dim, value_dim), dtype = pick(rng, HEAD_SIZES), pick(rng, DTYPES)
    mla = (head_dim, value_dim) == LATENT
    kv_heads = 1 if mla else pick(rng, KV_HEADS)
    groups = {group: weight for group, weight in GROUPS.items() if group * kv_heads <= MAX_HEADS}
    shape = Workload(
        heads=kv_heads * pick(rng, LATENT_HEADS if mla else groups), kv_heads=kv_heads, head_dim=head_dim,
        value_dim=value_dim, mla=mla, dtype=torch.float16 if dtype == "float16" else torch.bfloat16, fp8=dtype == "fp8",
        page_size=pick(rng, PAGE_SIZES),
    )  # fmt: skip
    mix = pick(rng, LATENT_MIXES if mla else MIXES)
    work = replace(shape, lengths=mix(rng))
    while work.bytes > MAX_BYTES or work.flops > MAX_FLOPS:
        work = replace(shape, lengths=mix(rng))
    size = head_dim if head_dim == value_dim else f"{head_dim}/{value_dim}"
    return (
        f"#{number} {mix.__name__}: {len(work.lengths)} x up to {work.max_queries} queries on {work.max_keys} keys, "
        f"{work.heads} heads of {size} on {kv_heads} KV, {dtype}, page {work.page_size}"
    ), work


def print_worst(report: Report, count: int) -> None:
    compared = sorted((row for row in report.rows if row.speed_up), key=lambda row: row.speed_up)
    print("| Point | Weft, µs | Best peer | Its time | Speed-up |\n|---|--:|---|--:|--:|")
    for row in compared[:count]:
        ours, theirs = row.times["weft"], row.times[row.best_peer]
        print(f"| {row.name} | {ours:.1f} | {TITLES[row.best_peer]} | {theirs:.1f} | {row.speed_up:.2f} |")
    if mean := report.geometric_means.get("best"):
        print(f"\nThe geometric mean is {mean.speed_up:.2f}, over {mean.rows} of {len(report.rows)} points.")
    for row in report.rows:
        if not row.speed_up:
            print(f"No speed-up for {row.name}: {why_none(row)}")


def why_none(row: Row) -> str:
    if row.skipped:
        return f"it {row.skipped}"
    ours = row.results["weft"]
    return "no peer ran" if ours.status == "ok" else f"Weft's result is '{ours.status}': {ours.reason}"


def sweep(seed: int, numbers: list[int], peers: list[str]) -> Report:
    check_settings()
    print(f"Seed {seed}", file=sys.stderr)  # a run that crashes can then be repeated
    report = measure("speed", dict(point(seed, number) for number in numbers), [*peers, "weft"])
    print(f"Seed {seed}, on {report.device}")
    for name, reason in report.absent.items():
        print(f"{TITLES[name]} did not run: {reason}")
    return report


def main(words: list[str]) -> int:
    peers = [name for name in implementations.IMPLEMENTATIONS if name != "weft"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6), help="by default, a fresh one")
    parser.add_argument("--points", type=int, default=200)
    parser.add_argument("--only", type=int, nargs="+", metavar="NUMBER", help="these points alone")
    parser.add_argument("--peers", type=str.lower, nargs="*", choices=peers, default=peers)
    parser.add_argument("--worst", type=int, default=20, help="how many points to print")
    parser.add_argument("--json", type=Path, metavar="FILE", help="keep every point, for `weft-attn bench --from`")
    arguments = parser.parse_args(words)
    if min(arguments.points, arguments.worst) < 1:
        parser.error("--points and --worst must be at least 1")
    if arguments.json and not arguments.json.parent.is_dir():
        parser.error(f"there is no folder {arguments.json.parent}")
    try:
        report = sweep(arguments.seed, arguments.only or list(range(arguments.points)), arguments.peers)
    except CommandError as error:
        parser.error(str(error))
    print_worst(report, arguments.worst)
    if arguments.json:
        arguments.json.write_text(json.dumps(to_json(report)))
    return 0 if report.passed else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
