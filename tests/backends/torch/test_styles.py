"""Tests that ideas in the styles of published code (ideas/) match the eager loop's result."""

from pathlib import Path

import pytest

import stagebench as sb
from bench import Bench, assert_close
from stagebench.backends.torch.jit import checks
from stagebench.records.space import enumerate_grid
from support import assert_store_consistent

IDEA_FILES = {
    path.stem: path for path in sorted(Path(__file__).with_name("ideas").glob("[!_]*.py"))
}
COMPILED_IDEAS = {
    *("batch_stats_eval", "hook_warm_up", "hyper_inplace", "in_place_inputs", "lookahead"),
    *("running_scale", "schedule_free", "step_branches", "step_warm_up", "two_optimizers"),
    *("rate_in_loss", "value_lookup", "denormal_eps"),
}
SMALL_OPTIONS = {"epochs": 5, "space": {"lr": 0.01}}


@pytest.mark.parametrize(
    "idea_names",
    [[*IDEA_FILES][::16], pytest.param([*IDEA_FILES], marks=pytest.mark.slow)],
    ids=["a few", "all"],
)
def test_study_matches_eager_loop(idea_names):
    studies = sb.run(
        [IDEA_FILES[idea_name] for idea_name in idea_names], seeds=2, quiet=True, **SMALL_OPTIONS
    )
    registry = sb.Registry()
    for idea_name, study in zip(idea_names, studies, strict=True):
        expected_engine = "compiled" if idea_name in COMPILED_IDEAS else "plain"
        bench = Bench(IDEA_FILES[idea_name], **SMALL_OPTIONS)
        assert study.report["bench_report"]["engine"]["idea"]["path"] == expected_engine, idea_name
        assert study.report["bench_report"]["engine"]["baseline"]["path"] == "compiled"
        trainings = registry.trainings(study.id, idea=idea_name)
        assert set(trainings.engine) == {expected_engine}, idea_name
        last_training = trainings[trainings.seed == 1].iloc[0]
        expected_loss = bench.train_eagerly(
            bench.make_spec(1, "confirm", **last_training.config)
        ).scores["cross_entropy"]
        assert last_training.test_cross_entropy == pytest.approx(
            expected_loss, rel=1e-3 * (expected_engine != "plain")
        ), idea_name
    assert_store_consistent()


@pytest.mark.parametrize("idea_name", IDEA_FILES)
def test_reference_run_without_checks_rejects_every_incorrect_replay(idea_name, monkeypatch):
    for check_name in (
        check_name for check_name in dir(checks) if check_name.startswith("require_")
    ):
        monkeypatch.setattr(checks, check_name, lambda *_: None)
    bench = Bench(IDEA_FILES[idea_name], **SMALL_OPTIONS)
    fallback_reason = bench.get_fallback_reason(*enumerate_grid(bench.space))
    # Only hooks read what `late_average` modifies, so only a conservative check rejects that idea.
    assert (fallback_reason is None) == (idea_name in {*COMPILED_IDEAS, "late_average"}), (
        fallback_reason
    )
    if fallback_reason is None:
        specs = [bench.make_spec(seed) for seed in (0, 1)]
        assert_close(bench.train(*specs)[1], bench.train_eagerly(specs[1]), 2e-2)
