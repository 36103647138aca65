"""The agent that chat uses when it is given none."""

import os
from collections.abc import Callable
from pathlib import Path

from eventgraph import Graph, InvalidArgument
from eventgraph.agents import create_react_graph, tool
from eventgraph.cli.chat.folder import Folder
from eventgraph.models import AnthropicProvider, OpenAIProvider, Provider

_HOW_TO_START_A_MODEL = """\
To use a model on this machine, install Ollama, then:
  ollama pull qwen3
  eventgraph chat --base-url http://localhost:11434/v1 --model qwen3
llama.cpp, vLLM and LM Studio work too, at their own URLs.
For OpenAI or Anthropic, set OPENAI_API_KEY or ANTHROPIC_API_KEY, and pass --model.
For another host, pass --base-url, and --api-key-env with the variable that holds its key."""

_INSTRUCTIONS = (
    "You answer questions about the files in a folder, which your tools can read but not change. "
    "Look before you answer, and name the files that you used."
)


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
    if vendor is None and not base_url and _is_set_up("ANTHROPIC") and not _is_set_up("OPENAI"):
        vendor = "anthropic"
    kind = AnthropicProvider if vendor == "anthropic" else OpenAIProvider
    try:
        return kind(model=model, base_url=base_url, api_key=api_key)
    except InvalidArgument as error:
        raise InvalidArgument(f"No model is set up. {error}\n\n{_HOW_TO_START_A_MODEL}") from None


def assistant_graph(provider: Provider, root: Path, log: Path) -> Graph:
    folder = Folder(root, log)
    reads: list[Callable[..., str]] = [folder.list_files, folder.read_file, folder.search_files]
    tools = [tool(read, repeatable=True) for read in reads]
    return create_react_graph(provider, tools, instructions=_INSTRUCTIONS, name="chat")


def _is_set_up(prefix: str) -> bool:
    return any(os.environ.get(f"{prefix}_{name}") for name in ("API_KEY", "BASE_URL"))
