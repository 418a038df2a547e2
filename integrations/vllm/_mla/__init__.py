"""The builder, the impl and the prefill backend of MLA layers."""
