"""A stored training is reused if and only if its dependencies are unchanged."""

import importlib
import os
import sys
from pathlib import Path

import pytest
import torch

import stagebench as sb
from bench import Bench
from stagebench.backends.torch import operations

LATE_READ_IDEA = """
import glob, json, os, pathlib, runpy, importlib.util
import numpy, torch
from stagebench import Idea

class Late(Idea):
    track = "digits"

    def finish(self, model, task, config):
        if config.step == 12:  # after the preflight's last step
            {late_statement}
"""


@pytest.fixture
def site_packages(tmp_path, monkeypatch):
    """Yield a site-packages directory that this process and the workers import from."""
    (directory := tmp_path / "site-packages").mkdir()
    monkeypatch.syspath_prepend(directory)
    yield directory
    for module_name in [
        module_name for module_name in sys.modules if module_name.startswith("my_")
    ]:
        del sys.modules[module_name]


def make_variable_setter(variable_name):
    return lambda write_file, monkeypatch: monkeypatch.setenv(variable_name, "2")


def make_file_editor(file_name):
    return lambda write_file, monkeypatch: write_file(file_name, "22")


@pytest.mark.parametrize(
    ("late_statement", "change_dependency", "expected_suffix"),
    [
        ("os.environ['SET']", make_variable_setter("SET"), "variable SET"),
        ("os.getenv('UNSET')", make_variable_setter("UNSET"), "variable UNSET"),
        ("os.environb.get(b'UNSET')", make_variable_setter("UNSET"), "variable UNSET"),
        ("os.path.getsize('a.txt')", make_file_editor("a.txt"), "path a.txt"),
        ("dict(os.environ)", make_variable_setter("UNSET"), "variables that are set"),
        ("json.load(open('a.txt'))", make_file_editor("a.txt"), "file a.txt"),
        ("numpy.loadtxt('a.txt')", make_file_editor("a.txt"), "a.txt"),
        ("pathlib.Path('b.txt').exists()", make_file_editor("b.txt"), "path b.txt"),
        ("glob.glob('more/*')", make_file_editor("more/b.txt"), "directory more"),
        ("runpy.run_path('far/my_far.py')", make_file_editor("far/my_far.py"), "my_far.py"),
        ("import my_far", make_file_editor("far/my_far.py"), "my_far.py"),
        ("import my_outer", make_file_editor("site-packages/my_inner/deep.py"), "package my_inner"),
        ("import my_outer", make_variable_setter("AT_IMPORT"), "variable AT_IMPORT"),
    ],
)
def test_late_read_is_recorded_as_dependency(
    late_statement, change_dependency, expected_suffix, write_file, site_packages, monkeypatch
):
    for file_name in ("a.txt", "more/a.txt", "far/my_far.py", "site-packages/my_inner/deep.py"):
        write_file(file_name, "1")
    write_file("site-packages/my_inner/__init__.py", "import os; os.getenv('AT_IMPORT')")
    write_file("site-packages/my_outer.py", "import my_inner")
    monkeypatch.syspath_prepend("far")
    monkeypatch.setenv("SET", "1")
    bench = Bench(
        write_file("ideas/late.py", LATE_READ_IDEA.format(late_statement=late_statement)), epochs=1
    )
    # In the second training, the modules are already imported.
    dependencies = [bench.train_eagerly(bench.make_spec(seed)).dependencies for seed in (0, 1)]
    assert operations.find_changed_dependencies(bench.setup.code, dependencies) == [[], []]
    change_dependency(write_file, monkeypatch)
    for changed_dependencies in operations.find_changed_dependencies(
        bench.setup.code, dependencies
    ):
        assert any(
            str(dependency).endswith(expected_suffix) for dependency in changed_dependencies
        ), changed_dependencies


@pytest.mark.parametrize(
    "path_expression",
    ["'data/a.parquet'", "os.path.join('data', 'a.parquet')", "f'data/{chr(97)}.parquet'"],
)
def test_key_covers_named_file_opened_from_c(path_expression, write_file):
    late_statement = f"import pyarrow.parquet as parquet; parquet.read_table({path_expression})"
    idea_path, cache_keys = (
        write_file("late.py", LATE_READ_IDEA.format(late_statement=late_statement)),
        [],
    )
    for content in ("1", "1", "2"):
        write_file("data/a.parquet", content)
        cache_keys.append(Bench(idea_path, epochs=1).setup.key)
    assert cache_keys[0] == cache_keys[1] != cache_keys[2]


def test_subprocess_output_is_always_reported_as_changed(write_file):
    late_statement = "import subprocess; subprocess.check_output(['echo'])"
    bench = Bench(
        write_file("late.py", LATE_READ_IDEA.format(late_statement=late_statement)), epochs=1
    )
    dependencies = bench.train_eagerly(bench.make_spec(0)).dependencies
    assert operations.find_changed_dependencies(bench.setup.code, [dependencies]) == [
        [("untraceable", "output of a command")]
    ]


