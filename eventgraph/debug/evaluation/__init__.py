"""Trying today's prompt or model on recorded threads."""
