"""`stagebench.compare`: statistical comparison of externally produced scores."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from stagebench import limits
from stagebench.errors import BadInput, join_truncated, make_unknown_name_error
from stagebench.records.base import Better, Scale
from stagebench.records.comparison import Comparison
from stagebench.records.plan import Metric, parse_declared_metric
from stagebench.stats.compare import compare_samples
from stagebench.stats.permutation import FloatArray
from stagebench.stats.rates import RateSamples
from stagebench.stats.samples import Samples
from stagebench.stats.tasks import TaskSamples

TEST_METHODS = ("permutation", "t")
MLFLOW_INFINITY = 1.797e308
"""MLflow stores an infinity as the largest finite float."""


def compare(
    baseline: Any = None,
    idea: Any = None,
    *,
    better: Better,
    scale: Scale = "raw",
    margin: float | None = None,
    paired: bool = True,
    folds: int | None = None,
    target: float | None = None,
    task: Any = None,
    test_method: str = "permutation",
    one_sided: bool = False,
) -> Comparison:
    """Compare externally produced `baseline` and `idea` scores.

    Sequences are paired by position; dicts and pandas Series by their keys. NaN or ±inf is a
    diverged training. On the log scale `margin` is relative: 0.05 is 5%.

    `folds` is the fold count, if the pairs come from cross-validation. With `target`, pass the
    scores of one arm only. `task` is either a sequence with the task name of each score, or True
    if each arm is a dict from task name to scores.

    `test_method="t"` selects a t-test. With `one_sided`, only an improvement is tested.
    """
    if test_method not in TEST_METHODS:
        raise make_unknown_name_error("test method", str(test_method), TEST_METHODS)
    metric = parse_declared_metric("score", better=better, scale=scale, margin=margin)
    if folds is not None and not (paired and isinstance(folds, int) and folds >= 2):
        raise BadInput(f"folds must be an integer >= 2 and requires paired scores, got {folds!r}")
    if (baseline is None) + (idea is None) != (target is not None):
        raise BadInput("expected both baseline and idea scores, or one arm's scores and a target")
    if target is not None:
        if not (math.isfinite(target) and paired):
            raise BadInput(f"target must be finite and requires paired scores, got {target}")
        baseline, idea = None, baseline if idea is None else idea
    if task is None or task is False:
        samples = _build_samples(baseline, idea, metric, paired, folds, target, min_count=2)
        if not samples.is_binary:  # binary scores can validly be constant
            samples.require_variation()
        if test_method == "t":
            samples = Samples(
                samples.baseline, samples.idea, metric, paired, folds=folds, t_test=True
            )
        seeds_only = not (folds or samples.is_binary)
        return compare_samples(samples, seeds_only=seeds_only, one_sided=one_sided)
    if test_method == "t" or one_sided:
        raise BadInput("test_method='t' and one_sided apply to one task, so they exclude task")
    idea_by_task = _group_by_task("idea", idea, task)
    baseline_by_task = (
        dict.fromkeys(idea_by_task)
        if baseline is None
        else _group_by_task("baseline", baseline, task)
    )
    samples_by_task = {}
    for task_name, baseline_scores, idea_scores in zip(
        idea_by_task, *_align_by_key(baseline_by_task, idea_by_task, "task"), strict=True
    ):
        try:
            samples_by_task[str(task_name)] = _build_samples(
                baseline_scores, idea_scores, metric, paired, folds, target, min_count=1
            )
        except BadInput as error:
            raise BadInput(f"task {task_name}: {error}") from None
    return _compare_across_tasks(samples_by_task)


def _compare_across_tasks(samples_by_task: Mapping[str, Samples]) -> Comparison:
    if not 2 <= len(samples_by_task) <= limits.MAX_TASK_COUNT:
        raise BadInput(
            f"the task count must be between 2 and {limits.MAX_TASK_COUNT:,}, "
            f"got {len(samples_by_task):,}"
        )
    comparison_by_task = {
        task_name: compare_samples(samples) for task_name, samples in samples_by_task.items()
    }
    overall_comparison = compare_samples(TaskSamples.from_tasks(list(samples_by_task.values())))
    diverged_counts = [
        sum(samples.diverged[arm_index] for samples in samples_by_task.values())
        for arm_index in (0, 1)
    ]
    divergence_fields = {
        "diverged_baseline": diverged_counts[0],
        "diverged_idea": diverged_counts[1],
    }
    cleared_power_fields = dict.fromkeys(("mde", "mde_rel_pct", "mde_80", "seeds_needed"))
    return overall_comparison.model_copy(
        update={
            "tasks": comparison_by_task,
            "imputed": any(diverged_counts),
            **divergence_fields,
            **cleared_power_fields,
        }
    )


def _build_samples(
    raw_baseline_scores: Any,
    raw_idea_scores: Any,
    metric: Metric,
    paired: bool,
    fold_count: int | None,
    target: float | None,
    *,
    min_count: int,
) -> Samples:
    if paired and hasattr(raw_baseline_scores, "items") and hasattr(raw_idea_scores, "items"):
        raw_baseline_scores, raw_idea_scores = _align_by_key(
            raw_baseline_scores, raw_idea_scores, "seed"
        )
    idea_scores = validate_scores("idea", raw_idea_scores, min_count)
    if target is not None:
        is_rate = {*idea_scores.tolist()} <= {0, 1} and 0 <= target <= 1 and metric.scale == "raw"
        samples_class = RateSamples if is_rate and not fold_count else Samples
        return samples_class(
            np.full(len(idea_scores), float(target)), idea_scores, metric, folds=fold_count
        )
    baseline_scores = validate_scores("baseline", raw_baseline_scores, min_count)
    if paired and len(baseline_scores) != len(idea_scores):
        raise BadInput(
            f"the baseline has {len(baseline_scores)} scores and the idea {len(idea_scores)}; "
            "a paired comparison requires the same seeds in both arms; otherwise compare unpaired"
        )
    if fold_count and len(idea_scores) % fold_count:
        raise BadInput(
            f"the pair count must be a multiple of folds={fold_count}, got {len(idea_scores)}"
        )
    return Samples(baseline_scores, idea_scores, metric, paired, folds=fold_count)


def _group_by_task(arm_name: str, scores: Any, task: Any) -> dict[Any, Any]:
    if task is True:
        if not hasattr(scores, "items"):
            raise BadInput(
                f"with task=True, the {arm_name} must be a dict by task, "
                f"got {type(scores).__name__}"
            )
        return {
            task_name: [task_scores] if np.isscalar(task_scores) else task_scores
            for task_name, task_scores in scores.items()
        }
    validated_scores = validate_scores(arm_name, scores)
    if isinstance(task, str) or len(task) != len(validated_scores):
        raise BadInput(
            f"task must label each of the {arm_name}'s {len(validated_scores)} scores, "
            f"got {task!r:.60}"
        )
    scores_by_task: dict[Any, list[float]] = {}
    for task_name, score in zip(task, validated_scores, strict=True):
        scores_by_task.setdefault(task_name, []).append(score)
    return scores_by_task


def _align_by_key(baseline: Any, idea: Any, key_name: str) -> tuple[list[Any], list[Any]]:
    """Return the values of both mappings in the key order of `idea`. The keys must match."""
    arm_mappings = []
    for arm_name, scores in (("baseline", baseline), ("idea", idea)):
        score_by_key: dict[Any, Any] = {}
        for key, score in scores.items():
            if key in score_by_key:
                raise BadInput(f"duplicate {key_name} {key} in the {arm_name}")
            score_by_key[key] = score
        arm_mappings.append(score_by_key)
    for arm_name, arm_scores, other_arm_scores in zip(
        ("baseline", "idea"), arm_mappings, arm_mappings[::-1], strict=True
    ):
        if unmatched_keys := [key for key in arm_scores if key not in other_arm_scores]:
            raise BadInput(f"only the {arm_name} has {key_name} {join_truncated(unmatched_keys)}")
    return [arm_mappings[0][key] for key in arm_mappings[1]], list(arm_mappings[1].values())


def validate_scores(arm_name: str, raw_scores: Any, min_count: int = 2) -> FloatArray:
    """Validate the scores of `arm_name` and return a float array, with infinities as NaN."""
    score_sequence = list(raw_scores.values()) if isinstance(raw_scores, Mapping) else raw_scores
    try:
        scores = np.asarray(score_sequence, dtype=float)
    except (TypeError, ValueError) as error:
        raise BadInput(f"the {arm_name}'s scores must be numbers: {error}") from None
    if scores.ndim != 1 or len(scores) < min_count:
        raise BadInput(
            f"the {arm_name} must be a one-dimensional sequence of two or more scores, "
            f"got shape {scores.shape}"
        )
    limits.check_limit(f"scores of the {arm_name}", len(scores), limits.MAX_SCORE_COUNT)
    if any(score is None for score in score_sequence):
        raise BadInput(f"the {arm_name}'s scores contain None; use nan for a diverged training")
    scores = np.where(np.abs(scores) >= MLFLOW_INFINITY, np.nan, scores)
    if (np.abs(scores) > 1e150).any():
        raise BadInput(
            f"the {arm_name}'s scores must not exceed 1e150 in magnitude, "
            f"got {np.nanmax(np.abs(scores)):g}; use inf for a diverged training"
        )
    return scores
