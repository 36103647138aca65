"""A program written against a release keeps working in every later one."""

import re
from pathlib import Path

import pytest

from tests.surface import UNEXPORTED, breaks, current, listed


def test_nothing_that_is_listed_has_gone():
    assert list(breaks(listed(), current())) == []


def test_nothing_becomes_public_unlisted():
    assert current() == listed(), "If it is meant to be public for good: python -m tests.surface"


@pytest.mark.parametrize("name", UNEXPORTED)
def test_what_the_manual_promises_of_an_unexported_object_is_listed(name):
    manual = (Path(__file__).parents[1] / "docs" / "api.md").read_text(encoding="utf-8")
    (row,) = re.findall(rf"^\| An? {name} \|.*\|(.*)\|$", manual, re.MULTILINE)
    members = {key.partition(".")[2] for key in listed() if key.startswith(f"[{name}].")}
    assert set(re.findall(r"`(\w+)[`(]", row)) == members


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
