"""The public functions and Plan."""
