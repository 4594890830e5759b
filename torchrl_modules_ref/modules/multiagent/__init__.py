"""Networks for groups of agents, and mixers of their values."""
