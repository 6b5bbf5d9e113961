"""Spares each interpreter that the tests start most of its garbage collection."""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
