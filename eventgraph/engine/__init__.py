"""Runs tasks and appends events: one core, with a sync and an async driver."""
