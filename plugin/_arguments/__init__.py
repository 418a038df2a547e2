"""The options of a call, and the checks of its arguments."""
