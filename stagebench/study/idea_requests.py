"""The requests of `run` and `ablate`, whose studies the torch backend trains."""

from dataclasses import replace
from functools import partial

from stagebench.backends.torch.backend import TorchBackend
from stagebench.errors import BadInput, find_duplicate
from stagebench.execution.job_queue import JobQueue
from stagebench.options import IdeaName, Options, get_idea_name
from stagebench.records.family import FamilyPlan
from stagebench.records.source_code import SourceCode, join_source_names
from stagebench.study.requests import FamilyRequest, request_family, request_study
from stagebench.study.source_reader import is_data_file, read_source_code


def request_idea(idea: IdeaName, options: Options, job_queue: JobQueue) -> FamilyRequest:
    """Return a suite if there are several tracks, a ladder with `across`, and else one study."""
    if len(options.tracks) > 1:
        return _request_suite(idea, options, job_queue)
    source_code = read_source_code(idea, options)
    make_backend = partial(TorchBackend, job_queue, source_code=source_code)
    idea_name = join_source_names(source_code.studied_sources)
    return request_study(make_backend, options, idea_name, options.format_command(idea))


async def request_ablation(
    source_code: SourceCode, options: Options, command: str, job_queue: JobQueue
) -> FamilyRequest:
    """Request one study per ablated component, or per `neutral` value of a single idea."""
    components = source_code.studied_sources
    if len(components) > 1:
        component_labels = [component.name for component in components]
        ablated_component_sets = (
            tuple(
                other_component
                for other_component in source_code.idea
                if other_component != component
            )
            for component in components
        )
        ablated_codes = (
            source_code.model_copy(update={"baseline": remaining_components})
            for remaining_components in ablated_component_sets
        )
        backends = [
            TorchBackend(job_queue, options, ablated_code) for ablated_code in ablated_codes
        ]
    else:
        component_labels = list(
            (await TorchBackend(job_queue, options, source_code).get_declaration()).neutral
        )
        ablated_code = source_code.model_copy(update={"baseline": source_code.idea})
        backends = [
            TorchBackend(job_queue, options, ablated_code, label) for label in component_labels
        ]
    if not backends:
        raise BadInput(
            f"{components[0].name} has no components to ablate: declare `neutral` values, or "
            "ablate a combination, as in a+b"
        )
    idea_name = join_source_names(components)
    family_plan = FamilyPlan(
        kind="ablation",
        idea=idea_name,
        varies="part",
        labels=(*component_labels,),
        how_to_run=command,
    )
    return request_family(family_plan, backends, command)


def _request_suite(idea: IdeaName, options: Options, job_queue: JobQueue) -> FamilyRequest:
    if options.across:
        raise BadInput(
            f"several tracks and --across are mutually exclusive, got {options.across!r}"
        )
    if options.provided_table_options and not any(map(is_data_file, options.tracks)):
        raise BadInput(f"--{next(iter(options.provided_table_options))} requires a table")
    backends = []
    for track in options.tracks:
        track_options = replace(options, track=track)
        track_options = track_options if is_data_file(track) else track_options.drop_table_options()
        backends.append(
            TorchBackend(job_queue, track_options, read_source_code(idea, track_options))
        )
    tracks = [backend.source_code.track for backend in backends]
    track_identities = [getattr(track, "digest", track) for track in tracks]
    track_labels = tuple(map(get_idea_name, options.tracks))
    command = options.format_command(idea)
    if duplicate_identity := find_duplicate(track_identities):
        raise BadInput(
            "the suite has the track "
            f"{track_labels[track_identities.index(duplicate_identity)]} twice"
        )
    idea_name = join_source_names(backends[0].source_code.studied_sources)
    family_plan = FamilyPlan(
        kind="suite", idea=idea_name, varies="track", labels=track_labels, how_to_run=command
    )
    return request_family(family_plan, backends, command)
