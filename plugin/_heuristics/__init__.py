"""Which kernel runs a shape on a chip, and in what tiles. All of it is pure: nothing is searched or launched."""
