"""A program written against a release keeps working in every later one."""

import pytest

from tests.surface import breaks, current, listed


def test_nothing_that_is_listed_has_gone():
    assert list(breaks(listed(), current())) == []


def test_nothing_becomes_public_unlisted():
    assert current() == listed(), "If it is meant to be public for good: python -m tests.surface"


@pytest.mark.parametrize(
    ("after", "is_break"),
    [
        ("a b= * c=", False),
        ("a= b= d= * c= e=", False),
        ("a b= c=", False),
        ("a b= *", True),
        ("a b * c=", True),
        ("a * b= c=", True),
        ("a d= b= * c=", True),
        ("a b= * c= d", True),
        (None, True),
    ],
)
def test_what_counts_as_a_break(after, is_break):
    new = {"f": after.split()} if after else {}
    assert any(breaks({"f": ["a", "b=", "*", "c="]}, new)) == is_break
