"""Commands that a person is to paste into this system's shell, and the quoting of their words."""

import re
import shlex
import sys

_PLAIN_ON_WINDOWS = re.compile(r"[\w+=:./\\-]+", re.ASCII)
# cmd expands %NAME% inside quotes. PowerShell expands $ and `, and ends them at a curly quote.
_UNQUOTABLE_ON_WINDOWS = re.compile(r"%[A-Za-z_]\w*(:[^%]*)?%|\$[\w({$?^:]|[`\u201c-\u201e]")


def command_for(verb: str, *arguments: str, **flags: object) -> str:
    """An `eventgraph` command. `verb` is not quoted, so it may end in options with no value."""
    named = [word for flag, value in flags.items() for word in (f"--{flag}", str(value))]
    is_dashed = any(argument.startswith("-") for argument in arguments)
    words = [*named, "--", *arguments] if is_dashed else [*arguments, *named]
    return " ".join(["eventgraph", verb, *map(shell_word, words)])


def shell_word(word: str) -> str:
    if sys.platform == "win32":
        return _for_windows(word)
    if word.isprintable():
        return shlex.quote(word)
    # What cannot be shown is written as octal escapes, which a shell reads inside `$'...'`.
    plain = set(range(0x20, 0x7F)) - set(b"\\'")
    data = word.encode(sys.getfilesystemencoding(), sys.getfilesystemencodeerrors())
    escaped = (chr(byte) if byte in plain else f"\\{byte:03o}" for byte in data)
    return f"$'{''.join(escaped)}'"


def _for_windows(word: str) -> str:
    """For both cmd and PowerShell. A word that either would act on is left for the person."""
    if _PLAIN_ON_WINDOWS.fullmatch(word):
        return word
    if _UNQUOTABLE_ON_WINDOWS.search(word) or not word.isprintable():
        return '"..."'
    # A program takes the backslashes before a quote for escapes, and two quotes for one.
    return '"{}"'.format(re.sub(r'(\\+)(?="|$)', r"\1\1", word).replace('"', '""'))
