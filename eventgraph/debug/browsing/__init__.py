"""Random access to threads, steps and values, as the terminal interface needs it."""
