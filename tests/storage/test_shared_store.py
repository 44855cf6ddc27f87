"""Tests that a shared store never corrupts, omits or leaks the user's data."""

import importlib.util
import shlex
import shutil
import sqlite3
import sys
import zipfile
from pathlib import Path

import pytest
from alembic import command
from mlflow.store.db.utils import _get_alembic_config

import stagebench as sb
from stagebench.errors import SkippedEntryWarning
from stagebench.records.secrets import find_secret_line, mask_secrets
from stagebench.storage import store
from stagebench.storage.address import Address
from support import (
    FIVE_IDEAS,
    ROOT,
    create_mlflow_client,
    parse_strict_json,
    run_cli,
    run_cli_in_process,
    search_mlflow_runs,
)

DESCRIPTION_TAG = "mlflow.note.content"


def run_versus(**options):
    def train_arm(config, seed):
        return 0, seed

    return sb.versus(train_arm, train_arm, better="lower", seeds=2, quiet=True, **options)


def downgrade_schema(database_path):
    command.downgrade(_get_alembic_config(Address.from_location(database_path).uri), "-4")


def test_external_database_is_never_migrated(populated_store):
    with sqlite3.connect(
        populated_store
    ) as connection:  # the database predates the experiments by a day
        connection.execute(
            "UPDATE experiments SET creation_time = creation_time - 86400000 WHERE name = 'Default'"
        )
    downgrade_schema(populated_store)
    bytes_before = populated_store.read_bytes()
    for arguments in (["list"], ["run", "placebo", "--preset=quick"]):
        assert "older MLflow" in run_cli(*arguments, code=2).stderr
    assert populated_store.read_bytes() == bytes_before


def test_stagebench_database_is_upgraded_with_backup(populated_store):
    downgrade_schema(populated_store)
    dump_before = list(sqlite3.connect(populated_store).iterdump())
    assert len(parse_strict_json(run_cli("list", "--json").stdout)) == len(FIVE_IDEAS)
    (backup_path,) = populated_store.parent.glob("*.bak")
    assert list(sqlite3.connect(backup_path).iterdump()) == dump_before


def test_newer_mlflow_schema_is_rejected(populated_store):
    with sqlite3.connect(populated_store) as connection:
        connection.execute("UPDATE alembic_version SET version_num = 'ffffffffffff'")
    with pytest.raises(sb.BadInput, match="newer MLflow"):
        sb.Registry()


@pytest.mark.parametrize(
    "text_with_secret",
    [
        "env WANDB_API_KEY=s3cretvalue python train.py",
        "train --hf-token s3cretvalue --lr 1",
        "train --password='s3cretvalue too'",
        "train db.password=s3cretvalue",
        "train postgresql://bob:s3cretvalue@db/x",
        "curl -H 'Authorization: Bearer s3cretvalue' 'https://x/?api_key=s3cretvalue&a=1'",
        '{"AWS_SECRET_ACCESS_KEY": "s3cretvalue"}',
        '{"api_key":"s3cretvalue"}',
        r"{\"api_key\": \"s3cretvalue\"}",
        "aws_secret_access_key = s3cretvalue",
        "['train.py', '--token', 's3cretvalue']",
        "Using API key: s3cretvalue",
        "\x1b[32mapi_key=b's3cretvalue'",
        "Server=db;Pwd=a,s3cretvalue;",
        "postgresql://me:a/s3cretvalue@host",
        "train --openai-key s3cretvalue0123456789 --opts db.password s3cretvalue",
        "train hf_s3cretvalueAAAAAAAAAAAAAAAAAAAA",
    ],
)
def test_secret_is_masked(text_with_secret):
    assert "s3cret" not in mask_secrets(text_with_secret)
    assert mask_secrets(mask_secrets(text_with_secret)) == mask_secrets(text_with_secret)


