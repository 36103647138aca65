"""What users declare: channels, nodes, edges and topology files."""

from typing import TYPE_CHECKING

from eventgraph.core.porting import IMPORT_HINTS, no_name

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """LangGraph's users look for the public names here."""
        public = dict.fromkeys(["START", "END", "Graph"], "")
        hints = (public | IMPORT_HINTS).items()
        raise no_name(__name__, name, {k: f"Import from eventgraph. {v}".strip() for k, v in hints})
