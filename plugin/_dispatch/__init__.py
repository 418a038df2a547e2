"""From checked arguments to launches."""
