"""An investigation as a pytest file, which fails until the code is fixed.

Everything that comes from the log is written by `repr`, inside one literal, so it stays data.

The test passes at a held effect or a new question only if the experiments met it in place of the
failure. At any other it fails, and says what to add. A task that needs files gets no test.
"""

import os
from pathlib import Path
from pprint import pformat

from eventgraph.core.errors import InvalidArgument
from eventgraph.debug.causes.investigating import Investigation
from eventgraph.debug.files import FilePath, expanded

_TEMPLATE = '''\
"""A task that failed, with the least input that it needs to fail. `eventgraph why` wrote this."""

import sys
from importlib import import_module
from pathlib import Path

from eventgraph.debug import rerun_task

CASE = {case}


def test_the_task_no_longer_fails():
    sys.path[:0] = [str(Path(__file__).parent / folder) for folder in {folders!r}]
    graph = getattr(import_module({module!r}), {name!r})
    rerun_task(graph, CASE, context=None)
'''


def write_test(found: Investigation, graph: str, path: FilePath) -> None:
    """Write the shrunk input as a new pytest file. `graph` is "file.py:name" or "module:name"."""
    source, _, name = graph.rpartition(":")
    if not (source and name):
        raise InvalidArgument(f"`graph` is file.py:name or module:name, not {graph!r}.")
    if found.case is None:
        raise InvalidArgument(" ".join(["There is no test to write.", *found.untested[-1:]]))
    target = expanded(path)
    module, folders = _importable(source)
    here = target.resolve().parent
    text = _TEMPLATE.format(
        case=pformat(found.case, width=92, sort_dicts=False).replace("\n", "\n" + " " * 7),
        folders=[Path(os.path.relpath(folder, here)).as_posix() for folder in folders],
        module=module,
        name=name,
    )
    try:
        with target.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise InvalidArgument(f"{str(path)!r} exists already. Name a new file.") from None
    except OSError as error:
        raise InvalidArgument(f"{str(path)!r} cannot be written: {error.strerror}.") from None


def _importable(source: str) -> tuple[str, list[Path]]:
    """The name of the module, and the folders in which the commands look for it."""
    file = Path(source)
    if file.suffix != ".py" and file.name == source:
        return source, [Path.cwd()]
    file = file.resolve()
    root, names = file.parent, [file.stem]
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        root, names = root.parent, [root.name, *names]
    return ".".join(names), list(dict.fromkeys([root, file.parent, Path.cwd()]))
