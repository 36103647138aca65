"""Threads out of a log and back in: export files, flat tables and traces."""
