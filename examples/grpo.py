"""A few steps of GRPO on Weft, which teach a small model to name a capital and then stop.

Rollouts come from `generate`, and each step trains on one prefix tree, which holds each prompt once.
"""

import argparse
import os
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

import weft_attn
import weft_attn.integrations.transformers

CAPITALS = {"France": "Paris", "Japan": "Tokyo", "the United Kingdom": "London", "Egypt": "Cairo"}
LARGEST_WEIGHT = 2.0  # where importance weights are truncated


class Rollout(NamedTuple):
    prompt: list[int]
    answer: list[int]
    log_probs: Tensor  # of the answer's tokens, when they were sampled


@torch.no_grad()
def roll_out(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, group: int, tokens: int) -> list[Rollout]:
    """`group` answers to each question in turn."""
    chats = [[{"role": "user", "content": f"Tell me about the capital of {country}."}] for country in CAPITALS]
    batch = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_dict=True, return_tensors="pt"
    ).to(model.device)
    output = model.generate(
        **batch, do_sample=True, temperature=1.0, top_k=0, top_p=1.0, num_return_sequences=group,
        max_new_tokens=tokens, eos_token_id=tokenizer.eos_token_id, output_logits=True, return_dict_in_generate=True,
    )  # fmt: skip
    prompts = [ids[real.bool()].tolist() for ids, real in zip(batch.input_ids, batch.attention_mask, strict=True)]
    answers = output.sequences[:, batch.input_ids.shape[1] :]
    log_probs = torch.stack(output.logits, 1).log_softmax(2).gather(2, answers[..., None])[..., 0]
    rollouts = []
    for number, answer in enumerate(answers.tolist()):
        length = answer.index(tokenizer.eos_token_id) + 1 if tokenizer.eos_token_id in answer else len(answer)
        rollouts.append(Rollout(prompts[number // group], answer[:length], log_probs[number, :length]))
    return rollouts


def reward(tokenizer: PreTrainedTokenizerBase, rollout: Rollout, capital: str, tokens: int) -> float:
    return (capital in tokenizer.decode(rollout.answer)) - len(rollout.answer) / tokens


def grpo_loss(model: PreTrainedModel, rollouts: list[Rollout], rewards: Tensor) -> tuple[Tensor, str]:
    """`rewards` are [prompts, group]. With one update for each batch of rollouts, PPO's clipping would never act."""
    tree = weft_attn.PrefixTree([rollout.prompt + rollout.answer for rollout in rollouts], model.device)
    sequences = zip(tree.log_probs(model(**tree.model_inputs()).logits[0]), rollouts, strict=True)
    log_probs = torch.cat([values[-len(rollout.answer) :] for values, rollout in sequences])

    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
    lengths = torch.tensor([len(rollout.answer) for rollout in rollouts])
    by_token = advantages.flatten().repeat_interleave(lengths).to(model.device)
    # Any gap comes from the layers beside attention.
    gap = log_probs.detach() - torch.cat([rollout.log_probs for rollout in rollouts])
    loss = -(gap.exp().clamp(max=LARGEST_WEIGHT) * by_token * log_probs).mean()

    unshared = sum(len(rollout.prompt) + len(rollout.answer) for rollout in rollouts)
    return loss, f"trained on {len(tree.input_ids)} tokens for {unshared}, mean log-prob gap {gap.abs().mean():.1e}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--group", type=int, default=8, help="rollouts of each prompt")
    parser.add_argument("--tokens", type=int, default=48, help="the longest answer")
    arguments = parser.parse_args()
    if arguments.group < 2 or arguments.tokens < 1:
        parser.error("GRPO compares a prompt's answers: --group must be at least 2, and --tokens at least 1")

    os.environ.setdefault("WEFT_BATCH_INVARIANT", "1")
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(arguments.model, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(arguments.model, attn_implementation="weft", dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.to(device).parameters(), lr=1e-5)
    capitals = [capital for capital in CAPITALS.values() for _ in range(arguments.group)]

    for step in range(1, arguments.steps + 1):
        # Autocast's cache would keep the copies of the weights that the rollouts make, which have no gradients.
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda", cache_enabled=False):
            rollouts = roll_out(model, tokenizer, arguments.group, arguments.tokens)
            pairs = zip(rollouts, capitals, strict=True)
            rewards = torch.tensor([reward(tokenizer, *pair, arguments.tokens) for pair in pairs])
            loss, summary = grpo_loss(model, rollouts, rewards.view(len(CAPITALS), -1))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: mean reward {rewards.mean():.3f}, {summary}", flush=True)


if __name__ == "__main__":
    main()
