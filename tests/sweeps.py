"""Sweeps of seeds or inputs: `make test` takes a few, and `make test-long` the rest."""

import pytest


def sweep(values, *, first):
    """Parameters for a test, with all but the `first` few marked as long."""
    values = list(values)
    return values[:first] + [pytest.param(each, marks=pytest.mark.long) for each in values[first:]]
