"""All that integrations may use beside the public names. Only `settings` and `metrics` load without torch."""
