"""Extend or inspect a model while preserving other ideas' modifications."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast

from torch import nn

from stagebench.errors import BadInput

M = TypeVar("M", bound=nn.Module)


def extend(module: nn.Module, mixin_class: type[M], **attributes: Any) -> M:
    """Add the methods of `mixin_class`, and `attributes`, to `module`, in place.

    In the methods of `mixin_class`, `super()` resolves to the module's previous class.
    """
    if "__init__" in vars(mixin_class):
        raise BadInput(
            f"extend() does not call __init__: pass {mixin_class.__name__}'s layers as keywords"
        )
    for attribute_name, attribute_value in attributes.items():
        if hasattr(module, attribute_name):
            raise BadInput(
                f"{mixin_class.__name__} adds {attribute_name}, which already exists on the "
                "module: rename the attribute"
            )
        setattr(module, attribute_name, attribute_value)
    original_class = type(module)
    if issubclass(mixin_class, original_class):
        module.__class__ = mixin_class
    else:
        class_name = mixin_class.__name__ + original_class.__name__
        module.__class__ = type(
            class_name, (mixin_class, original_class), {"__module__": mixin_class.__module__}
        )
    return cast(M, module)


@contextmanager
def outputs_of(module: nn.Module, method: str = "forward") -> Iterator[list[Any]]:
    """Yield a list that collects the return value of each call to `method` inside the block."""
    outputs: list[Any] = []
    original_method = getattr(module, method)
    had_instance_attribute = method in vars(module)

    def record_output(*args: Any, **kwargs: Any) -> Any:
        outputs.append(original_method(*args, **kwargs))
        return outputs[-1]

    vars(module)[method] = record_output
    try:
        yield outputs
    finally:
        del vars(module)[method]
        if had_instance_attribute:
            vars(module)[method] = original_method
