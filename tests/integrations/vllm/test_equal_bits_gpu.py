"""Under WEFT_BATCH_INVARIANT, a token's attention has the same bits on every route through vLLM and transformers.

A token's q, k and v are its row of a table, so both hosts' layers get equal inputs whatever their batch.
"""

import random
from itertools import accumulate

import pytest
import torch

pytest.importorskip("vllm")

import transformers
from torch.nn.utils.rnn import pad_sequence

import weft_attn.integrations.transformers

from . import runner as harness
from .runner import DEVICE, SCALE, Runner, configured, make_layer

HEADS, KV_HEADS, VOCABULARY, DTYPE = 8, 2, 1024, torch.bfloat16
SEGMENT, ROLLOUTS, STEPS = 2048, 24, 8  # so many rollouts save enough for the planner to share their prompt
LONGEST = 2 * SEGMENT + 256

pytestmark = pytest.mark.hopper


def draw_sequences(draw):
    """Others of any length; then rollouts of one prompt, the first of which ends just past a segment's border."""

    def tokens(count):
        return draw.choices(range(3, VOCABULARY), k=count)

    others = [tokens(draw.randint(*bounds)) for bounds in [(STEPS + 1, 64), (65, LONGEST // 4), (2 * SEGMENT, LONGEST)]]
    prompt = tokens(SEGMENT - draw.randint(STEPS, 40))
    lengths = [SEGMENT - len(prompt) + STEPS // 2, *(draw.randint(STEPS, 100) for _ in range(ROLLOUTS - 1))]
    return others + [prompt + tokens(length) for length in lengths], len(prompt)


class Rollouts(Runner):
    """vLLM's layer, on the tokens of given sequences."""

    def __init__(self, config, layer, table, page):
        super().__init__(config, layer, page=page)
        self.rows = table

    def draw(self, tokens):
        q, k, v = self.rows[next(self.sequences)[:tokens]].split([HEADS, KV_HEADS, KV_HEADS], 1)
        return (q, k, v), torch.cat([k, v], -1).view(torch.uint8)

    def attend(self, sequences, spans, shared=0, check=False):
        """The output of each sequence's tokens from a start up to an end. All use the first one's `shared` keys."""
        self.sequences = iter(sequences)
        batch = self.prepare([(end - start, end) for start, end in spans])
        self.table[1 : len(spans), : shared // self.page] = self.table[0, : shared // self.page]
        metadata = self.builder.build(0, batch.common)
        if check:
            self.check(batch, metadata)
        lengths = [end - start for start, end in spans]
        return self.forward(self.layers[0], batch, metadata)[: sum(lengths)].flatten(1).split(lengths)


class Policy:
    """A transformers model of one layer, in which nothing but attention rounds on the way to its output."""

    def __init__(self, table, window, sinks):
        dim = table.shape[2]
        experts = {"num_local_experts": 1, "num_experts_per_tok": 1}
        experts["layer_types"] = ["full_attention" if window is None else "sliding_attention"]
        config = transformers.AutoConfig.for_model(
            "mistral" if sinks is None else "gpt_oss", vocab_size=VOCABULARY, hidden_size=table[0].numel(),
            intermediate_size=16, num_hidden_layers=1, num_attention_heads=HEADS, num_key_value_heads=KV_HEADS,
            head_dim=dim, sliding_window=window, pad_token_id=0, eos_token_id=2, **({} if sinks is None else experts),
        )  # fmt: skip
        self.model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="weft", dtype=DTYPE)
        body = self.model.to(DEVICE).model
        layer, attention = body.layers[0], body.layers[0].self_attn
        body.embed_tokens.weight.data = table.flatten(1)
        body.rotary_emb.register_forward_hook(lambda _, __, out: (torch.ones_like(out[0]), torch.zeros_like(out[1])))
        layer.input_layernorm = torch.nn.Identity()
        layer.mlp.forward = lambda states: states if sinks is None else (states, None)
        widths = [HEADS * dim, KV_HEADS * dim, KV_HEADS * dim]
        for part, projection in enumerate([attention.q_proj, attention.k_proj, attention.v_proj]):
            projection.forward = lambda states, part=part: states.split(widths, -1)[part].contiguous()
        attention.scaling = SCALE
        if sinks is not None:
            attention.sinks.data = sinks
        self.outputs = []
        attention.o_proj.register_forward_pre_hook(lambda _, inputs: self.outputs.append(inputs[0].detach()))

    def train(self, **inputs):
        self.model.train().model(**inputs | {"use_cache": False})
        return self.outputs.pop()

    def generate(self, sequences, cache):
        """The output of each sequence's tokens, of which the last `STEPS` are decoded."""
        ids = padded(sequences, "left")
        forced = torch.nn.functional.pad(ids, (0, 1), value=3).tolist()
        self.model.eval().generate(
            ids[:, :-STEPS], attention_mask=ids[:, :-STEPS] > 0, max_new_tokens=STEPS + 1, do_sample=False,
            prefix_allowed_tokens_fn=lambda row, seen: [forced[row][len(seen)]], cache_implementation=cache,
            disable_compile=True,
        )  # fmt: skip
        steps, self.outputs = self.outputs, []
        return torch.cat(steps, 1)[ids > 0].split(list(map(len, sequences)))


def padded(sequences, side):
    return pad_sequence([torch.tensor(ids, device=DEVICE) for ids in sequences], batch_first=True, padding_side=side)


def vllm_routes(engine, sequences, prompt, draw):
    """Each route's name, sequences, their first tokens that it computes, and its output."""
    everyone, rollouts = range(len(sequences)), range(len(sequences) - ROLLOUTS, len(sequences))

    def step(name, numbers, count, shared=0, end=len):
        ends = [end(sequences[number]) for number in numbers]
        spans = [(max(0, end - count()), end) for end in ends]
        outputs = engine.attend([sequences[number] for number in numbers], spans, shared)
        return f"vLLM, pages of {engine.page}: {name}", numbers, [start for start, _ in spans], outputs

    def anywhere(ids):
        return draw.randint(1, len(ids))

    yield step("prefills together", everyone[:4], lambda: LONGEST)
    yield step("a decode alone", [2], lambda: 1)
    yield step("decodes of rollouts that share pages", rollouts, lambda: 1, prompt)
    yield step("drafts of rollouts that share pages", rollouts, lambda: draw.randint(1, STEPS), prompt)
    for _ in range(3):
        shuffled = draw.sample(everyone, len(everyone))
        yield step("decodes", shuffled, lambda: 1, end=anywhere)
        yield step("chunks beside decodes", shuffled, lambda: draw.choice([1, 4, draw.randint(17, 300)]), end=anywhere)


def transformers_routes(policy, sequences, draw):
    numbers = draw.sample(range(5), 5)
    few = [sequences[number] for number in numbers]
    lengths = list(map(len, few))

    def route(name, outputs, numbers=numbers):
        return f"transformers: {name}", numbers, [0] * len(numbers), outputs

    row = torch.tensor([[token for ids in few for token in ids]], device=DEVICE)
    packed = {"input_ids": row, "position_ids": torch.cat([torch.arange(n, device=DEVICE) for n in lengths])[None]}
    offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=DEVICE)
    yield route("alone", [policy.train(input_ids=padded([ids], "left"))[0] for ids in few])
    yield route("packed by positions", policy.train(**packed)[0].split(lengths))
    by_offsets = policy.train(**packed, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets)
    yield route("packed by offsets", by_offsets[0].split(lengths))
    for side in "left", "right":
        ids = padded(few, side)
        yield route(
            f"padded on the {side}", policy.train(input_ids=ids, attention_mask=ids > 0)[ids > 0].split(lengths)
        )
    tree = weft_attn.PrefixTree(sequences, DEVICE)
    yield route("a tree", tree.unpack(policy.train(**tree.model_inputs())[0]), range(len(sequences)))
    for cache in "dynamic", "static":
        yield route(f"generate with a {cache} cache", policy.generate(few, cache))


@pytest.mark.parametrize(
    ("dim", "window", "has_sinks"), [(64, 128, True), (128, None, False), (128, 2100, True), (256, 700, True)]
)
def test_every_route_gives_the_bits_of_a_prefill_alone(dim, window, has_sinks, tmp_path, monkeypatch):
    monkeypatch.setenv("WEFT_BATCH_INVARIANT", "1")
    for name, value in {"REQUESTS": ROLLOUTS + 8, "TOKENS": 3 * LONGEST, "LONGEST": LONGEST}.items():
        monkeypatch.setattr(harness, name, value)
    differing = []
    with configured(tmp_path, dtype=str(DTYPE).removeprefix("torch.")) as config:
        table = torch.randn(VOCABULARY, HEADS + 2 * KV_HEADS, dim, device=DEVICE).to(DTYPE)
        table[:, :HEADS] *= dim**-0.5 / SCALE  # scores of about 1, so that every tile has a say
        sinks = torch.randn(HEADS, device=DEVICE).to(DTYPE) + 3 if has_sinks else None
        options = {"per_layer_sliding_window": window, "sinks": sinks}
        options = {name: value for name, value in options.items() if value is not None}
        layer, policy = make_layer(dtype=DTYPE, heads=(HEADS, KV_HEADS, dim), **options), Policy(table, window, sinks)
        for page in 16, 128:
            draw = random.Random(dim + page)
            sequences, prompt = draw_sequences(draw)
            engine = Rollouts(config, layer, table, page)
            alone = [engine.attend([ids], [(0, len(ids))], check=n < 4)[0].clone() for n, ids in enumerate(sequences)]
            routes = *vllm_routes(engine, sequences, prompt, draw), *transformers_routes(policy, sequences, draw)
            for name, *results in routes:
                for number, start, output in zip(*results, strict=True):
                    assert len(output) > 0
                    if len(rows := (output != alone[number][start : start + len(output)]).any(1).nonzero()):
                        differing.append(f"{name}: {len(rows)} tokens of sequence {number}, from {start + rows[0, 0]}")
    assert not differing, "\n".join(differing)
