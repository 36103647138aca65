"""Running today's code against a recording, task by task."""
