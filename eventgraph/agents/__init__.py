"""Tools, ready-made graphs in which a model uses them, and typed subagents."""

from eventgraph.agents.mcp import McpTools
from eventgraph.agents.plan_execute import (
    create_plan_execute_graph,
    plan_empty,
    plan_execute_node_types,
)
from eventgraph.agents.react import create_react_graph
from eventgraph.agents.subagents.agent import BoundAgent, TypedAgent
from eventgraph.agents.subagents.outcomes import (
    Blocked,
    Failed,
    NotStarted,
    Outcome,
    OutputInvalid,
    Refused,
    Reported,
    StepLimitReached,
    Suspended,
    TokenLimitReached,
)
from eventgraph.agents.subagents.team import Delegation, SubagentRefused
from eventgraph.agents.tools import Tool, ToolError, tool
from eventgraph.core.errors import InvalidResume, NothingToRecover, ValidationError
from eventgraph.log.views import Child

__all__ = [
    "Blocked",
    "BoundAgent",
    "Child",
    "Delegation",
    "Failed",
    "InvalidResume",
    "McpTools",
    "NotStarted",
    "NothingToRecover",
    "Outcome",
    "OutputInvalid",
    "Refused",
    "Reported",
    "StepLimitReached",
    "SubagentRefused",
    "Suspended",
    "TokenLimitReached",
    "Tool",
    "ToolError",
    "TypedAgent",
    "ValidationError",
    "create_plan_execute_graph",
    "create_react_graph",
    "plan_empty",
    "plan_execute_node_types",
    "tool",
]
