"""The tools of a coding agent, over the folder that its thread is bound to."""
