"""Detect state that user code leaves in this process, which would affect the next training."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from weakref import WeakSet

from stagebench.idea.fingerprint import compute_fingerprint
from stagebench.idea.loader import LoadedIdea
from stagebench.user_code import get_module_file, is_user_file


class _Marker:
    """A sentinel with the lifetime of a module's globals, and so of any function defined there."""


_markers: WeakSet[_Marker] = WeakSet()
_persistent_modules: list[ModuleType] = []
"""User modules that are in no snapshot: on a separate import path, or editable installs."""
_changed_module_names: set[str] = set()


@contextmanager
def load_and_track_leaks(loaded_idea: LoadedIdea) -> Iterator[LoadedIdea]:
    """Load `loaded_idea`, and record the process state that it changes."""
    known_module_names = set(sys.modules)

    def snapshot_modules() -> object:
        new_module_names = (
            sys.modules.keys() - known_module_names - loaded_idea.sandbox.module_names
        )
        known_module_names.update(new_module_names)
        for module in (sys.modules[module_name] for module_name in sorted(new_module_names)):
            if is_user_file(get_module_file(module)):
                _persistent_modules.append(module)
        return compute_fingerprint(_persistent_modules)

    loaded_idea.load()
    initial_snapshot = snapshot_modules()
    try:
        yield loaded_idea
    finally:
        if snapshot_modules() != initial_snapshot:
            _changed_module_names.update(module.__name__ for module in _persistent_modules)
        for module in loaded_idea.sandbox.modules:
            vars(module)["__marker__"] = marker = _Marker()
            _markers.add(marker)


def has_leaks() -> bool:
    """Return whether user code has leaked state. Valid only between jobs.

    A user function that is still referenced is a patch or a hook, which would accumulate.
    """
    gc.collect()
    return bool(_changed_module_names or _markers)
