"""Typed agents, run on their own or as the children of another agent."""
