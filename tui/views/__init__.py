"""Plain functions from what the log holds to the rows that show it."""
