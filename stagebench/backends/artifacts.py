"""Transfer a training's artifacts to the driver through the job's output directory."""

from dataclasses import replace
from pathlib import Path

from stagebench.execution.directories import write_files
from stagebench.records.training import Result, Spec


def save_artifacts(spec: Spec, training_result: Result, output_directory: Path | None) -> Result:
    """Move `training_result.files` to `output_directory / spec.key`, and return the result."""
    if output_directory is None:
        return training_result
    write_files(output_directory / spec.key, training_result.files)
    return replace(training_result, files={})
