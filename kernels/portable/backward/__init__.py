"""The backward pass. Every gradient is summed by one program in a fixed order, so its bits repeat."""
