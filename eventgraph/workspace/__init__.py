"""A thread's folder: recording what changes in it, and writing what the log has back to disk.

This package exports nothing. Give a run `workspace=FOLDER`, and an agent the tools of
`eventgraph.agents.workspace_tools`. `Log.files` reads the files of any step, and `eventgraph.debug`
has `blame_file`, `checkout` and `rewind`.
"""
