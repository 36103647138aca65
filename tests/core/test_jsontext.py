import gzip

import pytest

from eventgraph import InvalidValue
from eventgraph.core.jsontext import parse_json


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_any_unicode_encoding_and_line_ending_is_read(encoding):
    assert parse_json('{\r\n"a": "é"\r\n}\r\n'.encode(encoding), "in") == {"a": "é"}


def test_zero_is_not_too_small():
    assert parse_json("[0.0, -0.00, 0E-999]", "in") == [0, 0, 0]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b'{\r\n  "a": }', "line 2, column 8"),
        (b"{'a': 1}", "double quotes"),
        (b'{"a": 1, "a": 2}', "'a' appears twice"),
        (b"no", "write true or false"),
        (b"True", "write true or false"),
        (b"1e999", "too large"),
        (b"1e-999", "too small"),
        (b" \n", "empty"),
        (rb'{"path": "C:\Users"}', "Double each backslash"),
        (b'"a\nb"', "line break"),
        (b'{"a": 1}\n{"a": 2}', "several values"),
        ('{"a":\u00a01}'.encode(), "NO-BREAK SPACE"),
        (gzip.compress(b"{}", mtime=0), "compressed, unpack it"),
        (rb"{\rtf1\ansi {}}", "not valid JSON.* line 1, column 2"),
        (b"{}\r\n\x1a", r"invisible character there, U\+001A"),
        (b'{"a": 1,}', "trailing comma"),
        (b"// Note\n{}", "comments"),
        ('"é"'.encode("cp1252"), "UTF-8"),
        (b"[" * 100_000, "nested"),
    ],
    ids=lambda each: str(each)[:20],
)
def test_what_cannot_be_read_exactly_names_its_cause(data, message):
    with pytest.raises(InvalidValue, match=f"^in .*{message}"):
        parse_json(data, "in")
