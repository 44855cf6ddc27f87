"""The `run`, `ablate` and `judge` commands, and their entry point for `mlflow run`."""

import os
import signal
import threading
from pathlib import Path
from time import sleep
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from stagebench.cli import common
from stagebench.errors import BadInput
from stagebench.storage.address import Address

if TYPE_CHECKING:
    import psutil

commands = typer.Typer()


@commands.command("ablate", help="Remove each part of a+b+c, or of one idea, in turn.")
@commands.command()
def run(
    context: typer.Context,
    ideas: Annotated[list[str], Argument(metavar="IDEA...", help="Names, .py files, or a+b.")],
    track: common.Track = None,
    target: common.Target = None,
    task: common.Task = None,
    group: common.Group = None,
    time: common.Time = None,
    drop: common.Drop = None,
    keep: common.Keep = None,
    baseline: common.Baseline = None,
    on: common.On = None,
    across: common.Across = None,
    match: Annotated[
        str | None, Option(metavar="flops", help="Give the cheaper arm the extra steps.")
    ] = None,
    require: common.Require = None,
    summary: common.Summary = None,
    preset: Annotated[str, Option(metavar="quick|reference|default")] = "default",
    space: common.Space = None,
    no_refine: common.NoRefine = False,
    budget: common.Budget = None,
    seeds: common.Seeds = None,
    min_seeds: common.MinSeeds = None,
    max_seeds: common.MaxSeeds = None,
    epochs: Annotated[int | None, Option(help="Epochs for both arms.")] = None,
    steps: Annotated[int | None, Option(help="Steps for both arms, in place of epochs.")] = None,
    engine: Annotated[str, Option(metavar="auto|plain", help="plain never uses the JIT.")] = "auto",
    device: Annotated[
        str, Option(metavar="auto|cpu|cuda", help="auto selects a GPU only for large models.")
    ] = "auto",
    workers: common.Workers = None,
    cluster: common.Cluster = None,
    inputs: common.Inputs = None,
    fresh: common.Fresh = False,
    replicate: common.Replicate = False,
    dry_run: common.DryRun = False,
    time_limit: common.TimeLimit = None,
    tracking_uri: common.TrackingUri = None,
    as_json: common.Json = False,
    verbose: common.Verbose = False,
    launcher_run: Annotated[str | None, Option(hidden=True)] = None,
) -> None:
    """Tune both arms, confirm on fresh paired seeds, and judge. --track A,B is a suite."""
    from stagebench.options import Options, select_fields
    from stagebench.study.commands import run_ablation, run_ideas

    option_values = select_fields(Options, context.params)
    option_values["space"] = common.parse_spaces("--space", space)
    ideas = [*dict.fromkeys(ideas)]
    is_ablation = context.command.name == "ablate"
    if is_ablation and len(ideas) > 1:
        raise BadInput(f"ablate takes one idea: to combine these, pass {'+'.join(ideas)}")
    with common.report_errors(ideas, as_json=as_json, summary=summary):
        if is_ablation:
            outcomes = [run_ablation(ideas[0], Options(**option_values), dry_run=dry_run)]
        else:
            outcomes = run_ideas(ideas, Options(**option_values), dry_run=dry_run)
    common.report_outcomes(ideas, outcomes, as_json=as_json, summary=summary)


@commands.command("judge")
def judge_study(
    study: common.StudyName,
    tracking_uri: common.TrackingUri = None,
    as_json: common.Json = False,
    verbose: common.Verbose = False,
    launcher_run: Annotated[str | None, Option(hidden=True)] = None,
) -> None:
    """Run the comparison stage alone, from the store."""
    from stagebench.study.commands import judge_stored_entry

    with common.guard_command():
        outcome = judge_stored_entry(study, tracking_uri, launcher_run)
    common.print_outcomes([study], [outcome], as_json=as_json)


@commands.command(
    "project",
    hidden=True,
    context_settings={"allow_extra_args": True, "ignore_unknown_options": True},
)
def run_project_entry_point(context: typer.Context) -> None:
    """Run `COMMAND NAME --key value…` for MLproject. Unknown keys are hyperparameters."""
    root_command: Any = context.find_root().command
    command_name, positional_argument, *option_arguments = context.args
    command = root_command.get_command(context, command_name)
    parameters_by_flag = {
        flag: parameter for parameter in command.params for flag in parameter.opts
    }
    arguments = []
    for option_name, option_value in zip(
        option_arguments[::2], option_arguments[1::2], strict=True
    ):
        flag = option_name.replace("_", "-")
        if flag not in parameters_by_flag:
            arguments += ["--space", f"{option_name.removeprefix('--')}={option_value}"]
        elif flag in ("--drop", "--keep", "--inputs"):  # `mlflow run` accepts each -P key only once
            arguments += [
                argument
                for list_element in option_value.split(",")
                for argument in (flag, list_element)
            ]
        elif not getattr(parameters_by_flag[flag], "is_flag", False):
            arguments += [flag, option_value]
        elif option_value.lower() in ("true", "yes", "1"):
            arguments.append(flag)
        elif option_value.lower() not in ("false", "no", "0"):
            raise BadInput(
                f"{option_name.removeprefix('--')} must be true or false, got {option_value!r}"
            )
    if run_id := os.environ.pop("MLFLOW_RUN_ID", None):
        arguments += ["--launcher-run", run_id]
        if launcher := _find_launcher():
            threading.Thread(target=_terminate_with_launcher, args=[launcher], daemon=True).start()
            # This process runs in the project directory; the URI is relative to the launcher's.
            os.environ["MLFLOW_TRACKING_URI"] = Address.from_location(
                None, Path(launcher.cwd())
            ).uri
    command.main([*arguments, "--", positional_argument], prog_name=f"stagebench {command_name}")


def _find_launcher() -> "psutil.Process | None":
    import psutil

    return next(
        (process for process in psutil.Process().parents() if process.name() not in ("bash", "sh")),
        None,
    )


def _terminate_with_launcher(launcher: "psutil.Process") -> None:
    """Terminate this process when `launcher` exits, since `mlflow run` does not forward signals."""
    import psutil

    while launcher in psutil.Process().parents():
        sleep(0.5)
    os.kill(os.getpid(), signal.SIGTERM)
