"""The provenance needed to rerun a study: its command, package versions and git commit."""

import importlib.metadata
import platform
import subprocess
from contextlib import suppress
from functools import cache

from stagebench.records.log import Provenance
from stagebench.records.secrets import mask_secrets
from stagebench.records.source_code import SourceCode

PACKAGES = ("stagebench", "torch", "numpy", "llvmlite", "optuna", "mlflow")


def collect_provenance(command: str, source_code: SourceCode | None) -> Provenance:
    directory = source_code.studied_sources[-1].folder if source_code else "."
    return Provenance(
        command=mask_secrets(command),
        versions=get_package_versions(),
        git_commit=_get_git_commit(directory),
    )


@cache
def get_package_versions() -> dict[str, str]:
    package_versions = {"python": platform.python_version()}
    for package_name in PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            package_versions[package_name] = importlib.metadata.version(package_name)
    return package_versions


def _get_git_commit(directory: str) -> str | None:
    """Return the HEAD commit, with the suffix -dirty if tracked files are modified, or None."""

    def run_git(*arguments: str) -> str:
        command = ["git", "--no-optional-locks", *arguments]  # do not write to the index
        return subprocess.run(command, cwd=directory, capture_output=True, text=True).stdout.strip()

    with suppress(OSError):
        if commit := run_git("rev-parse", "--verify", "--quiet", "HEAD"):
            return commit + ("-dirty" if run_git("status", "--porcelain", "-uno") else "")
    return None
