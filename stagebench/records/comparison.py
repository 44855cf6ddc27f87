"""The outcome of comparing two arms' scores."""

from typing import Literal

from pydantic import Field

from stagebench.records.base import Arm, Better, Params, Record, Scale, Value, omit_if_default

Verdict = Literal["idea better (significant)", "idea worse (significant)", "no significant win"]
PracticalVerdict = Literal["helps", "harms", "negligible", "inconclusive"]
Interval = tuple[float | None, float | None]
"""A bound is None where the interval is unbounded."""


class RowNoise(Record):
    """A jackknife estimate of the variance of an effect over samples of test rows."""

    variance: float | None = Field(description="None if omitting some block yields no score")
    blocks: int


class Edge(Record):
    """The end of a list of values, at which an arm's loss is still improving."""

    name: str
    value: Value
    next_values: tuple[float, ...] = Field(description="the values that continue the list")
    gain: float = Field(description="the improvement extrapolated to the last of `next_values`")


class Regret(Record):
    """The amount by which an arm's best config may be better than its incumbent."""

    mean: float
    bound: float | None = Field(description="about the 99% quantile; None if unbounded")
    edges: tuple[Edge, ...] = omit_if_default(())

    @property
    def edge_gain(self) -> float:
        """The total improvement that is extrapolated beyond the ends of lists."""
        return sum(edge.gain for edge in self.edges)

    def multiply_by(self, factor: float) -> "Regret":
        return Regret(
            mean=factor * self.mean,
            bound=None if self.bound is None else factor * self.bound,
            edges=tuple(
                edge.model_copy(update={"gain": factor * edge.gain}) for edge in self.edges
            ),
        )


class ChallengerTest(Record):
    """The test of a challenger config substituted for its arm's incumbent.

    `p_value` is the p-value of the challenger's effect.
    """

    arm: Arm
    config: Params
    against: Params | None = omit_if_default(None)
    """The other arm's config in this test, if it was not the incumbent."""
    effect: float
    p_value: float
    ci: Interval


class LookTest(Record):
    """The test at one look. `negligible` and `ci` cover tuning error; `p_value` does not."""

    pairs: int
    alpha: float
    effect: float
    idea_ahead: bool
    p_value: float
    p_value_guard: float | None = Field(
        default=None, description="the largest p-value under the worse arm's regret or challengers"
    )
    negligible: bool
    ci: Interval = (None, None)
    rivals: tuple[ChallengerTest, ...] = omit_if_default(())
    rows: RowNoise | None = omit_if_default(None)
    met: bool | None = omit_if_default(None)
    """Whether a requirement has been shown to hold. None while undecided."""
    regrets: dict[Arm, Regret] = omit_if_default({})
    """Each arm's regret, on the test's scale."""
    distinct_pairs: int | None = omit_if_default(None)
    """The number of distinct pairs of scores, if repeated pairs were counted once."""
    t_test: bool = omit_if_default(False)
    one_sided: bool = omit_if_default(False)

    @property
    def effective_p_value(self) -> float:
        return max(self.p_value, self.p_value_guard or 0)

    @property
    def significant(self) -> bool:
        return self.effective_p_value <= self.alpha and (self.idea_ahead or not self.one_sided)

    @property
    def practical_verdict(self) -> PracticalVerdict:
        if self.negligible:
            return "negligible"
        if self.significant:
            return "helps" if self.idea_ahead else "harms"
        return "inconclusive"

    @property
    def verdict(self) -> Verdict:
        if not self.significant:
            return "no significant win"
        return "idea better (significant)" if self.idea_ahead else "idea worse (significant)"


class Comparison(Record):
    """A comparison of two arms, as defined in docs/method.md. Differences are idea − baseline."""

    verdict: Verdict
    practical_verdict: PracticalVerdict
    system_worked: bool
    p_value: float
    p_value_nominal: float
    p_value_raw: float
    exact: bool
    better: Better
    scale: Scale
    margin: float | None
    effect: float
    ci: Interval
    ci_level: float
    effect_pct: float | None
    effect_pct_ci: Interval
    delta_mean: float | None
    paired: bool
    n_pairs: int | None
    n_baseline: int
    n_idea: int
    idea_wins: int | None
    per_seed_diffs: tuple[float | None, ...]
    mde: float | None
    mde_rel_pct: float | None
    mde_80: float | None
    seeds_needed: int | None
    diverged_baseline: int
    diverged_idea: int
    imputed: bool
    looks: tuple[LookTest, ...]
    notes: tuple[str, ...]
    seeds_only: bool = omit_if_default(False)
    method: str | None = omit_if_default(None)
    tasks: dict[str, "Comparison"] = omit_if_default({})
