"""Tests that a cache key covers every input that can affect a training's result."""

import shutil
from dataclasses import replace

import grimp

from bench import Bench
from stagebench.backends.torch import cache_keys
from stagebench.cache import keys

IDEA = """
import pathlib
from stagebench import Idea
{imports}

class Scaled(Idea):
    def loss(self, model, batch, config):
        {loss_statement}
        return super().loss(model, batch, config) * {factor}
"""


def write_idea(
    write_file, import_statements="", loss_statement="pass", factor="2", file_name="scaled.py"
):
    return write_file(
        file_name,
        IDEA.format(imports=import_statements, loss_statement=loss_statement, factor=factor),
    )


def get_cache_keys(idea_path, **options):
    return [Bench(idea_path, arm, **options).setup.key for arm in ("baseline", "idea")]


def test_idea_edit_changes_only_the_idea_key(write_file):
    keys_before = get_cache_keys(write_idea(write_file))
    assert get_cache_keys(write_idea(write_file), space={"lr": [0.5]}) == keys_before
    keys_after = get_cache_keys(write_idea(write_file, loss_statement="print"))
    assert keys_after[0] == keys_before[0] == get_cache_keys("realnvp")[0]
    assert keys_after[1] != keys_before[1]


def test_key_covers_nested_and_lazy_imports(write_file):
    write_file("helpers/__init__.py", "from .deep import unused")
    nested_module = write_file("helpers/deep.py", "unused = 1")
    path = write_idea(write_file, loss_statement="import helpers")
    key_before = get_cache_keys(path)[1]
    nested_module.write_text("unused = 2")
    assert get_cache_keys(path)[1] != key_before


def test_key_covers_data_file_read_by_idea(write_file):
    factor_file = write_file("factor.txt", "2")
    path = write_idea(write_file, factor="float(pathlib.Path('factor.txt').read_text())")
    key_before = get_cache_keys(path)[1]
    factor_file.write_text("3")
    assert get_cache_keys(path)[1] != key_before


def test_same_named_helper_modules_are_isolated(write_file):
    benches = []
    for factor in (1, 10):
        write_file(f"{factor}/utils.py", f"FACTOR = {factor}")
        path = write_idea(
            write_file,
            loss_statement="import utils",
            factor="utils.FACTOR",
            file_name=f"{factor}/scaled.py",
        )
        benches.append(Bench(path, epochs=1))
    small_loss, large_loss = (
        bench.train(bench.make_spec(0))[0].curves["train_loss"][0][1] for bench in benches
    )
    assert 9.9 < large_loss / small_loss < 10.1


def test_training_uses_source_snapshot_after_file_edit(write_file):
    path = write_idea(write_file)
    bench = Bench(path, epochs=1)
    results_before = bench.train(bench.make_spec(0))
    path.write_text("raise SystemExit")
    assert bench.train(bench.make_spec(0)) == results_before


def find_training_modules():
    """Return the modules that import torch, their transitive imports and parent packages."""
    import_graph = grimp.build_graph(
        "stagebench",
        include_external_packages=True,
        exclude_type_checking_imports=True,
        cache_dir=None,
    )
    module_names = import_graph.find_modules_that_directly_import("torch") | {
        "stagebench.backends.torch.operations"
    }
    module_names |= set().union(*map(import_graph.find_upstream_modules, module_names))
    module_names |= {
        module_name.rsplit(".", depth)[0]
        for module_name in module_names
        for depth in range(module_name.count("."))
    }
    return {
        module_name for module_name in module_names if module_name.startswith("stagebench.")
    } | {"stagebench"}


def test_edit_to_any_training_module_changes_the_key(tmp_path, monkeypatch):
    package_directory = shutil.copytree(keys.PACKAGE, tmp_path / "copy/stagebench")
    monkeypatch.setattr(keys, "PACKAGE", package_directory)
    compute_digest = keys.compute_package_digest.__wrapped__

    def does_edit_change_digest(module_name):
        path, digest_before = (
            package_directory.parent.joinpath(*module_name.split(".")),
            compute_digest(),
        )
        with (path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).open("a") as file:
            file.write("# edited\n")
        return compute_digest() != digest_before

    module_names = find_training_modules()
    assert {
        "stagebench.records.base",
        "stagebench.models.gpt",
        "stagebench.backends.torch",
    } <= module_names
    assert [
        module_name
        for module_name in sorted(module_names)
        if not does_edit_change_digest(module_name)
    ] == []
    assert not does_edit_change_digest("stagebench.cli")


def test_package_digest_is_part_of_the_key(monkeypatch):
    setup = Bench("placebo", steps=1, engine="plain").setup
    assert setup.engine_digest == cache_keys.compute_engine_digest()
    assert replace(setup, engine_digest="other").key != setup.key
    monkeypatch.setattr(cache_keys, "compute_package_digest", lambda: "other")
    assert cache_keys.compute_engine_digest.__wrapped__() != setup.engine_digest
