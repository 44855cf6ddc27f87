"""Named random streams. Two arms are paired by sharing the streams of a seed."""

import random
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from stagebench.records.base import compute_json_digest


def create_generator(seed: int, stream_name: str) -> torch.Generator:
    return torch.Generator().manual_seed(_derive_seed(seed, stream_name))


class Stream:
    """A context manager that seeds the global RNGs of torch, NumPy and Python.

    The previous RNG states are restored on exit.
    """

    def __init__(self, seed: int, stream_name: str) -> None:
        self._stream_seed = _derive_seed(seed, stream_name)

    def __enter__(self) -> None:
        self._outer_state = _RngState.capture()
        self._set_rng_state()

    def __exit__(self, *_: object) -> None:
        self._outer_state.restore()

    def _set_rng_state(self) -> None:
        torch.default_generator.manual_seed(self._stream_seed)
        np.random.seed(self._stream_seed)
        random.seed(self._stream_seed)
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed(self._stream_seed)


class ResumableStream(Stream):
    """A stream that resumes from its last RNG state when it is re-entered."""

    _saved_state: "_RngState | None" = None

    def __exit__(self, *_: object) -> None:
        self._saved_state = _RngState.capture()
        super().__exit__()

    def _set_rng_state(self) -> None:
        if self._saved_state:
            self._saved_state.restore()
        else:
            super()._set_rng_state()


def compute_rng_digest() -> int:
    """Return a hash of the global RNG states, comparable only within one process."""
    rng_state = _RngState.capture()
    _, numpy_key, *numpy_position = rng_state.numpy
    gpu_bytes = None if rng_state.gpu is None else rng_state.gpu.numpy().tobytes()
    return hash(
        (
            rng_state.cpu.numpy().tobytes(),
            numpy_key.tobytes(),
            *numpy_position,
            rng_state.python,
            gpu_bytes,
        )
    )


class _RngState(NamedTuple):
    cpu: Tensor
    gpu: Tensor | None
    """The RNG state of the current CUDA device, or None if CUDA is not initialized."""
    numpy: Any
    python: Any

    @classmethod
    def capture(cls) -> "_RngState":
        gpu_state = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None
        return cls(torch.get_rng_state(), gpu_state, np.random.get_state(), random.getstate())

    def restore(self) -> None:
        torch.set_rng_state(self.cpu)
        if self.gpu is not None:
            torch.cuda.set_rng_state(self.gpu)
        np.random.set_state(self.numpy)
        random.setstate(self.python)


def _derive_seed(seed: int, stream_name: str) -> int:
    return int(compute_json_digest(seed, stream_name)[:8], 16)
