"""Removing a secret from a log."""

__all__ = ["REDACTED"]

REDACTED = "[REDACTED]"
"""What stands in a stored string where a secret, or a piece of one, stood."""
