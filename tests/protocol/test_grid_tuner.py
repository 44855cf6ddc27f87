import math

from stagebench.records.base import ARMS
from stagebench.records.plan import TUNING_SEEDS, Look
from synthetic import LEARNING_RATES, build_plan, make_quadratic_loss, run_to_last_look


def run_grid_study(shared_space, idea_space, compute_loss, trained_specs=None):
    plan = build_plan(shared_space, idea_space, tuning="grid", looks=(Look(pairs=8, alpha=0.05),))
    return run_to_last_look(plan, compute_loss, trained_specs)


def test_baseline_fills_equal_budget_with_finer_grid():
    outcome = run_grid_study({"lr": LEARNING_RATES}, {"K": [2, 4, 8]}, make_quadratic_loss(0.01))
    baseline_configs, idea_configs = (
        [trial.config for trial in outcome.tried_configs[arm]] for arm in ARMS
    )
    baseline_rates = {config["lr"] for config in baseline_configs}
    assert len(baseline_rates) == len(baseline_configs) == len(set(map(str, idea_configs))) == 15
    assert {config["lr"] for config in idea_configs} < baseline_rates
    assert (min(baseline_rates), max(baseline_rates)) == (0.001, 0.1)


def test_every_config_gets_four_seeds():
    run_grid_study({"lr": [0.00999, 0.01]}, {}, make_quadratic_loss(0.01), specs := [])
    tuning_seeds = [spec.seed for spec in specs if spec.phase == "tune"]
    assert sorted(tuning_seeds) == sorted(TUNING_SEEDS * 4)


def test_config_with_diverged_seed_is_not_selected():
    def compute_loss(spec, noise):
        is_diverged = spec.config["lr"] == 0.01 and spec.seed == TUNING_SEEDS[2]
        return -math.inf if is_diverged else make_quadratic_loss(0.009)(spec, noise)

    outcome = run_grid_study({"lr": LEARNING_RATES}, {}, compute_loss)
    assert outcome.comparison_set.leaders["idea"] == {"lr": 0.003}
