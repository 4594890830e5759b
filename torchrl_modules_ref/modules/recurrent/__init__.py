"""Networks with a state, and the modules that carry it through episodes."""