def test_secret_detection_ignores_non_secrets():
    text_without_secrets = (
        "train --max-tokens 512 --tokenizer gpt2 --pad-token x --key lr http://a:80/b"
    )
    text_without_secrets += (
        " --no-token a.csv sk-learn-random-forest-baseline ms/token: 12.34 token: newline"
    )
    assert mask_secrets(text_without_secrets) == text_without_secrets
    quoted_command = shlex.join(["versus", "train --password 's3cret'"])
    assert shlex.split(mask_secrets(quoted_command)) == ["versus", "train --password '***'"]
    for source_code in ('login(key="0123456789abcdef0123")', 'API_KEY = (\n    "abcdefghij"\n)'):
        assert find_secret_line(source_code) == 1
    assert find_secret_line("token = tokens[0]\napi_key = os.environ['API_KEY']") is None
    assert find_secret_line("import os\nos.environ['WANDB_API_KEY'] = 'abcdef123456'") == 2


def test_command_secrets_are_not_printed_stored_or_exported(write_file, monkeypatch):
    script_source = """
        import json, os, sys
        print(sys.argv[3], os.environ["WANDB_API_KEY"], os.environ["MY_TOKEN"], file=sys.stderr)
        assert not os.path.exists("crash")
        print(json.dumps({"validation": 0, "test": int(sys.argv[1])}))
    """
    monkeypatch.setenv("MY_TOKEN", "s3cret-inherited")
    script_path = write_file("t.py", script_source)
    arm_command = f"env WANDB_API_KEY=s3cret-one {shlex.quote(sys.executable)} {script_path}"
    arm_command += " {seed} --hf-token s3cret-two postgresql://bob:s3cret-three@db/x"
    arguments = (
        "versus",
        f"--baseline={arm_command}",
        f"--idea={arm_command}",
        "--better=lower",
        "--seeds=2",
        "--json",
    )
    crash_flag = write_file("crash", "")
    outputs = [run_cli(*arguments, code=1).stderr]
    crash_flag.unlink()
    outputs += [run_cli(*arguments).stdout, run_cli_in_process("export", "all.zip")]
    assert "--hf-token ***" in outputs[1]
    assert "source files" in outputs[2]
    with zipfile.ZipFile("all.zip") as archive:
        stored_contents = [archive.read(member_name) for member_name in archive.namelist()]
    stored_contents += [path.read_bytes() for path in Path().glob("ml*/**/*.*")] + [
        Path("mlflow.db").read_bytes()
    ]
    assert not any("s3cret" in output for output in outputs)
    assert not any(b"s3cret" in content for content in stored_contents)


def test_export_rejects_key_in_source_file(write_file):
    idea_source = (ROOT / "ideas/placebo.py").read_text() + "\nAPI_KEY = 'abcdef123456'\n"
    sb.run(write_file("keyed.py", idea_source), steps=1, seeds=2, space={"lr": 0.01}, quiet=True)
    with pytest.raises(sb.BadInput, match=r"keyed\.py, whose line 9 looks like a key"):
        run_cli_in_process("export", "all.zip")
    assert not list(Path().glob("*.zip*"))
    run_cli_in_process("export", "all.zip", "--with-secrets")


def test_judge_preserves_user_edits(populated_store):
    edited_study, unedited_study = (sb.Registry().study(idea) for idea in FIVE_IDEAS[:2])
    edited_description = edited_study.run.data.tags[DESCRIPTION_TAG].replace(
        "Mechanism", "For figure 3. Mechanism"
    )
    create_mlflow_client().set_tag(edited_study.id, DESCRIPTION_TAG, edited_description)
    create_mlflow_client().update_run(
        edited_study.id, name=f"{edited_study.run.info.run_name} (for the paper)"
    )
    create_mlflow_client().delete_tag(unedited_study.id, DESCRIPTION_TAG)
    rejudged_run = sb.judge(edited_study.id).run
    assert (
        rejudged_run.info.run_name.endswith("(for the paper)"),
        rejudged_run.data.tags[DESCRIPTION_TAG],
    ) == (
        True,
        edited_description,
    )
    assert (
        sb.judge(unedited_study.id).run.data.tags[DESCRIPTION_TAG]
        == unedited_study.run.data.tags[DESCRIPTION_TAG]
    )


