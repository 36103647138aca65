"""Tools, and ready-made graphs in which a model uses them."""

from eventgraph.agents.executor import plan_empty
from eventgraph.agents.plan_execute import create_plan_execute_graph, plan_execute_node_types
from eventgraph.agents.react import create_react_graph
from eventgraph.agents.tools.definition import Tool, tool
from eventgraph.agents.tools.mcp import McpTools
from eventgraph.agents.tools.results import ToolError

__all__ = [
    "McpTools",
    "Tool",
    "ToolError",
    "create_plan_execute_graph",
    "create_react_graph",
    "plan_empty",
    "plan_execute_node_types",
    "tool",
]
