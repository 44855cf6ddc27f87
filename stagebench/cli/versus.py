"""The `versus` command, for the user's own training code."""

import shlex
from collections.abc import Mapping
from typing import Annotated, Any

import typer
from typer import Option

from stagebench.cli import common

commands = typer.Typer()
ArmSpace = Annotated[
    list[str] | None,
    Option(metavar="NAME=V,V|LOW..HIGH", help="Values to tune over in one arm only."),
]
SPACE_OPTIONS = ("space", "baseline_space", "idea_space")


@commands.command("versus")
def compare_scripts(
    context: typer.Context,
    better: common.Better,
    baseline: Annotated[
        str | None, Option(help="The baseline's command, with {seed} and any {NAME}.")
    ] = None,
    idea: Annotated[str | None, Option(help="The idea's command.")] = None,
    command: Annotated[str | None, Option(help="One command for both arms.")] = None,
    git: Annotated[
        str | None, Option(metavar="REVISION", help="The baseline revision for the working tree.")
    ] = None,
    validation: Annotated[str | None, Option(metavar="NAME", help="The score to tune on.")] = None,
    test: Annotated[
        str | None,
        Option(metavar="NAME", help='The score to judge. Default: {"validation": …, "test": …}.'),
    ] = None,
    space: common.Space = None,
    baseline_space: ArmSpace = None,
    idea_space: ArmSpace = None,
    across: common.Across = None,
    scale: common.Scale = "raw",
    margin: common.Margin = None,
    require: common.Require = None,
    summary: common.Summary = None,
    name: Annotated[str | None, Option(help="The idea's name in the registry.")] = None,
    track: Annotated[str, Option(help="The task's name in the registry.")] = "versus",
    metric: Annotated[str | None, Option(help="The score's name in the registry.")] = None,
    no_refine: common.NoRefine = False,
    budget: common.Budget = None,
    seeds: common.Seeds = None,
    min_seeds: common.MinSeeds = None,
    max_seeds: common.MaxSeeds = None,
    timeout: Annotated[
        float | None, Option(metavar="SECONDS", help="Timeout of one training.")
    ] = None,
    resume: Annotated[str | None, Option(metavar="STUDY", help="Resume this study.")] = None,
    inputs: common.Inputs = None,
    fresh: common.Fresh = False,
    replicate: common.Replicate = False,
    dry_run: common.DryRun = False,
    workers: common.Workers = None,
    cluster: common.Cluster = None,
    time_limit: common.TimeLimit = None,
    tracking_uri: common.TrackingUri = None,
    as_json: common.Json = False,
    verbose: common.Verbose = False,
) -> None:
    """Tune, pair and judge two commands of your own, or one at two revisions."""
    from stagebench.backends.script.command import parse_values
    from stagebench.options import Options, select_fields
    from stagebench.study.versus import ScriptOptions, run_versus

    option_values: dict[str, Any] = context.params | {
        "how_to_run": _format_command_line(context),
        "spelling": {},
    }
    for option_name in SPACE_OPTIONS:
        value_texts = common.parse_spaces(
            f"--{option_name.replace('_', '-')}", option_values[option_name]
        )
        option_values[option_name] = dict(value_texts)
        for parameter_name, texts in value_texts.items():
            if isinstance(texts, list):
                parsed_values = parse_values(parameter_name, texts)
                option_values[option_name][parameter_name] = parsed_values
                spelling = option_values["spelling"].setdefault(parameter_name, {})
                spelling.update(zip(parsed_values, texts, strict=True))
    with common.report_errors([name or "versus"], as_json=as_json, summary=summary):
        script_options = ScriptOptions(**select_fields(ScriptOptions, option_values))
        options = Options(**select_fields(Options, option_values, excluded_class=ScriptOptions))
        outcome = run_versus(script_options, options, dry_run=dry_run)
    common.report_outcomes([""], [outcome], as_json=as_json, summary=summary)


def _format_command_line(context: typer.Context) -> str:
    """Return the command line, without options that do not define the study.

    The tracking URI is omitted because the URI may contain a password.
    """
    from stagebench.records.secrets import mask_secrets

    arguments = ["stagebench", "versus"]
    option_values: Mapping[str, Any] = context.params
    excluded_options = (
        "tracking_uri",
        "cluster",
        "as_json",
        "summary",
        "resume",
        "time_limit",
        "dry_run",
        "verbose",
    )
    for option in context.command.params:
        option_value = option_values[str(option.name)]
        flag = option.opts[0]
        if option.name in excluded_options or not option_value or option_value == option.default:
            continue
        for element in option_value if isinstance(option_value, list | tuple) else [option_value]:
            arguments += [flag] if element is True else [flag, mask_secrets(str(element))]
    return shlex.join(arguments)
