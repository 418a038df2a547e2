"""`weft-attn doctor`: checks the installation, and gives a remedy for each problem."""
