"""Tools, ready-made graphs in which a model uses them, and typed subagents."""

from eventgraph.agents.mcp import McpTools
from eventgraph.agents.memory import memory_tools
from eventgraph.agents.middleware import Middleware, ModelStep, ToolStep
from eventgraph.agents.model_node import ModelNode
from eventgraph.agents.plan_execute import (
    create_plan_execute_graph,
    plan_empty,
    plan_execute_node_types,
)
from eventgraph.agents.react import create_react_graph
from eventgraph.agents.safeguards import Budget, Fallback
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
from eventgraph.agents.tool_node import AgentState, ToolNode, has_tool_calls
from eventgraph.agents.tools import Tool, ToolError, tool
from eventgraph.agents.workspace.tools import workspace_tools
from eventgraph.core.errors import InvalidResume, NothingToRecover, ValidationError
from eventgraph.log.views import Child

__all__ = [
    "AgentState",
    "Blocked",
    "BoundAgent",
    "Budget",
    "Child",
    "Delegation",
    "Failed",
    "Fallback",
    "InvalidResume",
    "McpTools",
    "Middleware",
    "ModelNode",
    "ModelStep",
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
    "ToolNode",
    "ToolStep",
    "TypedAgent",
    "ValidationError",
    "create_plan_execute_graph",
    "create_react_graph",
    "has_tool_calls",
    "memory_tools",
    "plan_empty",
    "plan_execute_node_types",
    "tool",
    "workspace_tools",
]
