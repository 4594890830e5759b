"""Policies that choose each action by searching in a model."""
