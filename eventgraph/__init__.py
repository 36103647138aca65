"""Durable agent workflows on an append-only SQLite log."""
