"""A training's role in a study: baseline or idea, and incumbent or challenger."""

from collections.abc import Iterator
from typing import Any

from mlflow.entities import Run

from stagebench.records.plan import Plan
from stagebench.records.training import Role
from stagebench.storage import migrations, studies, trainings
from stagebench.storage.studies import Study


def iterate_runs_with_roles(study: Study) -> Iterator[tuple[Run, Role]]:
    """Yield each run of `study` with its role. A run used by both arms is yielded twice."""
    runs_without_role = []
    for run in trainings.search_finished_runs(study.store, trainings.build_study_filter(study.id)):
        roles = Role.parse_link(trainings.get_roles(run)[study.id], _get_tag(run, "phase"))
        yield from ((run, role) for role in roles)
        runs_without_role += [] if roles else [run]
    if runs_without_role:
        plan, report = (
            study.read_record(studies.PLAN, Plan),
            study.record if study.finished else None,
        )
        yield from migrations.infer_format_1_roles(runs_without_role, plan, report)


def infer_original_role(run: Run) -> Role:
    """Return the role of `run` in the study that created it, inferred from its tags."""
    arm, phase = _get_tag(run, "arm"), _get_tag(run, "phase")
    roles = {
        role
        for link_tag in trainings.get_roles(run).values()
        for role in Role.parse_link(link_tag, phase)
    }
    return Role(arm, phase, rival=roles == {Role(arm, phase, rival=True)})


def _get_tag(run: Run, tag_name: str) -> Any:
    return run.data.tags[tag_name]
