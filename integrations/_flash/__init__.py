"""What FlashAttention's versions 2 and 3 share: the translation of their calls to Weft's."""
