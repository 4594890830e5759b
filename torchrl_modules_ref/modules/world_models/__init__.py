"""Dreamer's networks, and the pairing of a transition model with a reward model."""
