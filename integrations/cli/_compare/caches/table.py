"""Shows the caches side by side."""

from rich.table import Table

from weft_attn.integrations.cli._compare.caches.outcome import Load
from weft_attn.integrations.cli._compare.caches.result import Cache, Loss
from weft_attn.integrations.cli._compare.trial import Trial
from weft_attn.integrations.cli._output import figures_table, plain_console, plural, printable

_WIDTH = 120  # a narrow terminal then wraps the lines, where rich would cut the figures short


def show(
    trial: Trial, load: Load, baseline: Cache, noise: dict[str, Loss], caches: list[Cache], tolerance: float | None
) -> None:
    console = plain_console()
    console.width = max(console.width, _WIDTH)
    console.print(f"{printable(trial.model)} in vLLM on Weft, against a {baseline.kv_cache_dtype} cache")
    console.print(_loss_table(baseline, noise, caches))
    console.print(_performance_table(baseline, caches))
    console.print(
        f"The speeds are of {plural(load.requests, 'request')} at once, each of {load.prompt_tokens:,} tokens."
    )
    if not all(cache.decode_tokens_per_second for cache in (baseline, *caches)):
        console.print("A speed is missing where the requests never all decoded at once: lower --max-num-seqs.")
    if trial.device == "cpu":
        console.print("With no GPU in use, Weft ran under Triton's interpreter: its speeds say nothing of a GPU's.")
    for cache in caches:
        name = cache.kv_cache_dtype
        if cache.unquantized_layers:
            layers = ", ".join(sorted(cache.unquantized_layers, key=lambda layer: (len(layer), layer)))
            console.print(f"Under {name}, vLLM leaves these layers unquantised: {printable(layers)}.")
        if not cache.passes(None):
            console.print(f"{name} gives log-probabilities that are not finite.", style="bold red")
        elif tolerance is not None:
            side, colour = ("within", "green") if cache.passes(tolerance) else ("past", "red")
            console.print(f"{name} is {side} the tolerance of {tolerance:g} nats.", style=f"bold {colour}")


def _loss_table(baseline: Cache, noise: dict[str, Loss], caches: list[Cache]) -> Table:
    table = figures_table(["Text", "Cache"], ["Perplexity", "Change", "Mean error\nin nats", "Largest\nerror"])
    for text, own in baseline.loss.items():
        table.add_row(f"{text}, {own.tokens:,} tokens", baseline.kv_cache_dtype, f"{own.perplexity:,.3f}")
        rows = {"rounding alone": noise[text]} | {cache.kv_cache_dtype: cache.loss[text] for cache in caches}
        for name, loss in rows.items():
            change = f"{loss.perplexity_change:+.2%} ± {loss.standard_error:.2%}"
            errors = f"{loss.mean_error:.3g}", f"{loss.max_error:.3g}"
            table.add_row("", name, f"{loss.perplexity:,.3f}", change, *errors)
        table.add_section()
    return table


def _performance_table(baseline: Cache, caches: list[Cache]) -> Table:
    headers = "Tokens held", "Ratio", "Prefill,\ntokens/s", "Ratio", "Decode,\ntokens/s", "Ratio"
    table = figures_table(["Cache"], headers)
    for cache in baseline, *caches:
        cells = []
        for old, new in zip(_figures(baseline), _figures(cache), strict=True):
            cells.append(f"{new:,.{0 if new >= 100 else 2}f}" if new else "")
            cells.append(f"{new / old:.2f}" if old and new and cache is not baseline else "")
        table.add_row(cache.kv_cache_dtype, *cells)
    return table


def _figures(cache: Cache) -> tuple[float | None, ...]:
    return cache.cache_tokens, cache.prefill_tokens_per_second, cache.decode_tokens_per_second
