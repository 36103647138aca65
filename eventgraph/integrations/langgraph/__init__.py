"""Three ways in for a LangGraph app: `Saver(log)`, `host(compiled)` and `import_checkpoints`.

`values` and `messages` give LangGraph's objects a stored form that any reader understands. A
saver's thread holds LangGraph's checkpoints (`checkpoints`, which `sharing` keeps small), and
beside them the events of an ordinary thread (`steps`). `threads` commits both together.
"""

from eventgraph.extras import missing_extra

try:
    import langgraph.pregel  # noqa: F401
except ImportError as error:
    raise missing_extra("langgraph", "Running or importing LangGraph's threads") from error

from eventgraph.integrations.langgraph.hosting import host
from eventgraph.integrations.langgraph.importing import import_checkpoints
from eventgraph.integrations.langgraph.saver import Saver

__all__ = ["Saver", "host", "import_checkpoints"]
