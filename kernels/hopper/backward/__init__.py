"""The backward pass on Hopper. Every gradient is summed in a fixed order, so its bits repeat."""
