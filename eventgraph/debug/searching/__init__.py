"""Finding a text in threads."""
