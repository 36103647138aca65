"""The Messages format, as Anthropic and the servers that imitate it speak it."""
