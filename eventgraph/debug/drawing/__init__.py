"""A graph with the path taken, as data and as diagram source."""
