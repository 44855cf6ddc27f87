"""The command line. Each command imports its dependencies lazily, so that --help is fast."""

import contextlib
import os
import signal
import sys
import warnings

import typer

from stagebench import interpreter
from stagebench.cli import (
    authoring,
    compare_command,
    import_command,
    inspect_commands,
    reporting,
    study_commands,
    versus,
)
from stagebench.errors import BadInput, Failure

app = typer.Typer(
    help="Does an idea really beat a fairly tuned baseline?",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command_module in (
    study_commands,
    versus,
    compare_command,
    import_command,
    reporting,
    inspect_commands,
    authoring,
):
    app.add_typer(command_module.commands)


@interpreter.tune_interpreter()
def main() -> None:
    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(signal_number) != signal.SIG_IGN:
            signal.signal(signal_number, _handle_stop_signal)
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    exit_code = 0
    try:
        app(prog_name="stagebench")
    except SystemExit as exit_request:
        exit_code = int(exit_request.code or 0)
    except (BadInput, Failure, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        exit_code = 2 if isinstance(error, BadInput) else 1
    with contextlib.suppress(BrokenPipeError):
        sys.stdout.flush()
    os._exit(exit_code)  # all output is flushed; interpreter shutdown would take 0.3 s


def _handle_stop_signal(*_: object) -> None:
    """Raise `KeyboardInterrupt` once, and ignore further signals.

    `mlflow run` sends SIGTERM after Ctrl-C, which must not interrupt the cleanup.
    """
    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(signal_number, signal.SIG_IGN)
    raise KeyboardInterrupt
