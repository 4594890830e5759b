"""Runs in each process of `make test`. Python's frequent garbage collections would otherwise take a
third of the time that torch needs to load and to compile."""

import atexit
import gc

gc.set_threshold(200_000, 10, 100)
atexit.register(gc.freeze)  # nor is there any need to collect at the very end
