"""Refuses what a model asks of attention and Weft does not know: keywords, and attributes of the layer."""

import dis
import functools
import inspect
from itertools import pairwise
from typing import Any

import torch

from weft_attn.integrations.transformers._warn import warn

# Models hand their callers' keywords on to every layer. None of these changes what attention computes.
_HARMLESS = {
    "said by the mask or the offsets too": """
        allow_is_bidirectional_skip allow_is_causal_skip local_size max_length_k max_length_q seq_idx sliding_window
    """,
    "always so": "deterministic",
    "applied by the layer": """
        cache cache_params istft_cache padding_cache past_key_value past_key_values position_embeddings
        shared_kv_states use_cache use_streaming
    """,
    "for the loss, or from trainers": """
        accum_dtype adapter_names assistant_masks completion_mask ignore_index labels logits_to_keep
        num_items_in_batch num_logits_to_keep seq_lengths shift_labels skip_logits task_ids use_token_scaling
    """,
    "from tokenizers": """
        length offset_mapping overflow_to_sample_mapping prompt_length special_tokens_mask token_type_ids
    """,
    "inputs of another part of the model": """
        cross_attention_mask decoder_attention_mask decoder_input_ids decoder_inputs_embeds decoder_position_ids
        deepstack_visual_embeds do_pooling encoder_attention_mask encoder_hidden_states encoder_outputs
        full_text_row_masked_out_mask input_ids inputs_embeds latents_mask modality num_lookahead_tokens
        per_layer_inputs ple_input_ids query_embeds text_embeds
    """,
    "images, video and sound": """
        grid_thw high_res_pixel_values image_attention_mask image_grid_hw image_grid_thw image_patches
        image_patches_indices image_sizes image_sizes_videos input_features input_features_mask input_values
        input_values_mask interpolate_pos_encoding merge_sizes mm_encoder_outputs mm_token_type_ids
        moe_mm_token_type_ids num_local_patches padding_mask padding_mask_videos patch_attention_mask
        pixel_attention_mask pixel_mask pixel_position_ids pixel_values pixel_values_videos second_per_grid_ts
        spatial_shapes video_grid_thw vision_embeds vision_feature_layer vision_feature_select_strategy
        visual_pos_masks
    """,
}
_OUTPUT_FLAGS = ("output_", "return_")
# What eager attention may read of its layer: its mode, and sizes that the tensors have too.
_PLAIN_ATTRIBUTES = {"training", "is_causal", "layer_idx", "head_dim", "num_heads", "num_key_value_groups"}

_ignored = {name for names in _HARMLESS.values() for name in names.split()}


def ignore_arguments(*names: str) -> None:
    """Declare that keywords of these names, or attributes of a layer, do not change what attention computes."""
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"ignore_arguments takes each name as a string of its own; got {name!r}")
        if not name.isidentifier():
            raise ValueError(f"{name!r} is not the name of a keyword or an attribute")
    _ignored.update(names)


def check_keywords(caller: str, keywords: dict[str, Any]) -> None:
    """`keywords` are those that Weft does not read."""
    for name, value in keywords.items():
        if value is None or _is_ignored(name):
            continue
        if not (isinstance(value, bool) and name.startswith(_OUTPUT_FLAGS)):
            raise _unknown(f"{caller} passed", name)
        if value and name == "output_attentions":
            warn("Weft returns no attention weights: output_attentions needs 'eager'.")


def check_attributes(layer: torch.nn.Module, sinks: object, scaling: object) -> None:
    """A model's eager attention defines its result, so what that reads of the layer must be in the call too."""
    for name in _eager_reads(type(layer)):
        passed = sinks if name == "sinks" else scaling if name == "scaling" else None
        if passed is None and getattr(layer, name, None) is not None and not _is_ignored(name):
            raise _unknown(f"The eager attention of {type(layer).__name__} reads the layer's", name)


def _unknown(source: str, name: str) -> NotImplementedError:
    return NotImplementedError(
        f"{source} `{name}`, which attn_implementation='weft' does not know. If it changes what attention computes, "
        f"use 'eager'. If not, call weft_attn.integrations.transformers.ignore_arguments({name!r})"
    )


@torch.compiler.assume_constant_result
def _is_ignored(name: str) -> bool:
    return name in _ignored


@torch.compiler.assume_constant_result
def _eager_reads(layer: type) -> tuple[str, ...]:
    return _find_eager_reads(layer)


@functools.cache
def _find_eager_reads(layer: type) -> tuple[str, ...]:
    """The attributes, beyond the plain ones, that the eager functions named in the layer's methods read."""
    names: set[str] = set()
    for _, member in inspect.getmembers(layer, inspect.isfunction):
        method = inspect.unwrap(member)
        for name in method.__code__.co_names if inspect.isfunction(method) else ():
            if "eager_attention" in name and inspect.isfunction(eager := inspect.unwrap(method.__globals__.get(name))):
                names |= _reads_of_first_argument(eager)
    return tuple(sorted(names - _PLAIN_ATTRIBUTES))


def _reads_of_first_argument(function: Any) -> set[str]:
    """As `module.name` or `getattr(module, "name")`. From Python 3.13 on, one instruction may load two variables."""
    module = function.__code__.co_varnames[:1]
    return {
        read.argval
        for load, read in pairwise(each for each in dis.get_instructions(function) if each.opname != "EXTENDED_ARG")
        if ("LOAD_FAST" in load.opname or load.opname == "LOAD_DEREF")
        and (load.argval[-1:] if isinstance(load.argval, tuple) else (load.argval,)) == module
        and read.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_CONST")
        and isinstance(read.argval, str)
    }
