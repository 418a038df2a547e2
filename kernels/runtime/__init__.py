"""Launching a kernel, and timing it on the device."""
