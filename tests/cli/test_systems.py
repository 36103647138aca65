"""Endless input, and the shells and pipes of Windows."""

import errno
import io
import sys
from pathlib import Path

import pytest

from eventgraph import LimitExceeded
from eventgraph.cli import output, params
from eventgraph.cli.hints import command_line
from eventgraph.extras import missing_extra


@pytest.mark.parametrize("source", ["-", "@/dev/zero"])
def test_endless_input_is_refused(source, cli):
    with (
        Path("/dev/zero").open("rb") as zeros,
        cli.start("run", "flows.py:graph", "--context", source, stdin=zeros) as command,
    ):
        _, said = command.communicate()
    assert (command.returncode, "over the limit of 268,435,456 bytes" in said) == (2, True)


def test_a_line_of_input_has_a_limit(monkeypatch):
    monkeypatch.setattr(params, "INPUT_BYTES_MAX", 5)
    monkeypatch.setattr(sys, "stdin", io.StringIO("four\n" + "x" * 99))
    assert params.read_line() == "four"
    with pytest.raises(LimitExceeded, match="A line of standard input"):
        params.read_line()
    assert sys.stdin.tell() == 11


@pytest.mark.parametrize(
    ("word", "quoted"),
    [
        (r"C:\logs\runs.db", r"C:\logs\runs.db"),
        ("C:\\my logs\\", '"C:\\my logs\\\\"'),
        ('"retry"', '"""retry"""'),
        ('a" & del x', '"a"" & del x"'),
        ("it's", '"it\'s"'),
        ("", '""'),
        *((word, '"..."') for word in ("$(rm x)", "%PATH%", "a`b", "a\nb", "a\u201d; b")),
    ],
)
def test_a_hint_on_windows_is_quoted_for_its_shells(word, quoted, monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    monkeypatch.setenv("EVENTGRAPH_DB", "a.db")
    assert command_line("show", word, db="a.db") == f"eventgraph show {quoted}"


def test_an_extra_is_named_in_double_quotes_on_windows(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    assert 'pip install "' in str(missing_extra("mcp", "This"))


def test_a_closed_pipe_on_windows_ends_the_command_quietly(tmp_path, monkeypatch):
    class ClosedPipe(io.TextIOWrapper):
        def write(self, text):
            raise OSError(errno.EINVAL, "Invalid argument")

    with (
        ClosedPipe((tmp_path / "pipe").open("wb"), "utf-8") as pipe,
        monkeypatch.context() as patch,
    ):
        patch.setattr(sys, "platform", "win32")
        patch.setattr(sys, "stdout", pipe)
        with pytest.raises(output.ReaderLeft):
            output.line("text")
