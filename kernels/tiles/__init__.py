"""How tensors, tiles and work items are described to kernels."""
