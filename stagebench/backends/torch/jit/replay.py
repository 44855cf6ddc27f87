"""Executors that record a stack's forward or backward pass once per batch shape and replay it."""

import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from stagebench.backends.torch.jit.compiler import vectors
from stagebench.backends.torch.jit.compiler.program import BoundProgram, Program
from stagebench.backends.torch.jit.compiler.tape import Tape
from stagebench.backends.torch.jit.counters import CounterDependence, CounterValues
from stagebench.backends.torch.jit.recording import LayoutProbe, SingleReplicaStack
from stagebench.backends.torch.jit.stack import Stack
from stagebench.errors import JitUnsupportedError
from stagebench.records.config import get_accessed_names
from stagebench.records.training import Path

Pass = Callable[..., Tensor]
"""A function of a stack and of tensors with one row per replica. It may write the gradients."""
MAX_CACHED_PROGRAMS = 64
MAX_BRANCH_COUNT = 8
"""The maximum number of Python control-flow paths that a pass may take across steps."""


class VmapPass:
    """An executor that runs the pass under `vmap` at every call.

    Stacks with equal `cache_key` share recordings. `check_state` is called after recording.
    """

    path: Path = "stacked"

    def __init__(
        self, run_pass: Pass, stack: Stack, cache_key: Hashable, check_state: Callable[[], None]
    ) -> None:
        self._run_pass = run_pass
        self._stack = stack
        self._cache_key = cache_key
        self._check_state = check_state

    def __call__(self, counter_values: CounterValues, *tensors: Tensor) -> Tensor:
        return self._run_pass(self._stack, *tensors)

    def _get_input_signature(self, tensors: Sequence[Tensor]) -> Hashable:
        return self._stack.first_replica.model.training, *(
            (tensor.shape[1:], tensor.dtype) for tensor in tensors
        )


@dataclass(frozen=True)
class _Recording:
    program: Program
    dependence: CounterDependence
    has_gradient: list[bool]


_recordings_by_key: dict[Hashable, list[_Recording]] = {}


class CompiledPass(VmapPass):
    """The CPU executor: one replica's compiled pass, reused for all replicas and later stacks."""

    path = "compiled"

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._bindings: dict[Hashable, list[tuple[_Recording, BoundProgram, list[Tensor]]]] = {}

    def __call__(self, counter_values: CounterValues, *tensors: Tensor) -> Tensor:
        stack, input_signature = self._stack, self._get_input_signature(tensors)
        bindings = self._bindings.setdefault(input_signature, [])
        binding = next(
            (
                cached_binding
                for cached_binding in bindings
                if cached_binding[0].dependence.is_valid_at(counter_values)
            ),
            None,
        )
        if binding is None:
            recording = self._get_recording(input_signature, counter_values, tensors)
            static_inputs = [tensor.new_empty(tensor.shape) for tensor in tensors]
            binding = (
                recording,
                BoundProgram(recording.program, [*stack.state_tensors, *static_inputs]),
                static_inputs,
            )
            bindings.append(binding)
        recording, bound_program, static_inputs = binding
        for static_input, tensor in zip(static_inputs, tensors, strict=True):
            static_input.copy_(tensor)
        for slot_index, formula in enumerate(recording.dependence.formulas):
            stack.counter_inputs[:, slot_index] = formula(counter_values)
        bound_program.run_replicas(stack.generators)
        stack.has_gradient = recording.has_gradient
        return bound_program.output.clone()

    def _get_recording(
        self, input_signature: Hashable, counter_values: CounterValues, tensors: Sequence[Tensor]
    ) -> _Recording:
        state_specs = tuple(
            (tensor.shape[1:], tensor.dtype) for tensor in self._stack.state_tensors
        )
        cache_key = self._cache_key, state_specs, input_signature
        _recordings_by_key[cache_key] = branch_recordings = _recordings_by_key.pop(cache_key, [])
        if len(_recordings_by_key) > MAX_CACHED_PROGRAMS:
            del _recordings_by_key[next(iter(_recordings_by_key))]
        for recording in branch_recordings:
            if recording.dependence.is_valid_at(counter_values):
                return recording
        if len(branch_recordings) == MAX_BRANCH_COUNT:
            raise JitUnsupportedError(
                "the loss needs config.step as a Python number; arithmetic, comparisons, min, "
                "max and torch's functions do not"
            )
        branch_recordings.append(self._record_pass(counter_values, tensors))
        return branch_recordings[-1]

    def _record_pass(self, counter_values: CounterValues, tensors: Sequence[Tensor]) -> _Recording:
        dependence, layout_probe = CounterDependence(counter_values), LayoutProbe(self._stack)
        self._run_pass(layout_probe, *tensors)
        single_replica_stack = SingleReplicaStack(self._stack, dependence, layout_probe.layouts)
        static_inputs = [
            tensor.new_empty(1, *tensor.shape[1:]).copy_(tensor[:1]) for tensor in tensors
        ]
        tape = Tape(
            lambda: self._run_pass(single_replica_stack, *static_inputs),
            [*single_replica_stack.state_tensors, *static_inputs],
        )
        dependence.read_slot = None  # release the closure's reference to the stack
        self._check_state()
        return _Recording(
            Program(tape, vectors.get_host_processor()),
            dependence,
            single_replica_stack.has_gradient,
        )


