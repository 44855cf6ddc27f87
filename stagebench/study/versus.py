"""The request of `versus`, whose studies the script backend trains."""

import re
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from stagebench.backends.script.backend import ScriptArms, ScriptBackend
from stagebench.backends.script.command import Command, parse_values
from stagebench.backends.script.git_checkout import create_checkouts, get_branch_name
from stagebench.backends.script.jobs import make_worker_environment
from stagebench.backends.script.runner import Function, Script, Settings
from stagebench.errors import BadInput, unwrap_outcomes
from stagebench.idea.module_state import build_overrides
from stagebench.options import Options
from stagebench.records.base import ARMS, Arm, Better, Scale, Value
from stagebench.records.plan import parse_declared_metric
from stagebench.records.space import as_space
from stagebench.storage.address import Address
from stagebench.study.launch import run_requests, start_workers
from stagebench.study.requests import request_study

MAX_NAME_LENGTH = 200


@dataclass(frozen=True, kw_only=True)
class ScriptOptions:
    """The keyword arguments specific to `stagebench.versus`; see docs/own-script.md."""

    better: Better
    baseline: Function | str | None = None
    idea: Function | str | None = None
    command: str | None = None
    git: str | None = None
    baseline_space: Mapping[str, Any] | None = None
    idea_space: Mapping[str, Any] | None = None
    validation: str | None = None
    test: str | None = None
    scale: Scale = "raw"
    margin: float | None = None
    name: str | None = None
    track: str = "versus"
    metric: str | None = None
    timeout: float | None = None
    how_to_run: str = "stagebench.versus(…)"
    spelling: Mapping[str, Mapping[Value, str]] = field(default_factory=dict)
    """The original command-line text of each hyperparameter's values."""

    def __post_init__(self) -> None:
        if self.timeout is not None and not 0 < self.timeout < 1e8:
            raise BadInput(f"timeout must be in (0, 1e8) seconds, got {self.timeout}")
        if self.validation and not self.test:
            raise BadInput("--validation requires --test, which names the score that is judged")


def run_versus(script_options: ScriptOptions, options: Options, *, dry_run: bool = False) -> Any:
    """Run the script comparison, and return its study, ladder or dry-run estimate."""
    if script_options.git and options.cluster:
        raise BadInput("--git creates local checkouts, so it cannot use a cluster")
    if isinstance(options.across, str):  # a command receives each value with its original spelling
        axis_name, value_texts = options.ladder_axis
        axis_values = parse_values(axis_name, value_texts)
        text_by_value = {
            **script_options.spelling,
            axis_name: dict(zip(axis_values, value_texts, strict=True)),
        }
        script_options = replace(script_options, spelling=text_by_value)
        options = replace(options, across={axis_name: axis_values})
    script_arms = _build_script_arms(script_options)
    with ExitStack() as exit_stack:
        if script_options.git:
            address = Address.from_location(options.tracking_uri)
            checkouts, revisions = exit_stack.enter_context(
                create_checkouts(script_options.git, address)
            )
            scripts = {
                arm: replace(script, checkout=checkouts[arm])
                for arm, script in script_arms.scripts.items()
                if isinstance(script, Command)
            }
            script_arms = replace(script_arms, scripts=scripts, revisions=revisions)
        job_queue = exit_stack.enter_context(
            start_workers(options, make_worker_environment(options.workers))
        )
        make_backend = partial(ScriptBackend, job_queue, arms=script_arms)
        idea_name = script_arms.names["idea"]
        request = request_study(make_backend, options, idea_name, script_options.how_to_run)
        outcomes = run_requests([request], options, job_queue, dry_run=dry_run)
    return unwrap_outcomes([idea_name], outcomes)[0]


def _build_script_arms(options: ScriptOptions) -> ScriptArms:
    scripts = {arm: _make_script(arm, options) for arm in ARMS}
    metric = parse_declared_metric(
        options.metric or _derive_metric_name(options.test),
        better=options.better,
        scale=options.scale,
        margin=options.margin,
    )
    return ScriptArms(
        scripts=scripts,
        names=_get_arm_names(options),
        arm_spaces={
            "baseline": as_space(options.baseline_space or {}),
            "idea": as_space(options.idea_space or {}),
        },
        track=options.track,
        metric=metric,
        settings=Settings(metric.name, options.timeout, options.validation, options.test),
        overrides=build_overrides(
            [script for script in scripts.values() if not isinstance(script, Command)]
        ),
    )


def _make_script(arm: Arm, options: ScriptOptions) -> Script:
    script = (options.baseline if arm == "baseline" else options.idea) or options.command
    if isinstance(script, str):
        return Command(script, options.spelling)
    if script is None:
        raise BadInput("pass --baseline and --idea, or --command for both")
    if options.git or not callable(script):
        expected_type = "a command" if options.git else "a function or a command"
        raise BadInput(f"the {arm} must be {expected_type}, got {script!r}")
    return script


def _get_arm_names(options: ScriptOptions) -> dict[Arm, str]:
    idea_name = options.name or getattr(options.idea, "__name__", None)
    if options.git and not idea_name:
        branch_name = get_branch_name()
        idea_name = "the working tree" if branch_name in (options.git, "HEAD") else branch_name
    arm_names: dict[Arm, str] = {"baseline": options.git or "baseline", "idea": idea_name or "idea"}
    for name in (*arm_names.values(), options.track):
        if not 0 < len(name) <= MAX_NAME_LENGTH:
            raise BadInput(
                f"an arm or track name must have 1 to {MAX_NAME_LENGTH} characters, got {len(name)}"
            )
    return arm_names


def _derive_metric_name(test_score_name: str | None) -> str:
    """Derive a metric name from `test_score_name` ("test/loss" gives "loss"), or "score"."""
    metric_name = re.sub(r"\W+", "_", test_score_name or "", flags=re.ASCII).strip("_")
    metric_name = re.sub("^test_|_test$", "", metric_name, flags=re.IGNORECASE)
    return (
        metric_name[:100]
        if metric_name[:1].isalpha() and metric_name.lower() != "test"
        else "score"
    )
