import shutil
import sqlite3
import zipfile
from pathlib import Path

import pytest

import stagebench as sb
from stagebench.storage import store
from support import (
    FIVE_IDEAS,
    create_mlflow_client,
    parse_strict_json,
    run_cli,
    run_cli_in_process,
    search_mlflow_runs,
)

QUICK_OPTIONS = {"preset": "quick", "quiet": True}


@pytest.mark.slow
def test_moved_store_supports_special_characters_in_path(tmp_path, write_file):
    original_directory, moved_directory = tmp_path / "naïve 100%20?", tmp_path / "mové? 5%"
    original_directory.mkdir()
    original_report = parse_strict_json(
        run_cli("run", "realnvp", "--preset=quick", "--json", cwd=original_directory).stdout
    )
    original_directory.rename(moved_directory)
    uri = moved_directory / "mlflow.db"
    assert sb.judge(original_report["study_id"], tracking_uri=uri).report == original_report
    assert sb.Registry(uri).model("realnvp").flow
    assert sb.run("placebo", tracking_uri=uri, **QUICK_OPTIONS).record.cost.reused >= 8
    assert len(sb.Registry(uri).curves("placebo")) > 0
    assert [path.name for path in tmp_path.iterdir() if path.name != "mlruns"] == [
        moved_directory.name
    ]


def test_copied_store_never_writes_to_original(populated_store, five_studies):
    paths_before = set(five_studies.parent.rglob("*"))
    sb.run("koopman_hjb", **QUICK_OPTIONS)
    assert set(five_studies.parent.rglob("*")) == paths_before


def set_newer_experiment_format(database_path):
    create_mlflow_client().set_experiment_tag(
        create_mlflow_client().get_experiment_by_name("stagebench").experiment_id,
        "stagebench.format",
        "99",
    )


def set_newer_run_format(database_path):
    create_mlflow_client().set_tag(
        search_mlflow_runs("stagebench-trainings")[0].info.run_id, "stagebench.format", "99"
    )


def delete_experiment(database_path):
    create_mlflow_client().delete_experiment(
        create_mlflow_client().get_experiment_by_name("stagebench").experiment_id
    )


def truncate_file(database_path):
    database_path.write_bytes(database_path.read_bytes()[:300_000])


def overwrite_file_end(database_path):
    database_path.write_bytes(database_path.read_bytes()[:-200_000] + b"x" * 200_000)


def replace_with_other_database(database_path):
    database_path.unlink()
    sqlite3.connect(database_path).execute("CREATE TABLE recipes (name)").connection.close()


@pytest.mark.parametrize(
    ("corrupt_store", "message"),
    [
        (set_newer_experiment_format, "format 99, from a newer stagebench"),
        (set_newer_run_format, "format 99, from a newer stagebench"),
        (delete_experiment, "mlflow experiments restore"),
        (truncate_file, "is damaged"),
        (overwrite_file_end, "is damaged"),
        (replace_with_other_database, "not an MLflow store"),
    ],
)
def test_unusable_store_is_rejected_unmodified(populated_store, corrupt_store, message):
    corrupt_store(populated_store)
    bytes_before = populated_store.read_bytes()
    for open_store in (sb.Registry, lambda: sb.versus(max, max, better="lower")):
        with pytest.raises(sb.BadInput, match=message):
            open_store()
    assert populated_store.read_bytes() == bytes_before


def test_reading_creates_no_store(tmp_path):
    assert run_cli_in_process("list", "--json").strip() == "[]"
    with pytest.raises(sb.BadInput, match="there is no store"):
        run_cli_in_process("show", "abcd")
    assert not list(tmp_path.iterdir())


def test_pagination_returns_all_runs(populated_store, monkeypatch):
    monkeypatch.setattr(store, "PAGE_SIZE", 3)
    registry = sb.Registry()
    assert len(registry.studies()) == 5
    assert len(registry.trainings()) == len(search_mlflow_runs("stagebench-trainings")) > 90


def test_registry_frames_match_reports(populated_store):
    registry = sb.Registry()
    report = registry.study("realnvp").record
    pairs = registry.pairs(idea=["realnvp", "placebo"], track="dynamics")
    assert list(pairs[pairs.idea == "realnvp"].idea_score) == report.bench_report.idea.per_seed
    assert registry.studies().loc[report.study_id, "p_value"] == report.comparison.p_value
    tuning_groups = registry.trainings(report.study_id, arm="idea", phase="tune", K=4).groupby("lr")
    assert list(tuning_groups.validation_mse.mean()) == pytest.approx(
        [point.mean for point in report.bench_report.idea.sweep]
    )
    curves = registry.curves("placebo", arm="idea", seed=0)
    assert set(curves.groupby(["run_id", "curve"]).epoch.agg(tuple)) == {(1, 2, 3, 4)}
    assert registry.pairs(idea="none").empty
    assert "&lt;h1" in registry.study("realnvp")._repr_html_()
    with pytest.raises(sb.BadInput, match="unknown column 'ideas'"):
        registry.studies(ideas="realnvp")


def test_archive_import_is_complete_and_idempotent(populated_store):
    run_cli_in_process("export", "all.zip")
    for _ in range(2):
        run_cli_in_process("import", "all.zip", "--tracking-uri=new/mlflow.db")
    source_registry, target_registry = sb.Registry(), sb.Registry("new/mlflow.db")
    assert target_registry.studies().equals(source_registry.studies())
    for get_frame in (sb.Registry.trainings, sb.Registry.curves):
        original_frame, restored_frame = (
            get_frame(registry).drop(columns=["run_id", "studies", "config"], errors="ignore")
            for registry in (source_registry, target_registry)
        )
        assert sorted(map(str, original_frame.sort_index(axis=1).values)) == sorted(
            map(str, restored_frame.sort_index(axis=1).values)
        )
    for idea in FIVE_IDEAS:
        study = source_registry.study(idea)
        assert sb.judge(study.id, tracking_uri="new/mlflow.db").report == study.report
    assert sb.run("realnvp", tracking_uri="new/mlflow.db", **QUICK_OPTIONS).record.cost.trained == 0


@pytest.mark.parametrize(
    ("member_name", "content", "message"),
    [
        (f"artifacts/{'0' * 32}/../../../../escaped", b"x", "would write outside its directory"),
        ("/escaped", b"x", "would write outside its directory"),
        ("stagebench.json", b'{"format": 99}', "newer stagebench"),
        ("zeros", bytes(2**27), "over the limit"),
        ("other.txt", b"x", "not a complete stagebench archive"),
    ],
    ids=range(5),
)
def test_invalid_archive_is_rejected_without_writing_files(member_name, content, message, tmp_path):
    with zipfile.ZipFile("bad.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(member_name, content)
    with pytest.raises(sb.BadInput, match=message):
        run_cli_in_process("import", "bad.zip")
    assert [path.name for path in tmp_path.iterdir()] == ["bad.zip"]


def test_store_is_reopened_after_deletion_or_replacement():
    def run_and_list_studies(study_name):
        arms = [lambda config, seed: (seed, seed)] * 2
        sb.versus(*arms, better="lower", seeds=2, name=study_name, quiet=True)
        return list(sb.Registry().studies(reruns=True).idea)

    run_and_list_studies("first")
    for database_path in Path().glob("mlflow.db*"):
        database_path.unlink()
    assert run_and_list_studies("second") == ["second"]
    shutil.copy("mlflow.db", "backup.db")
    assert run_and_list_studies("third") == ["second", "third"]
    Path("backup.db").replace("mlflow.db")
    assert run_and_list_studies("fourth") == ["second", "fourth"]
