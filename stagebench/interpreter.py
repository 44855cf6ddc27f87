"""Interpreter settings for the process that runs a study."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def tune_interpreter() -> Iterator[None]:
    """Raise the GC thresholds and lower the thread switch interval until the context exits."""
    gc_thresholds = gc.get_threshold()
    switch_interval = sys.getswitchinterval()
    # Importing MLflow allocates many long-lived objects, so frequent GC passes free little memory.
    gc.set_threshold(1_000_000, 50)
    # A short interval limits how long the store's writer thread blocks job submission on the GIL.
    sys.setswitchinterval(0.001)
    try:
        yield
    finally:
        gc.set_threshold(*gc_thresholds)
        sys.setswitchinterval(switch_interval)
