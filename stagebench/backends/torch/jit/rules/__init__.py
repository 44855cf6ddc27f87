"""Batching rules for the PyTorch calls whose `vmap` rule is missing, slow or incorrect."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from stagebench.backends.torch.jit import internals
from stagebench.backends.torch.jit.counters import Formula, substitute_formulas
from stagebench.backends.torch.jit.rules import (
    convolution,
    gradients,
    layers,
    pooling,
    random_ops,
    recurrent,
)
from stagebench.backends.torch.jit.rules.batching import Batching, Rule

RULES: dict[Callable[..., Any], Rule] = (
    layers.RULES
    | convolution.RULES
    | pooling.RULES
    | recurrent.RULES
    | random_ops.RULES
    | gradients.RULES
)


class Rules(TorchFunctionMode):
    """A torch function mode that applies `RULES`, and must be entered inside `vmap`.

    If a rule returns `NotImplemented`, the call falls back to `vmap`.
    """

    def __init__(self, batching: Batching) -> None:
        super().__init__()
        self.batching = batching

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func in (torch.tensor, torch.as_tensor) and args and isinstance(args[0], Formula):
            return substitute_formulas(args[0])
        args, kwargs = substitute_formulas(args), substitute_formulas(kwargs or {})
        rule = RULES.get(func)
        if rule is not None and self.batching.is_innermost:
            rule_result = rule(self.batching, *args, **kwargs)
            if rule_result is not NotImplemented:
                return rule_result
        elif func in layers.COMPOSITE_FUNCTIONS:
            with self:
                return internals.strip_mode_dispatch(func)(*args, **kwargs)
        return func(*args, **kwargs)
