"""The part of every cache key that identifies stagebench's training code."""

from functools import cache

from stagebench.cache import tracer
from stagebench.records.base import compute_content_digest, compute_json_digest
from stagebench.user_code import PACKAGE

NON_TRAINING_PACKAGES = {
    *("bundled_ideas", "cli", "meta", "protocol", "reporting", "results", "stats", "storage"),
    "study",
}
"""The packages that no training's result depends on. Every other module is digested."""


@cache
def compute_package_digest() -> str:
    with tracer.pause_tracing():
        source_files = sorted(PACKAGE.rglob("*.py"))
        package_names = (file.relative_to(PACKAGE).parts[0] for file in source_files)
        file_package_pairs = zip(source_files, package_names, strict=True)
        return compute_json_digest(
            [
                compute_content_digest(file)
                for file, package_name in file_package_pairs
                if package_name not in NON_TRAINING_PACKAGES
            ]
        )
