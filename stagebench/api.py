"""The functions that run studies. docs/reference.md describes their keywords.

Each function imports its implementation lazily, so that the workers start before MLflow loads.
"""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stagebench.logs import log_verbosely
from stagebench.options import IdeaName, Options, select_fields
from stagebench.records.base import Better, Scale
from stagebench.records.plan import RequirementName

if TYPE_CHECKING:
    from stagebench.records.reproduction import Reproduction
    from stagebench.storage.families import Family
    from stagebench.storage.studies import Study


def run(
    idea: IdeaName | Sequence[IdeaName],
    *,
    track: IdeaName | Sequence[IdeaName] | None = None,
    target: str | None = None,
    task: str | None = None,
    group: str | None = None,
    time: str | None = None,
    drop: str | Sequence[str] = (),
    keep: str | Sequence[str] = (),
    baseline: IdeaName | Sequence[IdeaName] | None = None,
    on: IdeaName | Sequence[IdeaName] | None = None,
    across: str | Mapping[str, Sequence[Any]] | None = None,
    match: str | None = None,
    preset: str = "default",
    epochs: int | None = None,
    steps: int | None = None,
    engine: str = "auto",
    device: str = "auto",
    require: RequirementName | None = None,
    space: Mapping[str, Any] | None = None,
    no_refine: bool = False,
    budget: int | None = None,
    seeds: int | None = None,
    min_seeds: int | None = None,
    max_seeds: int | None = None,
    workers: int | None = None,
    cluster: str | None = None,
    inputs: str | Path | Sequence[str | Path] = (),
    fresh: bool = False,
    replicate: bool = False,
    resume: str | None = None,
    dry_run: bool = False,
    time_limit: float | str | None = None,
    tracking_uri: str | Path | None = None,
    quiet: bool = False,
    verbose: bool = False,
) -> Any:
    """Run a study of `idea`, or of a list of ideas that share the workers and the baseline.

    Returns a `Study`; a `Family` for several tracks or `across`; a `DryRunEstimate` for each study
    in a dry run; and a list of these results if `idea` is a list.
    """
    options = Options(**select_fields(Options, locals()))
    from stagebench.study.commands import run_ideas

    ideas: Sequence[Any] = idea if isinstance(idea, list | tuple) else [idea]
    with log_verbosely(verbose):
        study_results = run_ideas(ideas, options, dry_run=dry_run)
    return study_results if ideas is idea else study_results[0]


def ablate(
    idea: IdeaName,
    *,
    track: IdeaName | Sequence[IdeaName] | None = None,
    target: str | None = None,
    task: str | None = None,
    group: str | None = None,
    time: str | None = None,
    drop: str | Sequence[str] = (),
    keep: str | Sequence[str] = (),
    baseline: IdeaName | Sequence[IdeaName] | None = None,
    on: IdeaName | Sequence[IdeaName] | None = None,
    across: str | Mapping[str, Sequence[Any]] | None = None,
    match: str | None = None,
    preset: str = "default",
    epochs: int | None = None,
    steps: int | None = None,
    engine: str = "auto",
    device: str = "auto",
    require: RequirementName | None = None,
    space: Mapping[str, Any] | None = None,
    no_refine: bool = False,
    budget: int | None = None,
    seeds: int | None = None,
    min_seeds: int | None = None,
    max_seeds: int | None = None,
    workers: int | None = None,
    cluster: str | None = None,
    inputs: str | Path | Sequence[str | Path] = (),
    fresh: bool = False,
    replicate: bool = False,
    resume: str | None = None,
    dry_run: bool = False,
    time_limit: float | str | None = None,
    tracking_uri: str | Path | None = None,
    quiet: bool = False,
    verbose: bool = False,
) -> Any:
    """Run an ablation of each component of `idea`: `a+b+c`, or an idea with `neutral` values.

    Returns a `Family`, or in a dry run a `DryRunEstimate` for each component.
    """
    options = Options(**select_fields(Options, locals()))
    from stagebench.study.commands import run_ablation

    with log_verbosely(verbose):
        return run_ablation(idea, options, dry_run=dry_run)


def versus(
    baseline: Callable[[Any, int], Any] | str | None = None,
    idea: Callable[[Any, int], Any] | str | None = None,
    *,
    better: Better,
    git: str | None = None,
    command: str | None = None,
    baseline_space: Mapping[str, Any] | None = None,
    idea_space: Mapping[str, Any] | None = None,
    across: str | Mapping[str, Sequence[Any]] | None = None,
    validation: str | None = None,
    test: str | None = None,
    scale: Scale = "raw",
    margin: float | None = None,
    name: str | None = None,
    track: str = "versus",
    metric: str | None = None,
    timeout: float | None = None,
    require: RequirementName | None = None,
    space: Mapping[str, Any] | None = None,
    no_refine: bool = False,
    budget: int | None = None,
    seeds: int | None = None,
    min_seeds: int | None = None,
    max_seeds: int | None = None,
    workers: int | None = None,
    cluster: str | None = None,
    inputs: str | Path | Sequence[str | Path] = (),
    fresh: bool = False,
    replicate: bool = False,
    resume: str | None = None,
    dry_run: bool = False,
    time_limit: float | str | None = None,
    tracking_uri: str | Path | None = None,
    quiet: bool = False,
    verbose: bool = False,
) -> Any:
    """Run a study of two functions `(config, seed) -> (validation, test)`, or of two commands.

    With `git`, the baseline runs in that revision and the idea in the working tree, and `command`
    is the command of both arms. Both arms sweep `space`. The return value is the same as that of
    `run`. See docs/own-script.md.
    """
    keywords = dict(locals())
    from stagebench.study.versus import ScriptOptions, run_versus

    script_options = ScriptOptions(**select_fields(ScriptOptions, keywords))
    options = Options(**select_fields(Options, keywords, excluded_class=ScriptOptions))
    with log_verbosely(verbose):
        return run_versus(script_options, options, dry_run=dry_run)


def judge(study: str, *, tracking_uri: str | Path | None = None) -> "Study | Family":
    """Recompute the verdict of `study`, a study or a family, from stored results only."""
    from stagebench.study.commands import judge_stored_entry

    return judge_stored_entry(study, tracking_uri)


def reproduce(
    study: str,
    *,
    track: str | Path | None = None,
    workers: int | None = None,
    tracking_uri: str | Path | None = None,
    quiet: bool = False,
    verbose: bool = False,
) -> "Reproduction | list[Reproduction]":
    """Retrain `study` by executing its stored code. The store must be trusted.

    `track` is the current path of the study's table or text. Returns a list for a family.
    The store is not modified.
    """
    from stagebench.study.reproduction import load_reproducible_studies, reproduce_study

    with log_verbosely(verbose):
        reproductions = [
            reproduce_study(stored_study, track=track, workers=workers, quiet=quiet)
            for stored_study in load_reproducible_studies(study, tracking_uri)
        ]
    return reproductions if len(reproductions) > 1 else reproductions[0]
