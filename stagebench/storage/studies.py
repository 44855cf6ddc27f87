"""One MLflow run per study."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from mlflow.entities import Run

from stagebench.errors import BadInput, join_truncated
from stagebench.records import formatting
from stagebench.records.base import compute_json_digest
from stagebench.records.comparison import Comparison
from stagebench.records.log import UnfinishedStudy
from stagebench.records.plan import Plan
from stagebench.records.report import Report
from stagebench.records.secrets import mask_secrets
from stagebench.stats import discoveries
from stagebench.storage import migrations, owners, trainings, view
from stagebench.storage.entries import KIND_TAG, PAGE, REPORT, Entry
from stagebench.storage.store import NAME_TAG, OWNER_TAG, Store

PLAN, SOURCE_CODE, LOG, LEDGER = "plan.json", "subject.json", "course.json", "budget.json"
MAX_TAG_LENGTH = 4000
_MLFLOW_DEFAULT_NAME = re.compile(r"[a-z]+-[a-z]+-\d+")


@dataclass(frozen=True)
class StudyLabels:
    """The metadata of a study that is available from its tags, without reading artifacts."""

    track: str
    imported: bool
    request: str | None
    hypothesis_key: str | None
    evidence: str | None
    seeds_end: int
    rerun: bool
    was_tested: bool
    """Whether a statistical test of the study's scores has been reported."""


class Study(Entry):
    """A study in a store."""

    kind = "study"

    @property
    def labels(self) -> "StudyLabels":
        tags = self.run.data.tags
        return StudyLabels(
            track=tags["track"],
            imported=tags.get("preset") == "imported",
            request=tags.get("request"),
            hypothesis_key=tags.get("question"),
            evidence=tags.get("evidence"),
            seeds_end=int(tags.get("seeds_end", 0)),
            rerun=tags.get("rerun") == "yes",
            was_tested="looked" in tags or "evidence" in tags,
        )

    @cached_property
    def record(self) -> Report:
        """The report as a typed record."""
        return self.read_record(REPORT, Report)

    @cached_property
    def report(self) -> dict[str, Any]:
        """The report in the `--json` output format."""
        return dump_reports_with_q_values(self.store, [self])[0]

    @property
    def comparison(self) -> Comparison:
        return self.record.comparison

    @property
    def headline(self) -> str:
        return formatting.format_headline(self.record)

    @property
    def identity(self) -> str:
        """A digest that is equal for a study and its reruns."""
        return self.run.data.tags.get("identity") or self.record.bench_report.identity

    def build_description(self) -> str:
        """Return a four-line Markdown description, the most that MLflow shows uncollapsed."""
        report, comparison, run_info = self.record, self.comparison, self.run.info
        markdown_links = [
            f"[Report]({view.build_artifact_link(run_info.experiment_id, run_info.run_id, PAGE)})"
        ]
        if not report.notes.imported:
            markdown_links.append(f"[Trainings]({self._build_trainings_link()})")
        audit_codes = ", ".join(finding.code for finding in report.audit) or "nothing found"
        metric_name, track = report.notes.metric.name, report.bench_report.track
        description_lines = [
            f"{self.headline} in {metric_name} on {track}",
            f"{formatting.format_ci_label(comparison)} {formatting.format_interval(comparison)}, "
            f"p = {formatting.format_p_value(comparison.p_value)}, "
            f"{comparison.n_pairs} paired seeds",
            f"Mechanism: {formatting.format_mechanism(report)}. Audit: {audit_codes}.",
        ]
        return "  \n".join(
            [*map(formatting.escape_markdown, description_lines), " · ".join(markdown_links)]
        )

    def _build_trainings_link(self) -> str:
        experiment_id = str(self.store.get_experiment_id("trainings"))
        if view.format_trainings_tag(self.id) in self.store.experiments.get_tags("trainings"):
            return view.build_trainings_view_link(experiment_id, self.id)
        filter_string, order_by = (
            trainings.build_study_filter(self.id),
            trainings.format_role_column(self.id),
        )
        return view.build_search_link(experiment_id, filter_string, order_by)

    @property
    def unfinished(self) -> UnfinishedStudy:
        tags = self.run.data.tags
        is_alive = self.status == "RUNNING" and not owners.is_dead(
            tags.get(OWNER_TAG, owners.get_current_owner())
        )
        command = tags.get("command", "")
        if tags.get("by_id") == "yes":
            is_python_call = command.endswith(")")
            command = (
                f'{command[:-1]}, resume="{self.id}")'
                if is_python_call
                else f"{command} --resume {self.id}"
            )
        return UnfinishedStudy(
            study_id=self.id,
            idea=tags["idea"],
            title=tags.get("title", tags["idea"]),
            track=tags["track"],
            state="running" if is_alive else "failed" if self.status == "FAILED" else "stopped",
            progress=tags.get("progress", ""),
            error=migrations.read_error_tag(tags),
            command=command,
            folder=tags.get("folder", ""),
        )

    def record_look_progress(self, progress: str) -> None:
        self.store.log_batch(self.run, tags={"looked": "yes", "progress": progress})
        if not self.finished:  # a resumed study keeps its verdict until a new verdict is published
            self._write_state_tags("running", progress)

    def end_if_running(self, status: str, reason: str = "") -> None:
        if self.reload_entry().status == "RUNNING":
            reason = mask_secrets(reason)[:MAX_TAG_LENGTH]
            self.store.log_batch(self.run, tags={"error": reason})
            self._write_state_tags(
                "failed" if status == "FAILED" else "stopped",
                self.reload_entry().unfinished.error_summary[:300],
            )
            self.terminate_run(status)

    def rename_run(self, run_name: str) -> None:
        """Set the run name to `run_name`, unless the user has named the run."""
        run = self.reload_entry().run
        if choose_run_name(run, run_name) == run_name:
            self.store.log_batch(run, tags={NAME_TAG: run_name})
            self.store.client.update_run(run.info.run_id, name=run_name)

    def _write_state_tags(self, state: str, detail_text: str) -> None:
        """Write `state` and `detail_text` to the `verdict` and `interval` tags and the run name."""
        self.store.log_batch(self.run, tags={"verdict": state, "interval": detail_text})
        self.rename_run(
            f"{self.unfinished.title}: {state}{f', {detail_text:.80}' if detail_text else ''}"
        )


