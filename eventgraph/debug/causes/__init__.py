"""Proving the cause of a failure, by running its task again in memory with other values."""