def test_files_and_variables_written_by_training_are_not_dependencies(write_file):
    late_statement = (
        "os.makedirs('out', exist_ok=True); os.environ.setdefault('OWN', '1'); "
        "torch.save(model.state_dict(), 'out/best.pt'); torch.load('out/best.pt'); "
        "print('done', file=open('log.txt', 'a+'))"
    )
    bench = Bench(
        write_file("late.py", LATE_READ_IDEA.format(late_statement=late_statement)), epochs=1
    )
    dependencies = bench.train_eagerly(bench.make_spec(0)).dependencies
    bench.train_eagerly(bench.make_spec(1))
    assert operations.find_changed_dependencies(bench.setup.code, [dependencies]) == [[]]
    assert "OWN" not in os.environ


def test_checkpoint_overwritten_by_another_training_raises(write_file):
    late_statement = (
        "torch.save(1, 'best.pt'); os.system('cp other.pt best.pt'); torch.load('best.pt')"
    )
    torch.save(2, "other.pt")
    bench = Bench(
        write_file("late.py", LATE_READ_IDEA.format(late_statement=late_statement)), epochs=1
    )
    with pytest.raises(sb.Failure, match=r"best.pt was overwritten by another training"):
        bench.train_eagerly(bench.make_spec(0))


def test_same_code_in_another_directory_has_different_dependencies(write_file):
    source = LATE_READ_IDEA.format(
        late_statement="pathlib.Path(__file__).with_name('a.txt').read_text()"
    )
    for directory in ("one", "two"):
        write_file(f"{directory}/a.txt", directory)
    first_bench, second_bench = (
        Bench(write_file(f"{directory}/late.py", source), epochs=1) for directory in ("one", "two")
    )
    assert first_bench.setup.key == second_bench.setup.key
    assert operations.find_changed_dependencies(
        second_bench.setup.code, [first_bench.train_eagerly(first_bench.make_spec(0)).dependencies]
    ) != [[]]


def test_nondeterministic_code_has_stable_key(write_file):
    source = """
        import os
        from stagebench import Idea
        class Noisy(Idea):
            def loss(self, model, batch, config):
                noise = int.from_bytes(os.urandom(3)) / 1e9
                return super().loss(model, batch, config) * (1 + noise)
    """
    path = write_file("noisy.py", source)
    assert Bench(path, engine="plain").setup.key == Bench(path, engine="plain").setup.key


def test_study_retrains_only_arm_with_changed_dependency(
    write_file, site_packages, monkeypatch, capfd
):
    """Test dependency tracking under the JIT, where a replayed loss reads no dependencies."""
    source = """
        import json, os, pathlib
        from stagebench import Idea
        SETTINGS = json.loads(pathlib.Path(__file__).with_name("settings.json").read_text())

        class Tunable(Idea):
            def loss(self, model, batch, config):
                power = float(os.environ["POWER"]) * SETTINGS["power"] if config.step > 4 else 1
                return super().loss(model, batch, config) ** power
    """
    idea_path, settings_path = (
        write_file("tunable.py", source),
        write_file("settings.json", '{"power": 1}'),
    )

    def run_study(power):
        monkeypatch.setenv("POWER", power)
        record = sb.run(idea_path, steps=8, seeds=2, space={"lr": 0.01}).record
        assert record.bench_report.engine["idea"].path == "compiled"
        return record.cost.reused, record.cost.trained, record.bench_report.idea.per_seed

    *_, first_scores = run_study("2")
    reused_count, trained_count, second_scores = run_study("3")
    assert (reused_count, second_scores != first_scores) == (trained_count, True)
    assert "tunable retrains. Changed: variable POWER" in capfd.readouterr().err
    assert run_study("2") == (2 * trained_count, 0, first_scores)
    settings_path.write_text('{"power": 1.5}')
    assert run_study("2") == (trained_count, trained_count, second_scores)
    stored_bytes = b"".join(path.read_bytes() for path in Path().glob("mlruns/**/inputs.json"))
    assert b'"variable", "POWER"' in stored_bytes
    assert b'"2"' not in stored_bytes


def test_file_change_during_study_raises(write_file):
    late_statement = "open('a.txt').read(); self._seed == 0 and os.system('echo 2 > a.txt')"
    write_file("a.txt", "1")
    idea_path = write_file("late.py", LATE_READ_IDEA.format(late_statement=late_statement))
    with pytest.raises(sb.Failure, match=r"the file a.txt changed while the study ran"):
        sb.run(
            idea_path, epochs=1, seeds=3, space={"lr": 0.01}, engine="plain", workers=1, quiet=True
        )


def test_already_imported_module_does_not_shadow_helper(write_file, monkeypatch):
    write_file("elsewhere/sizes.py", "HIDDEN = 3")
    write_file("sizes.py", "HIDDEN = 5")
    idea_path = write_file(
        "narrow.py",
        """
        from sizes import HIDDEN
        from stagebench import Idea

        class Narrow(Idea):
            space = {"hidden": HIDDEN}
        """,
    )
    monkeypatch.syspath_prepend("elsewhere")
    imported_module = importlib.import_module("sizes")
    assert Bench(idea_path, engine="plain").space["hidden"] == (5,)
    assert sys.modules.pop("sizes") is imported_module
