"""What the times say: tables, plots, goals, and the comparison of two runs."""
