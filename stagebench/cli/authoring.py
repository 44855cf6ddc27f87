"""The `new`, `check`, `ideas` and `tracks` commands."""

import re
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument

from stagebench.cli import common
from stagebench.errors import BadInput

commands = typer.Typer()


@commands.command("new")
def create_idea_file(name: Annotated[str, Argument(help="Letters, digits and _.")]) -> None:
    """Write a working idea file to ./ideas/NAME.py."""
    if not re.fullmatch(r"[A-Za-z]\w{0,63}", name, flags=re.ASCII):
        raise BadInput(f"name must be a letter followed by letters, digits or _, got {name!r}")
    path = Path("ideas", f"{name}.py")
    if path.exists():
        raise BadInput(f"{path} already exists")
    template = (Path(__file__).parents[1] / "idea" / "template.py.txt").read_text()
    path.parent.mkdir(exist_ok=True)
    path.write_text(template.replace("CLASS_NAME", name.title().replace("_", "") + "Idea"))
    print(f"Wrote {path}. Next: stagebench check {name}, then stagebench run {name}")


@commands.command("check")
def validate_idea(
    idea: Annotated[str, Argument(help="A name, or the path of a .py file.")],
    track: common.Track = None,
    target: common.Target = None,
    task: common.Task = None,
    group: common.Group = None,
    time: common.Time = None,
    drop: common.Drop = None,
    keep: common.Keep = None,
    baseline: common.Baseline = None,
    on: common.On = None,
    as_json: common.Json = False,
    verbose: common.Verbose = False,
) -> None:
    """Validate an idea in seconds. Exits with 1 if a check fails."""
    from stagebench.options import Options
    from stagebench.reporting import terminal
    from stagebench.study.commands import check_idea

    with common.guard_command():
        options = Options(
            track=track,
            target=target,
            task=task,
            group=group,
            time=time,
            drop=drop or (),
            keep=keep or (),
            baseline=baseline,
            on=on,
            workers=1,
        )
        check_results = check_idea(idea, options)
    if as_json:
        common.print_json([vars(check_result) for check_result in check_results])
    else:
        status_labels = {True: "ok", False: "FAILED", None: "-"}
        terminal.print_table(
            ["check", "", "detail"],
            [
                (check_result.name, status_labels[check_result.passed], check_result.detail)
                for check_result in check_results
            ],
        )
    raise typer.Exit(any(check_result.passed is False for check_result in check_results))


@commands.command("ideas")
def list_ideas(as_json: common.Json = False) -> None:
    """List the bundled ideas, and those in ./ideas."""
    from stagebench.idea.catalogue import list_idea_rows

    with common.guard_command():
        idea_rows = list_idea_rows()
    _print_rows(idea_rows, as_json)


@commands.command("tracks")
def list_tracks(as_json: common.Json = False) -> None:
    """List the bundled tracks."""
    from stagebench.idea.catalogue import list_track_rows

    _print_rows(list_track_rows(), as_json)


def _print_rows(table_rows: list[dict[str, str]], as_json: bool) -> None:
    from stagebench.reporting import terminal

    if as_json:
        common.print_json(table_rows)
    else:
        terminal.print_table(list(table_rows[0]), [list(row.values()) for row in table_rows])
