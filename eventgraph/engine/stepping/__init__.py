"""A run, from its claim down to one call of a node. Nothing here waits: a driver does."""
