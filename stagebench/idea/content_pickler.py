"""The base class of picklers that serialize values in order to digest them."""

import pickle
from typing import Any


class ContentPickler(pickle.Pickler):
    """A pickler whose output cannot be loaded and is only compared for equality."""

    def __init__(self, file: Any, protocol: int) -> None:
        super().__init__(file, protocol=protocol)
        self.fast = True  # disables the memo, so that object identity is ignored
        self._visited_objects: dict[int, tuple[int, object]] = {}

    def reducer_override(self, obj: Any) -> Any:
        if obj is tuple:
            return NotImplemented
        if id(obj) in self._visited_objects:
            return tuple, (self._visited_objects[id(obj)][0],)
        self._visited_objects[id(obj)] = len(self._visited_objects), obj
        contents = self._get_contents(obj)
        return NotImplemented if contents is NotImplemented else (tuple, (contents,))

    def _get_contents(self, obj: Any) -> Any:
        """Return what to pickle in place of `obj`, or `NotImplemented` for pickle's default."""
        raise NotImplementedError
