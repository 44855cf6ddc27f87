"""One MLflow run per family. A family's report contains the reports of its studies."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from stagebench.errors import BadInput
from stagebench.records import formatting
from stagebench.records.base import compute_json_digest
from stagebench.records.family import FamilyPlan, FamilyReport
from stagebench.storage import studies, view
from stagebench.storage.entries import KIND_TAG, PAGE, REPORT, Entry
from stagebench.storage.store import Store
from stagebench.storage.studies import Study


class Family(Entry):
    """A suite, a ladder or an ablation in a store."""

    kind = "family"

    @cached_property
    def record(self) -> FamilyReport:
        """The report as a typed record."""
        return self.read_record(REPORT, FamilyReport)

    @property
    def report(self) -> dict[str, Any]:
        """The report in the `--json` output format."""
        q_values = studies.compute_study_q_values(studies.search_studies(self.store))
        study_reports = [report.with_q_value(q_values) for report in self.record.studies]
        return self.record.model_copy(update={"studies": study_reports}).model_dump(mode="json")

    @property
    def practical_verdict(self) -> str:
        return self.record.practical_verdict

    @property
    def studies(self) -> list[Study]:
        """The family's studies, in the requested order."""
        return [studies.find_study(self.store, report.study_id) for report in self.record.studies]

    @property
    def headline(self) -> str:
        return self.record.headline

    def build_description(self) -> str:
        run_info, study_links = self.run.info, []
        for label, study in zip(self.record.labels, self.studies, strict=True):
            study_url = view.build_run_link(study.experiment_id, study.run.info.run_id)
            study_links.append(f"[{formatting.escape_markdown(label)}]({study_url})")
        report_link = (
            f"[Report]({view.build_artifact_link(run_info.experiment_id, run_info.run_id, PAGE)})"
        )
        return (
            f"{formatting.escape_markdown(self.record.verdict)}  \n"
            f"{' · '.join([report_link, *study_links])}"
        )


def search_families(store: Store, *conditions: str) -> list[Family]:
    """Return the finished families that match `conditions`, oldest first."""
    filter_clauses = [
        f"tags.`{KIND_TAG}` = 'family'",
        "attributes.status = 'FINISHED'",
        *conditions,
    ]
    runs = store.search_runs(store.experiments.get_ids("studies"), " AND ".join(filter_clauses))
    return [Family(store, run) for run in runs]


def find_study_or_family(store: Store, identifier: str) -> Study | Family:
    """Return the family whose id starts with `identifier`, or else the matching study."""
    if re.fullmatch("[0-9a-f]{4,32}", identifier):
        matching_families = search_families(store, f"tags.family_id LIKE '{identifier}%'")
        if len(matching_families) > 1:
            raise BadInput(
                f"{identifier!r} is ambiguous: matches {len(matching_families)} families"
            )
        if matching_families:
            return matching_families[0]
    return studies.find_study(store, identifier)


def begin_family(plan: FamilyPlan, member_studies: Sequence[Study], seeds: object) -> Family:
    """Return the family with the same plan, requests and `seeds`, or create the family."""
    store = member_studies[0].store
    family_key = compute_json_digest(
        plan.kind, plan.labels, [study.labels.request for study in member_studies], seeds
    )
    writable_experiment_ids = store.experiments.get_ids("studies", writable=True)
    for existing_family in search_families(store, f"tags.family_key = '{family_key}'"):
        if existing_family.experiment_id in writable_experiment_ids:
            return existing_family
    tags = {KIND_TAG: "family", "family_key": family_key, "idea": plan.idea, "family": plan.kind}
    run = store.start_run("studies", f"{plan.idea}, {plan.kind}", tags)
    store.log_batch(run, tags={"family_id": run.info.run_id})
    return Family(store, store.client.get_run(run.info.run_id))


def finish_family(family: Family, report: FamilyReport, files: Mapping[str, bytes]) -> Family:
    store, tags = family.store, family.run.data.tags
    family.save_records({REPORT: report})
    store.files.write_files(family.run, files)
    family = Family(store, family.run)
    track_names = dict.fromkeys(study_report.bench_report.track for study_report in report.studies)
    summary_tags = {
        "verdict": report.practical_verdict,
        "track": ", ".join(track_names),
        "rerun": "no",
    }
    has_generated_name = family.run.info.run_name in (
        f"{report.idea}, {report.kind}",
        f"{report.idea}, {report.kind}: {tags.get('verdict')}",
    )
    store.log_batch(family.run, tags=summary_tags | family.get_description_tags())
    store.client.update_run(
        family.run.info.run_id, name=report.headline if has_generated_name else None
    )
    family.terminate_run("FINISHED")
    return family.reload_entry()