def collect_study_p_values(studies: Iterable[Study]) -> dict[Study, tuple[str, float]]:
    """Return the identity and p-value of each finished study."""
    p_value_by_study = {}
    for study in (study for study in studies if study.finished):
        with suppress(BadInput, KeyError):  # the study is corrupt
            p_value_by_study[study] = study.identity, study.run.data.metrics["p_value"]
    return p_value_by_study


def compute_study_q_values(studies: Iterable[Study]) -> dict[str, float]:
    """Return q-values by study id. `studies` must be complete; reruns are counted once."""
    p_value_by_study = collect_study_p_values(studies)
    p_value_by_identity = dict(p_value_by_study.values())
    q_value_by_identity = dict(
        zip(
            p_value_by_identity,
            discoveries.q_values(list(p_value_by_identity.values())),
            strict=True,
        )
    )
    return {
        study.id: q_value_by_identity[identity] for study, (identity, _) in p_value_by_study.items()
    }


def dump_reports_with_q_values(store: Store, studies: Iterable[Study]) -> list[dict[str, Any]]:
    """Return the reports of `studies` with q-values, in the `--json` output format."""
    q_value_by_id = compute_study_q_values(search_studies(store))
    return [study.record.with_q_value(q_value_by_id).model_dump(mode="json") for study in studies]


