"""Detect hooks that read tensor values, so that one reference run represents every training."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from stagebench.errors import JitUnsupportedError
from stagebench.user_code import is_user_file

_VALUE_READ_FUNCTIONS = {
    *(Tensor.item, Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__contains__),
    *(Tensor.__bool__, Tensor.__float__, Tensor.__int__, Tensor.__index__),
    *(Tensor.equal, Tensor.allclose, Tensor.is_nonzero, torch.equal, torch.allclose),
}


class _ValueReadDetector(TorchFunctionMode):
    caller_name: str | None = None

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func in _VALUE_READ_FUNCTIONS:
            caller_frame = sys._getframe(1)
            while caller_frame.f_code.co_filename.endswith(("overrides.py", "_tensor.py")):
                caller_frame = caller_frame.f_back or caller_frame
            if is_user_file(caller_frame.f_code.co_filename):
                self.caller_name = caller_frame.f_code.co_name
        return func(*args, **(kwargs or {}))


@contextmanager
def forbid_value_reads() -> Iterator[None]:
    """Raise `JitUnsupportedError` if user code reads a tensor's value into Python.

    A hook that branches on a tensor may take a branch that no reference run has verified.
    """
    with _ValueReadDetector() as detector:
        yield
    if detector.caller_name:
        raise JitUnsupportedError(f"{detector.caller_name}() reads a tensor's value into Python")
