"""Environments that come with the package, and wrappers of other simulators."""
