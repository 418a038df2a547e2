"""The steps of attention on one tile, from which every kernel is built."""
