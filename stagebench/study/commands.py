"""`run`, `ablate`, `check` and `judge`, for the Python API and for the command line."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stagebench import interpreter
from stagebench.backends.torch.jobs import WORKER_ENVIRONMENT, CheckJob, DeclareJob
from stagebench.backends.torch.search_space import build_arm_spaces
from stagebench.backends.torch.setup import Check
from stagebench.errors import BadInput, Error, WorkerDiedError, call_catching_error, unwrap_outcomes
from stagebench.options import IdeaName, Options, get_idea_name
from stagebench.storage.address import Address
from stagebench.study.launch import Requests, run_requests, start_workers
from stagebench.study.source_reader import read_source_code, require_idea

if TYPE_CHECKING:
    from stagebench.storage.families import Family
    from stagebench.storage.studies import Study


def run_ideas(ideas: Sequence[IdeaName], options: Options, *, dry_run: bool = False) -> list[Any]:
    """Return each idea's study, family or estimate. Errors are raised after all ideas have run."""
    require_idea(ideas)
    idea_names = list(map(get_idea_name, ideas))
    # Start the workers first, so that their startup overlaps with imports and table parsing.
    with start_workers(options, WORKER_ENVIRONMENT) as job_queue:
        from stagebench.study.idea_requests import request_idea

        requests = [call_catching_error(request_idea, idea, options, job_queue) for idea in ideas]
        if all(isinstance(request, Error) for request in requests):
            unwrap_outcomes(idea_names, requests)
        return unwrap_outcomes(
            idea_names, run_requests(requests, options, job_queue, dry_run=dry_run)
        )


def run_ablation(idea: IdeaName, options: Options, *, dry_run: bool = False) -> Any:
    if options.baseline or options.across or len(options.tracks) > 1:
        raise BadInput(
            "an ablation takes one track, and neither --baseline nor --across, got "
            f"{len(options.tracks)} tracks, baseline={options.baseline!r}, "
            f"across={options.across!r}"
        )
    with start_workers(options, WORKER_ENVIRONMENT) as job_queue:
        from stagebench.study.idea_requests import request_ablation

        source_code = read_source_code(idea, options)
        command = options.format_command(idea, "ablate")

        async def make_requests() -> Requests:
            return [await request_ablation(source_code, options, command, job_queue)]

        outcomes = run_requests(make_requests, options, job_queue, dry_run=dry_run)
    return unwrap_outcomes([get_idea_name(idea)], outcomes)[0]


def check_idea(idea: str, options: Options) -> list[Check]:
    """Run the conformance checks of `idea` in a CPU worker."""
    if len(options.tracks) > 1:
        raise BadInput(f"check takes one track at a time, got {len(options.tracks)}")
    with start_workers(options, WORKER_ENVIRONMENT) as job_queue:
        source_code = read_source_code(idea, options)
        try:
            declaration = job_queue.executor.submit(DeclareJob(source_code)).result()
            search_spaces = build_arm_spaces(declaration, options)
            return job_queue.executor.submit(
                CheckJob(source_code, declaration, search_spaces)
            ).result()
        except WorkerDiedError as error:
            raise WorkerDiedError(f"checking {idea} failed: {error}") from None


@interpreter.tune_interpreter()
def judge_stored_entry(
    entry_name: str, tracking_uri: str | Path | None, launcher_run: str | None = None
) -> "Study | Family":
    """Recompute the verdict of the study or family `entry_name`, using only stored results."""
    from stagebench.reporting.families import judge_family
    from stagebench.reporting.judge import judge_study
    from stagebench.storage import families
    from stagebench.storage.launcher import Launcher
    from stagebench.storage.store import Store, translate_store_errors

    address = Address.from_location(tracking_uri)
    with translate_store_errors(address):
        store = Store(address)
        entry = families.find_study_or_family(store, entry_name)
        judged_entry = (
            judge_family(entry) if isinstance(entry, families.Family) else judge_study(entry)
        )
        if launcher_run:
            Launcher(store, launcher_run).publish_study_link(judged_entry)
        return judged_entry
