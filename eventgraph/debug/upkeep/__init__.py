"""Checking a log, and looking after it."""
