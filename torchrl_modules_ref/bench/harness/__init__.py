"""How it is timed: contestants that take turns, their processes, and the file of results."""
