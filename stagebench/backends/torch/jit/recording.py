"""`Stack` subclasses that record a pass without modifying the original stack."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from stagebench.backends.torch.jit.counters import CounterDependence
from stagebench.backends.torch.jit.rules.batching import Batching, Layouts
from stagebench.backends.torch.jit.stack import Stack
from stagebench.tracks.streams import Stream


class SingleReplicaStack(Stack):
    """A stack with a copy of the first replica's tensors, and with symbolic counters."""

    def __init__(self, stack: Stack, dependence: CounterDependence, layouts: Layouts) -> None:
        vars(self).update(vars(stack))
        self.replicas = stack.replicas[:1]
        self.weights, self.gradients = stack.weights[:1].clone(), stack.gradients[:1].clone()
        self.leaf_tensors, self.gradient_views = (
            self.create_leaf_tensors(),
            stack.split_views(self.gradients),
        )
        self.buffers = [stacked_tensor[:1].clone() for stacked_tensor in stack.buffers]
        self.counter_inputs, self.layouts = stack.counter_inputs[:1].clone(), layouts
        self._dependence = dependence
        self._untraced_counter_inputs = self.counter_inputs.numpy()

    def get_config_overrides(self, batching: Batching) -> dict[str, Callable[[], Any]]:
        def read_slot(slot_index: int, slot_value: float) -> Tensor:
            self._untraced_counter_inputs[0, slot_index] = slot_value
            return batching.wrap_tensor(self.counter_inputs)[slot_index].clone()

        self._dependence.read_slot = read_slot
        counter_names = self._dependence.counter_values.keys() - self.first_replica.values.keys()
        counter_factories = {
            counter_name: partial(self._dependence.create_counter, counter_name)
            for counter_name in counter_names
        }
        return super().get_config_overrides(batching) | counter_factories


class LayoutProbe(Stack):
    """A stack that runs a pass in eager PyTorch to record the strides of each dropout input.

    torch samples a dropout mask in memory order, and a stack uses different memory layouts.
    """

    def __init__(self, stack: Stack) -> None:
        vars(self).update(vars(stack))
        self.layouts = defaultdict(list)

    def map_replicas(self, function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        stacked_tensors = [self.weights, *self.buffers]
        saved_tensors = [stacked_tensor.clone() for stacked_tensor in stacked_tensors]
        with Stream(0, "rehearsal"), _DropoutLayoutRecorder(self.layouts):
            output = function(*(tensor[0].clone() for tensor in tensors))
        for stacked_tensor, saved_tensor in zip(stacked_tensors, saved_tensors, strict=True):
            stacked_tensor.copy_(saved_tensor)
        return output

    def backward(self, losses: Tensor) -> None:
        pass


class _DropoutLayoutRecorder(TorchFunctionMode):
    def __init__(self, layouts: Layouts) -> None:
        super().__init__()
        self._layouts = layouts

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is functional.dropout:
            self._layouts[args[0].shape].append(torch.empty_like(args[0]).stride())
        return func(*args, **(kwargs or {}))
