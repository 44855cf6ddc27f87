"""A progress bar with past and future cost, on stderr. Without a terminal, a line per batch."""

import time
from collections.abc import Hashable, Sequence
from typing import Self

import rich.progress
from rich.console import Console
from rich.text import Text

from stagebench.options import Options
from stagebench.records.formatting import format_duration
from stagebench.records.plan import FIRST_PAIRS, Plan
from stagebench.records.training import Spec
from stagebench.study import prompt
from stagebench.study.deadline import Deadline

MAX_UNCONFIRMED_SECONDS = 3600
DEFAULT_JOB_SECONDS = 1e-6
"""The placeholder duration of a job with no estimate. The ETA is omitted until one finishes."""


class Progress(rich.progress.ProgressColumn):
    """A progress display that counts the trainings of all studies of one command."""

    def __init__(
        self, worker_count: int, options: Options, deadline: Deadline | None = None
    ) -> None:
        """Create the display. Only a command that has a `deadline` runs studies, and forecasts."""
        super().__init__()
        quiet = options.quiet
        self._limits_text = describe_limits(options, deadline) if deadline else ""
        self._is_forecast_due = deadline is not None
        self._may_prompt = not (quiet or options.has_limit)
        self._confirmed_pair_counts: dict[str, int] = {}
        self._trained_count = 0
        self._worker_count = worker_count
        self._console = Console(stderr=True, quiet=quiet, markup=False, highlight=False)
        self._progress_bar = rich.progress.Progress(
            rich.progress.TextColumn("{task.description}", markup=False),
            rich.progress.BarColumn(bar_width=12),
            self,
            console=self._console,
            transient=True,
            refresh_per_second=2,
            redirect_stdout=False,
            disable=quiet or not (self._console.is_terminal or self._console.is_jupyter),
        )
        self._task_id = self._progress_bar.add_task("starting", total=None)
        self._requested_count = self._completed_count = self._submitted_count = 0
        self._pending_confirmation_counts: dict[str, int] = {}
        self._submitted_seconds = self._completed_seconds = 0.0
        self._printed_keys: set[Hashable] = set()
        self._start_time = self._estimated_end_time = 0.0

    def __enter__(self) -> Self:
        self._progress_bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._progress_bar.disable:
            self._progress_bar.stop()

    def print_message(self, message: str) -> None:
        self._console.print(message, soft_wrap=True)

    def print_message_once(self, message: str, deduplication_key: Hashable = None) -> None:
        if (deduplication_key or message) not in self._printed_keys:
            self._printed_keys.add(deduplication_key or message)
            self.print_message(message)

    def record_request(
        self,
        plan: Plan,
        label: str,
        new_specs: Sequence[Spec],
        missing_count: int,
        job_duration_estimates: Sequence[float | None],
    ) -> None:
        """Add `new_specs` to the progress totals; `missing_count` of the specs need training."""
        if not new_specs:
            return
        is_tuning = new_specs[0].phase == "tune"
        reused_count = len(new_specs) - missing_count
        pair_count = new_specs[-1].seed - plan.first_seed + 1
        stage_description = "tuning" if is_tuning else f"confirming on {pair_count} pairs"
        if new_specs[0].rival:
            stage_description = f"testing a challenger on {pair_count} seeds"
        self._start_time = self._start_time or time.monotonic()
        if not is_tuning:
            self._confirmed_pair_counts[label] = pair_count
        confirmed_count = self._confirmed_pair_counts.get(label, 0)
        new_pair_counts = (look.pairs - confirmed_count for look in plan.looks)
        new_pair_count = next((count for count in new_pair_counts if count > 0), 0)
        self._pending_confirmation_counts[label] = 2 * new_pair_count * is_tuning
        self._requested_count += len(new_specs)
        self._submitted_count += missing_count
        self._completed_count += reused_count
        self._submitted_seconds += sum(
            seconds or DEFAULT_JOB_SECONDS for seconds in job_duration_estimates
        )
        self._update_time_estimate()
        self._progress_bar.update(self._task_id, description=f"{label}: {stage_description}")
        if self._progress_bar.disable and missing_count:
            self.print_message(
                f"{label}: {stage_description}, {missing_count} to train, "
                f"{reused_count} reused; {self._format_cost()}"
            )
        if missing_count and all(job_duration_estimates):
            self._print_forecast(sum(filter(None, job_duration_estimates)) / missing_count)

    def record_finished_job(
        self, training_count: int, estimated_seconds: float | None, seconds_per_training: float
    ) -> None:
        self._completed_count += training_count
        self._trained_count += training_count
        self._completed_seconds += estimated_seconds or DEFAULT_JOB_SECONDS
        self._update_time_estimate()
        self._print_forecast(seconds_per_training)

    def record_dropped_job(self, training_count: int, estimated_seconds: float | None) -> None:
        self._requested_count -= training_count
        self._submitted_count -= training_count
        self._submitted_seconds -= estimated_seconds or DEFAULT_JOB_SECONDS

    def render(self, task: rich.progress.Task) -> Text:
        return Text(self._format_cost(), style="progress.remaining")

    @property
    def _remaining_count(self) -> int:
        """The fewest trainings until every study has had its next look."""
        pending_count = sum(self._pending_confirmation_counts.values())
        return self._requested_count + pending_count - self._completed_count

    def _print_forecast(self, seconds_per_training: float) -> None:
        """Print the time to the first possible verdict, once, and offer to stop if it is long."""
        if not (self._is_forecast_due and self._remaining_count):
            return
        self._is_forecast_due = False
        forecast_seconds = self._remaining_count * seconds_per_training / self._worker_count
        self.print_message(
            f"The first possible verdict needs at least {self._remaining_count} more trainings, "
            f"about {format_duration(forecast_seconds)}."
        )
        if forecast_seconds > MAX_UNCONFIRMED_SECONDS and self._may_prompt and prompt.is_attended():
            self.print_message(
                "--budget N would limit it. Continue? [Y/n] (It continues if nobody answers.)"
            )
            prompt.interrupt_on_refusal()

    def _update_time_estimate(self) -> None:
        """Update the bar and the estimated time until the next look.

        Later looks are excluded, because their execution depends on the scores.
        """
        now = time.monotonic()
        pending_count = sum(self._pending_confirmation_counts.values())
        time_scale = (
            (now - self._start_time) / self._completed_seconds
            if self._completed_seconds
            else 1 / self._worker_count
        )
        remaining_seconds = (
            self._submitted_seconds * (1 + pending_count / max(1, self._submitted_count))
            - self._completed_seconds
        )
        self._estimated_end_time = now + time_scale * remaining_seconds
        self._progress_bar.update(
            self._task_id,
            completed=self._completed_count,
            total=self._requested_count + pending_count,
        )

    def _format_cost(self) -> str:
        now = time.monotonic()
        elapsed_text = _format_clock(now - (self._start_time or now))
        cost_text = f"{self._trained_count} trained in {elapsed_text}"
        cost_text += f", at least {self._remaining_count} more"
        if round(remaining_seconds := self._estimated_end_time - now) > 0:
            cost_text += f", about {_format_clock(remaining_seconds)} left"
        return f"{cost_text}; limit: {self._limits_text}" if self._limits_text else cost_text


def describe_limits(options: Options, deadline: Deadline) -> str:
    """Return the limits that may end a study before its verdict."""
    if len(options.looks) == 1:
        limits = [f"{options.looks[0].pairs} pairs"]
    else:
        limits = [f"{options.max_seeds} pairs"] if options.max_seeds else []
    if options.budget:
        limits.insert(0, f"{options.budget} trainings")
    if deadline.limit and deadline.strict_end_time:
        limits.append(format_duration(deadline.limit))
    elif deadline.limit and len(options.looks) > 1:
        limits.append(f"{format_duration(deadline.limit)} beyond {FIRST_PAIRS} pairs")
    return ", ".join(limits)


def _format_clock(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"
