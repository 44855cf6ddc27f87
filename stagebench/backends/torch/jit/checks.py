"""Precondition checks that disable the JIT, each with an actionable error message.

A reference run is a single training. It verifies the replay only of Python code that behaves
identically in every training, so most of these checks reject code that might not.
"""

from collections.abc import Collection

from torch import nn

from stagebench.backends.torch.jit import internals
from stagebench.backends.torch.loop import Training
from stagebench.errors import JitUnsupportedError
from stagebench.idea.base import as_list, needs_closure, overrides_hook
from stagebench.idea.fingerprint import Fingerprint
from stagebench.records.config import get_accessed_names


def require_representable(training: Training) -> None:
    """Raise `JitUnsupportedError` if a stack cannot represent `training`."""
    for hook_name in ("train_step", "after_epoch"):
        if overrides_hook(training.idea, hook_name):
            raise JitUnsupportedError(f"the idea overrides {hook_name}()")
    weights = list(training.model.parameters())
    if any(map(nn.parameter.is_lazy, weights)):
        raise JitUnsupportedError("the model has lazy layers")
    dtypes = {weight.dtype for weight in weights if weight.requires_grad}
    if len(dtypes) != 1 or not dtypes.pop().is_floating_point:
        raise JitUnsupportedError(
            "the model's trained parameters do not share one floating-point dtype"
        )
    if any(internals.iter_backward_hooks(training.model)):
        raise JitUnsupportedError("the model has a backward hook")
    weight_ids = set(map(id, weights))
    for optimizer in as_list(training.optimizer):
        if needs_closure(optimizer):
            raise JitUnsupportedError("the optimizer needs a closure to re-evaluate the loss")
        param_groups = getattr(optimizer, "param_groups", ())
        if any(
            id(weight) not in weight_ids
            for param_group in param_groups
            for weight in param_group["params"]
        ):
            raise JitUnsupportedError("the optimizer has parameters that are not in the model")


def require_equal_fingerprints(fingerprints: Collection[Fingerprint]) -> None:
    """Raise `JitUnsupportedError` if `fingerprints` differ.

    A stack uses the first replica's Python objects for all replicas.
    """
    if len(set(fingerprints)) > 1:
        raise JitUnsupportedError(
            "the code has Python state that differs between trainings or cannot be compared"
        )


def require_unchanged_state(
    initial_fingerprint: Fingerprint, current_fingerprint: Fingerprint
) -> None:
    if not current_fingerprint.is_unmodified_since(initial_fingerprint):
        raise JitUnsupportedError(
            "a training step changes Python state, or replaces or freezes a tensor; "
            "to count steps, read config.step"
        )


def require_unchanged_rng(initial_digest: int, current_digest: int) -> None:
    if initial_digest != current_digest:
        raise JitUnsupportedError(
            "the code draws random numbers in a hook, or from NumPy or `random`"
        )


def require_lr_unread(training: Training) -> None:
    if "lr" in get_accessed_names(training.config):
        raise JitUnsupportedError("building the model reads config.lr at some seeds only")
