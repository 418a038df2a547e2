"""Importing this module makes `attn_implementation="weft"` available in transformers."""

from torch.nn.modules.module import register_module_module_registration_hook
from transformers import AttentionInterface, AttentionMaskInterface

from weft_attn._host.settings import check_settings
from weft_attn.integrations import prometheus
from weft_attn.integrations.transformers._arguments import ignore_arguments
from weft_attn.integrations.transformers._attention import attention_forward
from weft_attn.integrations.transformers._batching.manager import admit_to_continuous_batching
from weft_attn.integrations.transformers._masks.documents import hand_positions_to_masks
from weft_attn.integrations.transformers._masks.make import make_mask
from weft_attn.integrations.transformers._masks.selection import keep_choices_compact
from weft_attn.integrations.transformers._releases import hook_sparse_layer

__all__ = ["ignore_arguments"]

check_settings()
AttentionInterface.register("weft", attention_forward)
AttentionMaskInterface.register("weft", make_mask)
hand_positions_to_masks()
keep_choices_compact()
admit_to_continuous_batching()
register_module_module_registration_hook(hook_sparse_layer)
prometheus.register()
prometheus.start_exporter()
