"""The warp-specialised prefill kernel."""
