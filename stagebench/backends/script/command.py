"""A user's command template, its placeholders, and the checkout in which it runs."""

import re
import shlex
import shutil
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from stagebench.errors import BadInput
from stagebench.records.base import Value
from stagebench.records.secrets import mask_secrets
from stagebench.records.space import is_open_ended
from stagebench.records.training import Spec

_PLACEHOLDER = re.compile(r"\{([A-Za-z][\w.]*)\}")
_PADDED_NUMBER = re.compile(r"[-+]?0\d.*|[-+]?[1-9]\d*\.\d+0|.*_.*")
"""Matches text such as 007 or 1.10, which is usually an identifier rather than a number."""


def parse_values(hyperparameter_name: str, value_texts: Sequence[str]) -> list[Any]:
    """Return `value_texts` as numbers if the conversion is lossless, otherwise as strings.

    A command always receives the original text of each value.
    """
    for number_type in (int, float):
        with suppress(ValueError):
            numbers = [number_type(value_text) for value_text in value_texts]
            is_canonical = not any(
                _PADDED_NUMBER.fullmatch(value_text) or value_text[-1].isalpha()
                for value_text in value_texts
            )
            if is_open_ended(hyperparameter_name) or (
                is_canonical and len(set(numbers)) == len(set(value_texts))
            ):
                return numbers
    return list(value_texts)


@dataclass(frozen=True)
class Checkout:
    """A copy of a repository's files at `root`, used instead of the user's working `tree`."""

    tree: str
    root: str
    working_directory: str
    """The directory in which the command runs."""
    digest: str
    """The digest of the checkout's contents."""
    differing_files: tuple[str, ...] = ()
    """The files in `tree` that differ in this checkout or are missing from it."""

    def redirect_paths(self, text: str) -> str:
        """Return `text` with each path under `tree` rewritten to the same path under `root`."""
        tree_pattern = rf"""(?<![\w./-]){re.escape(self.tree)}(?=$|[/:;"')\n]| [-&|;>])"""
        return re.sub(tree_pattern, lambda _: self.root, text)


@dataclass(frozen=True)
class Command:
    """A command line template for each training, with placeholders such as {seed}."""

    text: str
    spelling: Mapping[str, Mapping[Value, str]] = field(default_factory=dict)
    """The original text of each hyperparameter value, by name and parsed value."""
    checkout: Checkout | None = None

    def parse_placeholders(self, arm: str, hyperparameter_names: Collection[str]) -> set[str]:
        """Validate the command and return its placeholder names. Raise BadInput if invalid."""
        try:
            arguments = shlex.split(self.text)
        except ValueError as error:
            raise BadInput(f"the {arm}'s command cannot be parsed: {error}") from None
        placeholder_names = set(_PLACEHOLDER.findall(self.text))
        if "seed" not in placeholder_names:
            raise BadInput(f"the {arm}'s command needs a {{seed}} placeholder")
        for placeholder_name in placeholder_names - {"seed", *hyperparameter_names}:
            if (
                "." not in placeholder_name and f"${{{placeholder_name}}}" not in self.text
            ):  # Hydra's interpolation syntax
                raise BadInput(
                    f"the {arm}'s command has {{{placeholder_name}}}, "
                    "but the space has no such hyperparameter"
                )
        if not shutil.which(arguments[0]):
            raise BadInput(
                f"the {arm}'s command starts with {mask_secrets(arguments[0])!r}, "
                "which is not an executable"
            )
        return placeholder_names

    def build_arguments(self, spec: Spec) -> list[str]:
        """Return the command's arguments with the config and seed of `spec` substituted.

        Substitution follows splitting and no shell runs, so a value stays within one argument.
        """
        value_by_placeholder = {**spec.config, "seed": spec.seed}
        text_by_placeholder = {
            name: self.spelling.get(name, {}).get(value, str(value))
            for name, value in value_by_placeholder.items()
        }
        argument_templates = shlex.split(self.text)
        arguments = [
            _PLACEHOLDER.sub(lambda match: text_by_placeholder.get(match[1], match[0]), template)
            for template in argument_templates
        ]
        return [*map(self.checkout.redirect_paths, arguments)] if self.checkout else arguments
