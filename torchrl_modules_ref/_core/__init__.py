"""Private helpers that every sub-package may use."""
