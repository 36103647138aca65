"""Plain functions made durable, with no graph to draw and no `Context` to pass down.

`definition` makes a function a graph of one node, and `steps` makes a function an effect of the
task that calls it. `running` has the rest of a `Context`, and `graphs` runs a graph from a task.
"""
