"""Symbolic `config.step` and `config.epoch`, used while a pass is recorded.

A recording must be valid for later steps too, so the loss receives a `Formula` instead of a number:
a function of the counters. A formula combined with a tensor becomes an input that is
recomputed at each step. Where Python needs a concrete value, as in `min` or `if`, the recording is
guarded on that value, and steps with another value use a separate recording.
"""

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from stagebench.errors import JitUnsupportedError

CounterValues = Mapping[str, int]
CounterFunction = Callable[[CounterValues], Any]
SLOT_COUNT = 32


class CounterDependence:
    """The formulas and guards through which one recording depends on the counters."""

    def __init__(self, counter_values: CounterValues) -> None:
        self.counter_values = counter_values
        self.formulas: list[CounterFunction] = []
        self._guards: list[tuple[CounterFunction, Any]] = []
        self.read_slot: Callable[[int, float], Tensor] | None = None
        """A callback that writes a value to a slot and returns the slot's input tensor."""

    def create_counter(self, counter_name: str) -> "Formula":
        return Formula(self, operator.itemgetter(counter_name))

    def is_valid_at(self, counter_values: CounterValues) -> bool:
        return all(
            formula(counter_values) == guarded_value for formula, guarded_value in self._guards
        )

    def specialize_value(self, formula: CounterFunction) -> Any:
        """Return the current value of `formula`, and guard the recording on that value."""
        concrete_value = formula(self.counter_values)
        self._guards.append((formula, concrete_value))
        return concrete_value

    def to_input(self, formula: CounterFunction) -> Tensor:
        if formula not in self.formulas:
            if len(self.formulas) == SLOT_COUNT:
                raise JitUnsupportedError(
                    f"more than {SLOT_COUNT} scalars in the loss depend on config.step"
                )
            self.formulas.append(formula)
        assert self.read_slot
        return self.read_slot(self.formulas.index(formula), formula(self.counter_values))


class Formula:
    """A symbolic number: a function of the counters that supports numeric operators."""

    def __init__(self, dependence: CounterDependence, evaluate_formula: CounterFunction) -> None:
        self._dependence, self._evaluate_formula = dependence, evaluate_formula

    def __bool__(self) -> bool:
        return self._specialize_value(bool)

    def __int__(self) -> int:
        return self._specialize_value(int)

    def __index__(self) -> int:
        return self._specialize_value(operator.index)

    def __float__(self) -> float:
        return self._specialize_value(float)

    def __hash__(self) -> int:
        return self._specialize_value(hash)

    def __format__(self, format_spec: str) -> str:
        return self._specialize_value(lambda concrete_value: format(concrete_value, format_spec))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*substitute_formulas(args), **substitute_formulas(kwargs or {}))

    def _specialize_value(self, convert_value: Callable[[Any], Any]) -> Any:
        return self._dependence.specialize_value(
            lambda counter_values: convert_value(self._evaluate_formula(counter_values))
        )

    def _apply_operator(self, operator_function: Callable[..., Any], *operands: Any) -> Any:
        if any(isinstance(operand, Tensor) for operand in operands):
            return operator_function(*substitute_formulas(operands))

        def evaluate_formula(counter_values: CounterValues) -> Any:
            return operator_function(
                *(
                    operand._evaluate_formula(counter_values)
                    if isinstance(operand, Formula)
                    else operand
                    for operand in operands
                )
            )

        # Evaluate eagerly, so that any exception is raised at the call site in user code.
        evaluate_formula(self._dependence.counter_values)
        return Formula(self._dependence, evaluate_formula)


def substitute_formulas(arguments: Any) -> Any:
    """Return `arguments` with each `Formula` replaced by an input tensor."""
    if isinstance(arguments, Formula):
        return arguments._dependence.to_input(arguments._evaluate_formula)
    if type(arguments) in (tuple, list):
        return type(arguments)(map(substitute_formulas, arguments))
    if type(arguments) is dict:
        return {
            argument_name: substitute_formulas(argument)
            for argument_name, argument in arguments.items()
        }
    return arguments


def _define_operator(
    operator_name: str, operator_function: Callable[..., Any], *, is_reflected: bool = False
) -> None:
    def apply_operator(self: Formula, *operands: Any) -> Any:
        return self._apply_operator(
            operator_function, *((*operands, self) if is_reflected else (self, *operands))
        )

    setattr(
        Formula, f"__r{operator_name}__" if is_reflected else f"__{operator_name}__", apply_operator
    )


for _operator_name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    _define_operator(_operator_name, getattr(operator, _operator_name))
    _define_operator(_operator_name, getattr(operator, _operator_name), is_reflected=True)
for _operator_name in ("lt", "le", "eq", "ne", "gt", "ge", "neg", "pos", "abs"):
    _define_operator(_operator_name, getattr(operator, _operator_name))
for _rounding_function in (round, math.floor, math.ceil):
    _define_operator(_rounding_function.__name__, _rounding_function)
