"""The builder and the impl of sparse MLA layers, whose tokens each attend to the keys that an indexer lists."""
