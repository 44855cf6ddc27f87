"""The JIT: many trainings as one stack, whose step is recorded once and replayed.

`checks` rejects code that a stack cannot represent, and `reference` verifies all other code against
the eager loop. Any error in this package only makes the arm fall back to the eager loop.

training   the training loop for a stack
stack      the replicas' tensors, in shared buffers
replay     a pass as a compiled program (`compiler`), or on a GPU as a graph
rules      batching rules for calls that `vmap` does not support
internals  every use of torch's private interfaces
"""

import importlib

from stagebench.errors import JitUnsupportedError


def load_jit_modules() -> None:
    """Import the JIT's modules.

    Raise `JitUnsupportedError` if llvmlite, or a torch feature that the JIT uses, is missing.
    """
    try:
        for module_name in ("preflight", "reference"):
            importlib.import_module(f"{__name__}.{module_name}")
    except Exception as error:
        raise JitUnsupportedError(f"the JIT cannot be loaded ({error})") from error
