"""All that integrations may use beside the public names. Only `settings`, `metrics` and `versions` need no torch."""
