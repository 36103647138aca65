"""Running threads with no caller: `Worker`, the backlog that it draws on, and its jobs."""
