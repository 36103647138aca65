"""The Chat Completions format, as OpenAI and the servers that imitate it speak it."""
