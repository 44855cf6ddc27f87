"""The hypothesis test at one look, on two incumbent configs.

The estimand is the difference between the arms at their optimal configs, and tuning may have missed
either optimum. A better baseline config can only shift the effect against the idea, and a better
idea config only in its favor. An arm's regret, or a challenger of that arm, therefore widens only
one bound of the interval, and requires no multiple-comparison correction.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from scipy.special import ndtri, stdtrit

from stagebench.errors import BadInput
from stagebench.records.base import ARMS, Arm, Params
from stagebench.records.comparison import ChallengerTest, Interval, LookTest, Regret
from stagebench.records.plan import Look, RequirementName
from stagebench.stats.samples import Samples, compute_hull, get_scaled_margin

REGRET_BOUND_Z_SCORE = 2.65
"""The normal quantile that `Regret.bound` stands for. It is rescaled to each look's level."""


@dataclass(frozen=True)
class Challenger:
    """A top-ranked config of an arm other than its incumbent, with its scores."""

    arm: Arm
    config: Params
    samples: Samples
    """The scores with `config` substituted for the incumbent of `arm`."""
    opposing_config: Params | None = None
    """The config used for the other arm, or None for the other arm's incumbent."""


@dataclass(frozen=True)
class InterimTest:
    """The scores at one look and the resulting hypothesis test."""

    look: Look
    samples: Samples
    challengers: tuple[Challenger, ...] = ()
    require: RequirementName | None = None
    regrets: Mapping[Arm, Regret] = field(default_factory=dict)
    """Each arm's regret, on the test's scale."""
    min_gate_pairs: int = 0
    """The fewest pairs on which "no-harm" is met, unless the arms score identically."""

    def __post_init__(self) -> None:
        if sum(self.samples.diverged) == len(self.samples.baseline) + len(self.samples.idea):
            raise BadInput(
                "every training of both arms diverged, so there are no scores to compare"
            )

    def copy_with_challenger(self, challenger: Challenger) -> "InterimTest":
        return replace(self, challengers=(*self.challengers, challenger))

    def copy_without_edges(self) -> "InterimTest":
        """Return this test as if no config beyond the edge of a list could be better."""
        regrets = {
            arm: regret.model_copy(update={"edges": ()}) for arm, regret in self.regrets.items()
        }
        return replace(self, regrets=regrets)

    @cached_property
    def allowances(self) -> dict[Arm, float]:
        """The amount by which each arm's regret extends the bound that favors that arm.

        The regret's uncertainty and the sampling error are independent, so they add in quadrature
        (the method of variance estimates recovery).
        """
        allowances = dict.fromkeys(ARMS, 0.0)
        for arm, regret in self.regrets.items():
            if regret.bound is None:
                allowances[arm] = math.inf
                continue
            upper_level = 1 - self.look.alpha / 2
            half_width = stdtrit(self.look.pairs - 1, upper_level) * self.samples.standard_error
            spread = (regret.bound - regret.mean) * ndtri(upper_level) / REGRET_BOUND_Z_SCORE
            allowances[arm] = float(
                regret.mean + math.hypot(half_width, spread) - half_width + regret.edge_gain
            )
        return allowances

    @property
    def trailing_arm(self) -> Arm:
        """The arm with the worse point estimate; the idea if the effect is zero."""
        return "baseline" if self.samples.worse_sign * self.samples.effect < 0 else "idea"

    @property
    def arms_to_challenge(self) -> tuple[Arm, ...]:
        """The arms whose challengers could change the verdict or the requirement's result."""
        verdict = self.decision.practical_verdict
        if verdict != "inconclusive":
            return ARMS if verdict == "negligible" else (self.trailing_arm,)
        if self.decision.met is None:
            return ()
        return ("baseline",) if self.decision.met else ("idea",)

    @cached_property
    def decision(self) -> LookTest:
        """The test result without the confidence interval, which is much slower to compute."""
        trailing_arm = self.trailing_arm
        guard_p_value = None
        if self.allowances[trailing_arm] or len(self._get_tested_samples(trailing_arm)) > 1:
            guard_p_value = self._compute_advantage_p_value(trailing_arm, 0)
        repeats = self.samples.repeats
        look_test = LookTest(
            pairs=self.look.pairs,
            alpha=self.look.alpha,
            effect=self.samples.effect,
            idea_ahead=self.trailing_arm == "baseline",
            p_value=self.samples.compute_p_value(),
            p_value_guard=guard_p_value,
            negligible=all(map(self._is_advantage_below_margin, ARMS)),
            rows=self.samples.rows,
            regrets=dict(self.regrets),
            distinct_pairs=repeats.distinct_count if repeats else None,
            t_test=self.look.t_test,
            one_sided=self.look.one_sided,
        )
        return (
            look_test.model_copy(update={"met": self._check_requirement(look_test)})
            if self.require
            else look_test
        )

    @cached_property
    def test(self) -> LookTest:
        """The full test result, with the confidence interval and each challenger's test."""
        challenger_tests = [
            ChallengerTest(
                arm=challenger.arm,
                config=challenger.config,
                against=challenger.opposing_config,
                effect=challenger.samples.effect,
                p_value=challenger.samples.compute_p_value(),
                ci=challenger.samples.compute_interval(self.look.alpha),
            )
            for challenger in self.challengers
        ]
        lower_padding, upper_padding = (
            self.allowances[arm]
            for arm in sorted(ARMS, key=lambda arm: _get_favoring_sign(self.samples, arm))
        )
        ci = self.samples.compute_interval(self.look.alpha, (lower_padding, upper_padding))
        for challenger_test in challenger_tests:
            ci = widen_interval(ci, challenger_test, self.samples)
        return self.decision.model_copy(update={"ci": ci, "rivals": tuple(challenger_tests)})

    def _check_requirement(self, look_test: LookTest) -> bool | None:
        """Return whether `self.require` is met, or None if the test is inconclusive."""
        verdict = look_test.practical_verdict
        if self.require == "helps":
            if verdict == "inconclusive" and not self._is_advantage_below_margin("idea"):
                return None
            return verdict == "helps"
        if not self.look.t_test and all(
            samples.identical for samples in self._get_tested_samples("baseline")
        ):
            return True
        if verdict == "helps" or self._is_advantage_below_margin("baseline"):
            return True if self.look.pairs >= self.min_gate_pairs else None
        # A significant regression may still be within the margin.
        margin = get_scaled_margin(self.samples.metric) or 0
        exceeds_margin = self._compute_advantage_p_value("idea", -margin) <= self.look.alpha
        return False if verdict == "harms" and exceeds_margin else None

    def _get_tested_samples(self, arm: Arm) -> list[Samples]:
        """Return the samples of the incumbents, then those of each challenger of `arm`."""
        return [
            self.samples,
            *(challenger.samples for challenger in self.challengers if challenger.arm == arm),
        ]

    def _is_advantage_below_margin(self, arm: Arm) -> bool:
        """Return whether the test rejects that `arm` is better by at least the margin.

        A challenger's diverged training counts as a loss for that challenger.
        """
        margin = get_scaled_margin(self.samples.metric)
        if margin is None or any(self.samples.diverged):
            return False
        return self._compute_advantage_p_value(arm, margin) <= self.look.alpha

    def _compute_advantage_p_value(self, arm: Arm, advantage: float) -> float:
        """Return the p-value of `arm`, at its best config, being better by >= `advantage`."""
        favoring_sign = _get_favoring_sign(self.samples, arm)
        incumbent_samples, *challenger_samples = self._get_tested_samples(arm)
        shifted_samples = [(incumbent_samples, advantage - self.allowances[arm])]
        shifted_samples += [(samples, advantage) for samples in challenger_samples]
        return max(
            samples.compute_directional_p_value(favoring_sign * shift, favoring_sign)
            for samples, shift in shifted_samples
        )


def widen_interval(ci: Interval, challenger_test: ChallengerTest, samples: Samples) -> Interval:
    """Extend the bound of `ci` favoring the challenger's arm to cover `challenger_test.ci`."""
    hull_low, hull_high = compute_hull(ci, challenger_test.ci)
    return (
        (ci[0], hull_high)
        if _get_favoring_sign(samples, challenger_test.arm) > 0
        else (hull_low, ci[1])
    )


def _get_favoring_sign(samples: Samples, arm: Arm) -> int:
    """Return the sign of an effect that favors `arm`."""
    return samples.worse_sign if arm == "baseline" else -samples.worse_sign
