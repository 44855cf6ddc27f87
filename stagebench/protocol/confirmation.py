"""One look at test data: the incumbents on paired seeds, then their challengers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from stagebench.protocol.ask_tell import Procedure
from stagebench.records.base import ARMS, Arm, Params, get_other_arm
from stagebench.records.comparison import RowNoise
from stagebench.records.log import ComparisonSet, ConfigPair, TuningScale
from stagebench.records.plan import Look, Metric, Plan
from stagebench.records.space import is_listed_config
from stagebench.records.training import Result, Spec
from stagebench.stats.interim_test import Challenger, InterimTest
from stagebench.stats.samples import Samples
from stagebench.stats.t_tests import estimate_jackknife_variance

Results = Mapping[Arm, Sequence[Result]]


@dataclass(frozen=True)
class Confirmation:
    """The outcome of one look."""

    incumbents: Mapping[Arm, Params]
    seeds: range
    results: Results
    """The incumbents' results, in seed order."""
    interim_test: InterimTest
    unit_ratio: float
    """The change in the test score per unit of validation loss."""


def run_confirmation(
    plan: Plan, look: Look, comparison_set: ComparisonSet
) -> Procedure[Confirmation]:
    """Test the incumbents at `look`, then each challenger that could still change the verdict."""
    incumbents = comparison_set.leaders
    seeds = plan.seeds[: look.pairs]
    results = yield from _train_pairs(plan, seeds, incumbents, incumbents)
    samples = _build_look_samples(plan, look, results)
    if not look.t_test:  # a few discrete scores can be equal by chance
        samples.require_variation()
    unit_ratio = _estimate_unit_ratio(plan, comparison_set.tuning_scale, samples)
    interim_test = InterimTest(
        look,
        samples,
        require=plan.require,
        regrets={
            arm: regret.multiply_by(unit_ratio) for arm, regret in comparison_set.regrets.items()
        },
        min_gate_pairs=plan.min_gate_pairs,
    )
    confirmation = Confirmation(incumbents, seeds, results, interim_test, unit_ratio)
    pending_pairs = list(comparison_set.rivals)
    while config_pair := next(
        (pair for pair in pending_pairs if pair.arm in interim_test.arms_to_challenge), None
    ):
        pending_pairs.remove(config_pair)
        interim_test = interim_test.copy_with_challenger(
            (yield from evaluate_challenger(plan, confirmation, config_pair))
        )
    return replace(confirmation, interim_test=interim_test)


def evaluate_challenger(
    plan: Plan, confirmation: Confirmation, config_pair: ConfigPair
) -> Procedure[Challenger]:
    """Train the configs of `config_pair` on the seeds of `confirmation`."""
    incumbents = confirmation.incumbents
    opponent_arm = get_other_arm(config_pair.arm)
    results = yield from _train_pairs(plan, confirmation.seeds, config_pair.configs, incumbents)
    samples = _build_look_samples(plan, confirmation.interim_test.look, results)
    opponent_config = (
        None if config_pair.against == incumbents[opponent_arm] else config_pair.against
    )
    return Challenger(config_pair.arm, config_pair.config, samples, opponent_config)


def build_confirmation_specs(
    plan: Plan, arm: Arm, config: Params, seeds: Sequence[int], *, rival: bool = False
) -> list[Spec]:
    may_fail = rival and not is_listed_config(plan.get_arm_plan(arm).space, config)
    return [
        plan.create_spec(arm, "confirm", config, seed, rival=rival, may_fail=may_fail)
        for seed in seeds
    ]


def list_look_specs(
    plan: Plan, look: Look, comparison_set: ComparisonSet, first_pair_index: int = 0
) -> list[Spec]:
    """Return every training that `look` may need, including those of all challengers."""
    seeds = plan.seeds[first_pair_index : look.pairs]
    config_sets = [comparison_set.leaders, *(pair.configs for pair in comparison_set.rivals)]
    return [
        spec
        for configs in config_sets
        for arm in ARMS
        for spec in build_confirmation_specs(plan, arm, configs[arm], seeds)
    ]


def build_paired_samples(results: Results, metric: Metric) -> Samples:
    baseline_scores, idea_scores = (
        np.array([result.scores[metric.name] for result in results[arm]]) for arm in ARMS
    )
    finite_indices = np.flatnonzero(np.isfinite(baseline_scores) & np.isfinite(idea_scores))
    return Samples(
        baseline_scores,
        idea_scores,
        metric,
        rows=_estimate_row_noise(results, metric, finite_indices.tolist()),
    )


def _build_look_samples(plan: Plan, look: Look, results: Results) -> Samples:
    return replace(
        build_paired_samples(results, plan.metric),
        t_test=look.t_test,
        has_consecutive_seeds=plan.protocol_version >= 2,
    )


def _estimate_unit_ratio(plan: Plan, tuning_scale: TuningScale | None, samples: Samples) -> float:
    """Return the factor that converts a regret in validation loss to the test's scale.

    Two metrics are converted by the ratio of their noise. Scores of one metric are assumed to have
    the same unit, unless both the noise and the magnitude of the test scores are larger, as with a
    percentage against a fraction.
    """
    if tuning_scale is None or not tuning_scale.noise_sd:
        return 1.0
    noise_ratio = samples.arm_sd / tuning_scale.noise_sd
    if plan.tuning_metric:
        return noise_ratio
    if plan.metric.scale == "log" or not tuning_scale.magnitude:
        return 1.0
    magnitude = np.nanmean(np.abs(np.concatenate(samples.arms)))
    return max(1.0, min(noise_ratio, float(magnitude) / tuning_scale.magnitude))


def _train_pairs(
    plan: Plan,
    seeds: range,
    configs: Mapping[Arm, Params],
    incumbents: Mapping[Arm, Params],
) -> Procedure[Results]:
    specs_by_arm = (
        build_confirmation_specs(
            plan, arm, configs[arm], seeds, rival=configs[arm] != incumbents[arm]
        )
        for arm in ARMS
    )
    results = yield [spec for arm_specs in specs_by_arm for spec in arm_specs]
    return {"baseline": results[: len(seeds)], "idea": results[len(seeds) :]}


def _estimate_row_noise(
    results: Results, metric: Metric, finite_indices: Sequence[int]
) -> RowNoise | None:
    """Estimate the row-sampling variance from the non-diverged pairs at `finite_indices`.

    Return None unless all of those pairs have leave-one-block-out scores.
    """
    jackknife_scores = [
        [results[arm][i].without_blocks.get(metric.name, ()) for i in finite_indices]
        for arm in ARMS
    ]
    block_counts = {len(scores) for arm_scores in jackknife_scores for scores in arm_scores}
    if len(block_counts) != 1 or block_counts == {0}:
        return None
    with np.errstate(all="ignore"):
        baseline_scores, idea_scores = (
            np.log(jackknife_scores) if metric.scale == "log" else np.array(jackknife_scores)
        )
        return estimate_jackknife_variance(idea_scores - baseline_scores)
