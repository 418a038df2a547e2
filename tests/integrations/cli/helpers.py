"""Models and faults for the commands' tests."""

import tokenizers
import torch
from transformers import AutoConfig, PreTrainedTokenizerFast

from weft_attn._dispatch import problems

from ..transformers.tiny_models import VOCAB, build


def save_model(folder, family="llama", chat_template=None, **sizes):
    """A model whose every word looks like console markup."""
    words = ["<pad>", "<s>", "</s>", *(f"[/w{index}]" for index in range(3, VOCAB))]
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(words)}, words[-1]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", eos_token="</s>")
    tokenizer.chat_template = chat_template
    tokenizer.save_pretrained(folder)
    build(family, "eager", **sizes).save_pretrained(folder)
    return str(folder)


def save_config(folder, family, **sizes):
    config = AutoConfig.for_model(family, **sizes)
    config.dtype = config.dtype or torch.bfloat16
    config.save_pretrained(folder)
    return str(folder)


def break_kernels(monkeypatch, when):
    """The kernels get twice the scale, in the launches for which `when(problem)` holds."""
    describe = problems.attention

    def skewed(*arguments):
        problem = describe(*arguments)
        scoring, factor = problem.scoring, 2 if when(problem) else 1
        return problem._replace(scoring=scoring._replace(scale=scoring.scale * factor, unit=scoring.unit * factor))

    monkeypatch.setattr(problems, "attention", skewed)
