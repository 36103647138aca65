"""Experiments on a changed past."""