def test_trainings_are_readable_with_renamed_experiments_and_external_runs(populated_store):
    training_count = len(sb.Registry().trainings())
    for experiment_name in ("stagebench", "stagebench-trainings"):
        experiment_id = create_mlflow_client().get_experiment_by_name(experiment_name).experiment_id
        create_mlflow_client().set_terminated(
            create_mlflow_client().create_run(experiment_id, run_name="custom").info.run_id
        )
        create_mlflow_client().rename_experiment(experiment_id, f"old {experiment_name}")
    with pytest.warns(SkippedEntryWarning, match=r"\(custom\) is not a stagebench training"):
        assert len(sb.Registry().trainings()) == training_count
    assert "(custom) is not a stagebench training" in run_cli("export", "all.zip").stderr
    run_cli_in_process("import", "all.zip", "--tracking-uri=new/mlflow.db")
    assert len(sb.Registry("new/mlflow.db").trainings()) == training_count
    assert sb.run("placebo", preset="quick", quiet=True).record.cost.trained == 0


def test_corrupt_study_is_skipped_by_list_and_fails_export(populated_store):
    corrupt_study_id = sb.Registry().study("placebo").id
    shutil.rmtree(f"mlruns/stagebench/{corrupt_study_id}")
    process = run_cli("list", "--json")
    assert len(parse_strict_json(process.stdout)) == len(FIVE_IDEAS) - 1
    assert f"warning: skipped: study {corrupt_study_id} is missing" in process.stderr
    with pytest.raises(sb.BadInput, match=f"study {corrupt_study_id} is missing"):
        run_cli_in_process("export", "all.zip")


def test_list_and_ui_exclude_same_reruns():
    def get_listed_ids():
        ui_run_ids = {
            run.info.run_id for run in search_mlflow_runs("stagebench", where="tags.rerun = 'no'")
        }
        assert set(sb.Registry().studies().index) == ui_run_ids
        return ui_run_ids

    first_study, _, distinct_study = (run_versus(space={"width": width}) for width in (1, 1, 2))
    assert get_listed_ids() == {first_study.id, distinct_study.id}
    create_mlflow_client().delete_run(first_study.id)
    assert get_listed_ids() == {distinct_study.id}
    assert (
        get_listed_ids()
        < {run_versus(space={"width": 1}).id, distinct_study.id}
        == get_listed_ids()
    )


def test_custom_experiment_name_is_used(monkeypatch):
    first_study = run_versus()
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "/Users/me/bench")
    monkeypatch.setattr(store, "MAX_EXPERIMENTS_PER_SEARCH", 1)
    second_study = run_versus(name="other")
    assert (
        len(search_mlflow_runs("/Users/me/bench")),
        len(search_mlflow_runs("/Users/me/bench-trainings")),
    ) == (1, 4)
    assert list(sb.Registry().studies().index) == [first_study.id, second_study.id]


@pytest.mark.parametrize("uri", ["sqlite:///my.db?timeout=30", "sqlite:///file:my.db?uri=true"])
def test_uri_query_is_excluded_from_file_name(uri, tmp_path):
    run_versus(tracking_uri=uri)
    file_names = {path.name for path in tmp_path.glob("my*")}
    assert file_names == {"my.db", "my.db-journal", "my.db.lock"}
    assert len(sb.Registry(uri).studies()) == len(sb.Registry("my.db").studies()) == 1


@pytest.mark.skipif(importlib.util.find_spec("boto3"), reason="with boto3 it would use the network")
def test_missing_artifact_library_is_reported():
    create_mlflow_client().create_experiment("stagebench", "s3://bucket/artifacts")
    with pytest.raises(sb.BadInput, match=r"install what MLflow needs for s3://.*boto3"):
        run_versus()
    assert [run.info.status for run in search_mlflow_runs()] == ["FAILED"]
