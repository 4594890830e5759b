"""Modules that make a policy explore."""
