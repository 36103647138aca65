"""The agents that `eventgraph chat` uses when it is given none: one reads a folder, one codes."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from io import StringIO
from itertools import islice
from pathlib import Path

from eventgraph import Graph, InvalidArgument
from eventgraph.agents import ToolError, create_react_graph, tool, workspace_tools
from eventgraph.core.charsets import decode_text
from eventgraph.debug.caseless import find, fold
from eventgraph.models import (
    AnthropicProvider,
    OpenAIProvider,
    OpenAIResponsesProvider,
    Provider,
    as_provider,
)
from eventgraph.models.naming import names_provider

_RESULT_CHARS_MAX = 8000
_LINE_CHARS_MAX = 1000
_FILE_BYTES_MAX = 10_000_000

_HOW_TO_START_A_MODEL = """\
To use a model on this machine, install Ollama, then:
  ollama pull qwen3
  eventgraph chat --model ollama:qwen3
llama.cpp, vLLM and LM Studio work too, with --base-url and --model NAME.
For OpenAI or Anthropic, set OPENAI_API_KEY or ANTHROPIC_API_KEY, and pass
--model openai:NAME or --model anthropic:NAME.
For another host, pass --base-url, and --api-key-env with the variable that holds its key."""

_INSTRUCTIONS = (
    "You answer questions about the files in a folder, which your tools can read but not change. "
    "Look before you answer, and name the files that you used."
)

_CODER_INSTRUCTIONS = (
    "You are a coding agent. Your tools work in the folder of the user's project, and take paths "
    "relative to it. Read a file before you edit it, and keep to the project's style and to its "
    "AGENTS.md, if it has one. Change no more than the task needs. Prefer the file tools, since "
    "the user must approve each shell command. Run the tests that cover your change. End with a "
    "short account of what you changed, and of what you could not check."
)
_CODER_SHELL_S = 600
_CODER_MODEL_CALLS = 200


def connect(
    vendor: str | None, model: str | None, base_url: str | None, key_variable: str | None
) -> Provider:
    """The provider that the options or the environment describe. Nothing is sent yet."""
    api_key = None if key_variable is None else os.environ.get(key_variable, "")
    if api_key == "":
        # The name is not quoted, since it may be the key itself, given by mistake.
        raise InvalidArgument(
            "--api-key-env takes the name of an environment variable that is set."
        )
    if model and names_provider(model):
        if vendor:
            raise InvalidArgument(f"--model {model} names its vendor, so leave out --provider.")
        if not (base_url or api_key):
            return _explaining(partial(as_provider, model))
        vendor, _, model = model.partition(":")
        if vendor not in ("openai", "anthropic") and not base_url:
            raise InvalidArgument(f"With {vendor}:NAME, --api-key-env needs --base-url.")
    if vendor is None and not base_url and _is_set_up("ANTHROPIC") and not _is_set_up("OPENAI"):
        vendor = "anthropic"
    kind: Callable[..., Provider] = OpenAIProvider
    if vendor == "anthropic":
        kind = AnthropicProvider
    elif not (base_url or os.environ.get("OPENAI_BASE_URL")):
        kind = OpenAIResponsesProvider  # OpenAI's newest models take tools on no other API.
    return _explaining(partial(kind, model=model, base_url=base_url, api_key=api_key))


def _explaining(build: Callable[[], Provider]) -> Provider:
    try:
        return build()
    except InvalidArgument as error:
        raise InvalidArgument(f"No model is set up. {error}\n\n{_HOW_TO_START_A_MODEL}") from None


def assistant_graph(provider: Provider, root: Path, log: Path) -> Graph:
    folder = Folder(root, log)
    reads: list[Callable[..., str]] = [folder.list_files, folder.read_file, folder.search_files]
    tools = [tool(read, repeatable=True) for read in reads]
    return create_react_graph(provider, tools, instructions=_INSTRUCTIONS, name="chat")


def coder_graph(provider: Provider) -> Graph:
    return create_react_graph(
        provider,
        workspace_tools(shell_timeout=_CODER_SHELL_S),
        instructions=_CODER_INSTRUCTIONS,
        max_model_calls=_CODER_MODEL_CALLS,
        name="chat",
    )


def _is_set_up(prefix: str) -> bool:
    return any(os.environ.get(f"{prefix}_{name}") for name in ("API_KEY", "BASE_URL"))


class Folder:
    """Read-only tools over one folder. The docstrings of its methods are written for a model.

    It shows nothing outside `root`, by any link, and nothing hidden, such as `.env`. Nor does it
    open `log` or its side files: closing them would drop this process's SQLite locks.
    """

    def __init__(self, root: Path, log: Path) -> None:
        self._root, self._log = root.resolve(), log.expanduser().resolve()

    def list_files(self, path: str = ".") -> str:
        """List the files and folders in a folder."""
        folder = self._find(path)
        if not folder.is_dir():
            raise ToolError(f"{path!r} is not a folder.")
        entries = filter(self._is_shown, sorted(folder.iterdir()))
        return _bounded(entry.name + "/" * entry.is_dir() for entry in entries)

    def read_file(self, path: str, first_line: int = 1) -> str:
        """Read a text file, with line numbers. For more of a long one, pass a later first_line."""
        lines = islice(_lines(self._find(path)), max(first_line - 1, 0), None)
        return _bounded(f"{number}: {line}" for number, line in lines)

    def search_files(self, text: str, path: str = ".") -> str:
        """Find the lines that contain some text, in any case, in the files under a folder."""
        return _bounded(self._matches(fold(text), self._find(path)))

    def _matches(self, text: str, start: Path) -> Iterator[str]:
        for file in self._files(start):
            with suppress(ToolError):
                for number, line in _lines(file):
                    if find(line, text):
                        yield f"{file.relative_to(self._root)}:{number}: {line}"

    def _files(self, start: Path) -> Iterator[Path]:
        if start.is_file():
            yield start
        for parent, folders, files in os.walk(start):
            folders[:] = sorted(name for name in folders if self._is_shown(Path(parent, name)))
            yield from filter(self._is_shown, (Path(parent, name) for name in sorted(files)))

    def _find(self, path: str) -> Path:
        if not self._is_shown(found := self._root / path):
            raise ToolError(f"The folder has no {path!r} that may be read.")
        return found.resolve()

    def _is_shown(self, path: Path) -> bool:
        if not (path.exists() and (real := path.resolve()).is_relative_to(self._root)):
            return False
        is_log = real == self._log or str(real).startswith(f"{self._log}-")
        is_hidden = any(part.startswith(".") for part in real.relative_to(self._root).parts)
        return not (is_log or is_hidden)


def _lines(file: Path) -> Iterator[tuple[int, str]]:
    if not file.is_file() or file.stat().st_size > _FILE_BYTES_MAX:
        raise ToolError(f"{file.name!r} is not a file of up to {_FILE_BYTES_MAX:,} bytes.")
    try:
        data = file.read_bytes()
    except OSError as error:
        raise ToolError(f"{file.name!r} cannot be read: {error.strerror}.") from None
    text = decode_text(data)
    if text is None or "\0" in text:
        raise ToolError(f"{file.name!r} is not text.")
    return enumerate((line.removesuffix("\n") for line in StringIO(text, newline=None)), 1)


def _bounded(lines: Iterable[str]) -> str:
    text = ""
    for line in lines:
        if len(text) > _RESULT_CHARS_MAX:
            return f"{text}(There is more.)"
        text += f"{line[:_LINE_CHARS_MAX]}{'…' * (len(line) > _LINE_CHARS_MAX)}\n"
    return text or "(Nothing.)"
