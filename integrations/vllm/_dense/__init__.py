"""The builder and the impl of every layer but MLA."""
