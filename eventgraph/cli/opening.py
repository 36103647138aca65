"""Importing the graph and opening the log that a command was given.

A command that is refused must leave no new log behind, so each way to open one checks first.
The engine is imported late, since most commands only read.
"""

import os
import re
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import eventgraph
from eventgraph import InvalidArgument, Log
from eventgraph.core.errors import suggest
from eventgraph.engine.pool import check_executor
from eventgraph.log.views import check_thread_id

if TYPE_CHECKING:
    from eventgraph import Engine, Graph

_OUR_FOLDER = Path(eventgraph.__file__).parent


def open_to_read(db: str) -> Log:
    return Log(db, readonly=True)


def open_to_write(db: str) -> Log:
    open_to_read(db).close()  # Raises for a missing file, which a writer would create.
    return Log(db)


def open_to_run(graph: "Graph", db: str, input: Any, thread: str | None) -> "Engine":
    """Creates a missing log only if the thread's id and the input are good."""
    from eventgraph import Engine
    from eventgraph.engine.values import caller_writes
    from eventgraph.graph.program import compile_graph

    if not os.path.lexists(db):
        if thread is not None:
            check_thread_id(thread)
        caller_writes(compile_graph(graph), input, ignore_unknown=False)
    return Engine(graph, db)


def check_is_shared(db: str) -> None:
    if db == ":memory:":
        raise InvalidArgument("No other process can see a log in memory. Name a file or a URL.")


def import_graph(spec: str) -> "Graph":
    """The graph at `file.py:name` or `module:name`. Raises `InvalidArgument` for any fault."""
    from eventgraph import Graph

    source, _, name = spec.rpartition(":")
    if not (source and name):
        raise InvalidArgument(
            f"GRAPH is file.py:name or module:name, such as flow.py:graph, not {spec!r}."
        )
    module = _import_source(source)
    if isinstance(found := getattr(module, name, None), Graph):
        return found
    graphs = [key for key, value in vars(module).items() if isinstance(value, Graph)]
    hint = suggest(name, graphs) if graphs else "It has no Graph at its top level."
    if hasattr(module, name):
        raise InvalidArgument(f"{spec} is of type {type(found).__name__}, not Graph. {hint}")
    raise InvalidArgument(f"{source} has no {name!r}. {hint}")


def import_function(spec: str) -> Callable[..., Any]:
    """The function at `file.py:name` or `module:name`. Raises `InvalidArgument` for any fault."""
    source, _, name = spec.rpartition(":")
    if not (source and name):
        raise InvalidArgument(f"A function is named as file.py:name or module:name, not {spec!r}.")
    found: Callable[..., Any] | None = getattr(_import_source(source), name, None)
    if not callable(found):
        raise InvalidArgument(f"{source} has no function {name!r}.")
    return found


@contextmanager
def open_executor(spec: str, graphs: Sequence[str]) -> Iterator[Any]:
    """A pool of `processes[:N]` that have imported `graphs`, or the executor at `file.py:name`.

    A function or a class there is called, and what it gives is shut down afterwards.
    """
    source, _, name = spec.rpartition(":")
    if re.fullmatch(r"processes(:[1-9][0-9]{0,3})?", spec):
        from concurrent.futures import ProcessPoolExecutor  # These are slow to import.
        from multiprocessing import get_context

        count = int(name) if source else None
        with ProcessPoolExecutor(count, get_context("spawn"), _prepare_process, (graphs,)) as pool:
            yield pool
        return
    if not (source and name):
        raise InvalidArgument(f"An executor is processes[:N] or file.py:name, not {spec!r}.")
    if (found := getattr(_import_source(source), name, None)) is None:
        raise InvalidArgument(f"{source} has no executor {name!r}.")
    if callable(found):
        check_executor(made := found())
        with made if isinstance(made, AbstractContextManager) else nullcontext():
            yield made
    else:
        yield found


def _prepare_process(graphs: Sequence[str]) -> None:
    """A signal to the whole group is for the worker, which lets its steps in flight end first."""
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    for graph in dict.fromkeys(graphs):
        import_graph(graph)


def _exit_with_parent() -> None:
    from multiprocessing import parent_process

    if parent := parent_process():
        parent.join()
        os._exit(1)


def import_object(spec: str) -> object:
    """Whatever is at `file.py:name` or `module:name`. Raises `InvalidArgument` for any fault."""
    source, _, name = spec.rpartition(":")
    if not (source and name):
        raise InvalidArgument(f"Name it as file.py:name or module:name, not {spec!r}.")
    if not hasattr(module := _import_source(source), name):
        raise InvalidArgument(f"{source} has no {name!r}.")
    return getattr(module, name)


def _import_source(source: str) -> ModuleType:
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
        raise InvalidArgument(f"{source} cannot be imported.\n{_brief_traceback(error)}") from error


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
    # Cached bytecode would hide an edit of the same length that was made within a second.
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module


def _brief_traceback(error: BaseException) -> str:
    """The error, under the first and the last line of the user's code that led to it."""
    import traceback  # Slow to import.

    frames = [f for f in traceback.extract_tb(error.__traceback__) if _is_user_code(f.filename)]
    ends = traceback.format_list(frames[:1] + frames[1:][-1:])
    return "".join([*ends, *traceback.format_exception_only(error)]).rstrip()


def _is_user_code(filename: str) -> bool:
    path = Path(filename)
    return path.is_file() and path.parent.name != "importlib" and _OUR_FOLDER not in path.parents
