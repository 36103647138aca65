"""Importing the graph that a GRAPH argument names."""

import sys
import traceback
from importlib import import_module
from pathlib import Path
from types import ModuleType

import eventgraph
from eventgraph import Graph, InvalidArgument
from eventgraph.core.errors import suggest

_OUR_FOLDER = Path(eventgraph.__file__).parent


def import_graph(spec: str) -> Graph:
    """The graph at `file.py:name` or `module:name`. Raises `InvalidArgument` for any fault."""
    source, _, name = spec.rpartition(":")
    if not (source and name):
        raise InvalidArgument(
            f"GRAPH is file.py:name or module:name, such as flow.py:graph, not {spec!r}."
        )
    module = _load(source)
    if isinstance(found := getattr(module, name, None), Graph):
        return found
    graphs = [key for key, value in vars(module).items() if isinstance(value, Graph)]
    hint = suggest(name, graphs) if graphs else "It has no Graph at its top level."
    if hasattr(module, name):
        raise InvalidArgument(f"{spec} is of type {type(found).__name__}, not Graph. {hint}")
    raise InvalidArgument(f"{source} has no {name!r}. {hint}")


def _load(source: str) -> ModuleType:
    path = Path(source)
    is_file = path.suffix == ".py" or path.name != source
    sys.path.insert(0, str(Path.cwd()))
    if is_file and not path.is_file():
        near = [str(file) for file in path.parent.glob("*.py")]
        hint = suggest(source, near) if near else "Check the path."
        raise InvalidArgument(f"There is no file {source!r}. {hint}")
    try:
        return _run_file(path.resolve()) if is_file else import_module(source)
    except (Exception, SystemExit) as error:
        raise InvalidArgument(f"{source} cannot be imported.\n{_briefly(error)}") from error


def _run_file(path: Path) -> ModuleType:
    """Run it as Python runs a script, beside its siblings, but as a module of its package."""
    root, packages = path.parent, list[str]()
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        root, packages = root.parent, [root.name, *packages]
    sys.path[:0] = [str(root), str(path.parent)]
    name = ".".join([*packages, path.stem])
    while name in sys.modules:  # A file called json.py must not replace json.
        name += "_"
    module = sys.modules[name] = ModuleType(name)  # Type hints are resolved through sys.modules.
    module.__file__, module.__package__ = str(path), ".".join(packages)
    # Cached bytecode would hide a mend of the same length that was made within a second.
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module


def _briefly(error: BaseException) -> str:
    """The error, under the first and the last line of the user's code that led to it."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if _is_theirs(frame)]
    ends = traceback.format_list(frames[:1] + frames[1:][-1:])
    return "".join([*ends, *traceback.format_exception_only(error)]).rstrip()


def _is_theirs(frame: traceback.FrameSummary) -> bool:
    path = Path(frame.filename)
    return path.is_file() and path.parent.name != "importlib" and _OUR_FOLDER not in path.parents