class CudaGraphPass(VmapPass):
    """The GPU executor: the whole stack's pass as a CUDA graph, if it can be captured."""

    warm_up_pass_count = 3
    """The number of uncaptured passes that initialize the libraries and also count as steps."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._side_stream = torch.cuda.Stream(self._stack.device)
        self._call_counts: Counter[Hashable] = Counter()
        self._graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, list[Tensor], Tensor]] = {}
        self._is_capturable = True

    def __call__(self, counter_values: CounterValues, *tensors: Tensor) -> Tensor:
        input_signature = self._get_input_signature(tensors)
        self._call_counts[input_signature] += 1
        if not self._is_capturable:
            return super().__call__(counter_values, *tensors)
        if self._call_counts[input_signature] <= self.warm_up_pass_count:
            return self._run_warm_up(counter_values, tensors)
        if input_signature not in self._graphs:
            graph, static_inputs = torch.cuda.CUDAGraph(), [tensor.clone() for tensor in tensors]
            # The outer context restores the current stream even if the capture fails.
            with self._use_side_stream(), torch.cuda.graph(graph, stream=self._side_stream):
                self._graphs[input_signature] = (
                    graph,
                    static_inputs,
                    self._run_pass(self._stack, *static_inputs),
                )
        graph, static_inputs, output = self._graphs[input_signature]
        for static_input, tensor in zip(static_inputs, tensors, strict=True):
            static_input.copy_(tensor)
        graph.replay()
        return output.clone()

    def _run_warm_up(self, counter_values: CounterValues, tensors: Sequence[Tensor]) -> Tensor:
        """Run the pass uncaptured, and set `_is_capturable`.

        A CUDA graph cannot contain a synchronizing call, and would capture counters as constants.
        """
        with self._use_side_stream(), warnings.catch_warnings(record=True) as caught_warnings:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                output = self._run_pass(self._stack, *tensors)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        has_synchronized = any(
            "called a synchronizing" in str(warning.message) for warning in caught_warnings
        )
        self._is_capturable = not has_synchronized and get_accessed_names(
            self._stack.first_replica.config
        ).isdisjoint(counter_values)
        return output

    @contextmanager
    def _use_side_stream(self) -> Iterator[None]:
        main_stream = torch.cuda.current_stream(self._stack.device)
        self._side_stream.wait_stream(main_stream)
        with torch.cuda.stream(self._side_stream):
            yield
        main_stream.wait_stream(self._side_stream)


EXECUTOR_BY_DEVICE_TYPE: dict[str, type[VmapPass]] = {"cpu": CompiledPass, "cuda": CudaGraphPass}