def search_studies(store: Store, include_deleted: bool = False, **digests: str) -> list[Study]:
    """Return the studies, finished or not, whose tags equal the hex `digests`, oldest first."""
    filter_clauses = [
        f"tags.`{KIND_TAG}` = 'study'",
        *(f"tags.{tag_name} = '{digest}'" for tag_name, digest in digests.items()),
    ]
    runs = store.search_runs(
        store.experiments.get_ids("studies"),
        " AND ".join(filter_clauses),
        include_deleted=include_deleted,
    )
    return [Study(store, run) for run in runs]


def find_study(store: Store, identifier: str) -> Study:
    """Return the study with id or id prefix `identifier`, or that idea's latest finished study."""
    matching_studies = []
    if re.fullmatch("[0-9a-f]{4,32}", identifier):
        filter_string = f"tags.study_id LIKE '{identifier}%' AND tags.`{KIND_TAG}` = 'study'"
        matching_studies = [
            Study(store, run)
            for run in store.search_runs(store.experiments.get_ids("studies"), filter_string)
        ]
    if not matching_studies:
        all_studies = search_studies(store)
        idea_studies = [
            study
            for study in all_studies
            if study.run.data.tags.get("idea") == identifier and study.finished
        ]
        matching_studies = idea_studies[-1:] or [
            study for study in all_studies if study.run.info.run_id == identifier
        ]
    if not matching_studies:
        raise BadInput(f"no study {identifier!r} in {store.address}; `stagebench list` shows them")
    if len(matching_studies) > 1:
        raise BadInput(
            f"{identifier!r} matches the studies "
            f"{join_truncated(study.id for study in matching_studies)}"
        )
    return matching_studies[0]


def compute_topic_key(idea: str, track: str) -> str:
    """Return a digest that is equal for all attempts at `idea` on `track`."""
    return compute_json_digest(idea, track)


def begin_study(
    store: Store, idea: str, track: str, tags: Mapping[str, str], run: Run | None
) -> Study:
    """Start a study in `run`, or in a new run if `run` is None."""
    run_name = f"{tags.get('title', idea)}: running"
    identifying_tags = {
        KIND_TAG: "study",
        "idea": idea,
        "track": track,
        "topic": compute_topic_key(idea, track),
    }
    tags = {**identifying_tags, "verdict": "running", "interval": "", "rerun": "no", **tags}
    if run is None:
        run = store.start_run("studies", run_name, {**tags, NAME_TAG: run_name})
    else:
        Study(store, run).rename_run(run_name)
        store.log_batch(run, tags=store.add_owner_tags(tags))
        store.client.update_run(run.info.run_id, "RUNNING")
    store.log_batch(run, tags={"study_id": Study(store, run).id})
    return Study(store, run).reload_entry()


def declare_study(
    store: Store,
    plan: Plan,
    *,
    request: str,
    hypothesis_key: str,
    command: str,
    by_id: bool,
    run: Run | None,
) -> Study:
    """Start a study and save its plan.

    `by_id` means that `command` resumes this study only if it is passed the study's id.
    """
    tags = {"preset": plan.preset, "request": request, "question": hypothesis_key, "error": ""}
    tags |= {"command": mask_secrets(command)[:MAX_TAG_LENGTH], "by_id": "yes" if by_id else "no"}
    tags |= {"folder": str(Path.cwd()), "title": formatting.format_title(plan)}
    tags["metric"] = plan.metric.name
    tags["seeds_end"] = str(plan.seeds.stop)
    study = begin_study(store, plan.idea.name, plan.track, tags, run)
    try:
        study.save_records({PLAN: plan})
    except Exception:
        study.terminate_run("FAILED")
        raise
    return study


def choose_run_name(run: Run, generated_name: str) -> str:
    """Return `generated_name`, or the current name of `run` if the user has set it."""
    tags, current_name = run.data.tags, run.info.run_name or ""
    is_generated = current_name in (
        "",
        tags.get(NAME_TAG),
        *migrations.list_format_1_run_names(tags),
    )
    return (
        generated_name
        if is_generated or _MLFLOW_DEFAULT_NAME.fullmatch(current_name)
        else current_name
    )
