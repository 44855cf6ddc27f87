"""Regression tests for score tables that are prone to incorrect verdicts."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import stagebench as sb
from stagebench import meta
from stagebench.stats.samples import Samples
from support import parse_strict_json, run_cli_in_process

WIDE_OPTIONS = "--baseline=old --idea=new"
LONG_OPTIONS = "--arm=model --value=score --baseline=old --idea=new"
NOISE = np.random.default_rng(0).normal(size=(4, 30)).round(3)


def make_wide_csv(**columns):
    return pd.DataFrame(columns).to_csv(index=False)


def make_long_csv(baseline_scores, idea_scores, **columns):
    return make_wide_csv(
        model=["old"] * len(baseline_scores) + ["new"] * len(idea_scores),
        score=[*baseline_scores, *idea_scores],
        **columns,
    )


@pytest.fixture
def compare_runner(write_file):
    def run_compare(table_text, options, file_name="scores.csv"):
        return parse_strict_json(
            run_cli_in_process(
                "compare",
                write_file(file_name, table_text),
                "--better=higher",
                "--json",
                *options.split(),
            )
        )

    return run_compare


@pytest.mark.parametrize("order_scores", [list, sorted])
def test_score_near_the_mean_is_not_a_summary(order_scores, compare_runner):
    baseline_scores = [0.8, 0.82, 0.81, 0.81, 0.79, 0.795, 0.785]
    idea_scores = [0.812, 0.826, 0.808, 0.831, 0.822, 0.815, 0.829]
    comparison = compare_runner(
        make_long_csv(order_scores(baseline_scores), order_scores(idea_scores)),
        f"{LONG_OPTIONS} --unpaired",
    )
    assert (comparison["n_baseline"], comparison["n_idea"], comparison["p_value_raw"]) == (
        7,
        7,
        34 / 3432,
    )
    assert comparison["effect"] == pytest.approx(0.019)


def test_label_with_summary_prefix_is_not_a_summary(compare_runner):
    network_names = [
        "ResNet",
        "VGG",
        "ViT",
        "MLP",
        "DenseNet",
        "MobileNet",
        "SE-ResNet",
        "SE-ResNeXt",
    ]
    baseline_scores = np.array([0.8, 0.7, 0.82, 0.6, 0.81, 0.75, 0.83, 0.84])
    table_text = make_wide_csv(
        net=network_names,
        old=baseline_scores,
        new=(baseline_scores + ([0.01] * 6 + [-0.13, -0.12])).round(2),
    )
    comparison = compare_runner(table_text, f"{WIDE_OPTIONS} --pair=net")
    assert (comparison["n_pairs"], comparison["p_value"]) == (8, 0.5)


CURVE_SCORES = {"old": 3 / np.arange(1, 13), "new": 2.9 / np.arange(1, 13)}
SIX_RUN_SCORES = {"old": NOISE[0, :6], "new": NOISE[1, :6]}
LEARNING_RATES = [0.1, 0.2, 0.3, 0.15, 0.25, 0.12] * 2
REJECTED_CASES = {
    "mixed decimal separators": (
        "seed;old;new\n1;1,23;1.201\n2;1,30;1.250",
        WIDE_OPTIONS,
        "point could.*decimal comma",
    ),
    "one arm in %": ("seed,old,new\n1,91.2%,92.1\n2,90.5%,91.7", WIDE_OPTIONS, "'92.1' has no %"),
    "steps": (
        make_wide_csv(**{"trainer/global_step": range(6)}, **SIX_RUN_SCORES),
        WIDE_OPTIONS,
        "steps of one run",
    ),
    "steps, by their values": (
        make_wide_csv(t=range(100, 1300, 100), **CURVE_SCORES),
        WIDE_OPTIONS,
        "steps of one run",
    ),
    "learning curve": (
        make_wide_csv(n=range(12), **CURVE_SCORES),
        WIDE_OPTIONS,
        "may not be repeats",
    ),
    "steps as pairs": (
        make_wide_csv(epoch=range(6), **SIX_RUN_SCORES),
        f"{WIDE_OPTIONS} --pair=epoch",
        "steps of one run",
    ),
    "trials": (
        make_long_csv(*SIX_RUN_SCORES.values(), params_lr=LEARNING_RATES),
        f"{LONG_OPTIONS} --unpaired",
        "params_lr: .*configs",
    ),
    "trials, by their values": (
        make_long_csv(*SIX_RUN_SCORES.values(), eta=LEARNING_RATES),
        f"{LONG_OPTIONS} --unpaired",
        "in eta",
    ),
    "trials with seeds": (
        make_long_csv(*SIX_RUN_SCORES.values(), seed=[*range(6)] * 2, lr=LEARNING_RATES),
        LONG_OPTIONS,
        "configs",
    ),
    "tasks and configs": (
        make_long_csv(
            *SIX_RUN_SCORES.values(), dataset=[*"aaabbb"] * 2, pooling=["sum", "top", "avgpool"] * 4
        ),
        f"{LONG_OPTIONS} --unpaired",
        "differ in dataset, pooling: they are tasks",
    ),
    "tasks, by their names": (
        make_wide_csv(on=[*"abcdef"], **SIX_RUN_SCORES),
        WIDE_OPTIONS,
        "--task on",
    ),
    "tasks, by their scores": (
        make_long_csv(
            NOISE[0, :8] + [0, 50] * 4, NOISE[1, :8], seed=[*range(8)] * 2, on=[*"ab"] * 8
        ),
        LONG_OPTIONS,
        "differ in on",
    ),
    "another task for each arm": (
        make_long_csv(*SIX_RUN_SCORES.values(), env=[*"aaaaaabbbbbb"]),
        f"{LONG_OPTIONS} --unpaired",
        "arms differ in env",
    ),
    "folds": (make_wide_csv(fold=range(6), **SIX_RUN_SCORES), WIDE_OPTIONS, "--folds K"),
    "a killed run": (
        make_long_csv(
            *SIX_RUN_SCORES.values(), seed=[*range(6)] * 2, status=["FINISHED"] * 11 + ["KILLED"]
        ),
        LONG_OPTIONS,
        "line 13, column 'status': the run .* is 'KILLED'",
    ),
    "folds, by their values": (
        make_wide_csv(id=[f"Fold0{i}" for i in range(6)], **SIX_RUN_SCORES),
        WIDE_OPTIONS,
        "--folds K",
    ),
    "a run that timed out": (
        make_long_csv(
            *SIX_RUN_SCORES.values(), seed=[*range(6)] * 2, state=["done"] * 11 + ["timeout"]
        ),
        LONG_OPTIONS,
        "is 'timeout'",
    ),
    "another metric for each arm": (
        make_long_csv(
            *SIX_RUN_SCORES.values(), seed=[*range(6)] * 2, metric=["acc"] * 6 + ["f1"] * 6
        ),
        LONG_OPTIONS,
        "arms differ in metric",
    ),
    "a curve over trials": (
        make_wide_csv(trial=range(12), **CURVE_SCORES),
        WIDE_OPTIONS,
        "rise or fall with trial",
    ),
    "summary label among run labels": (
        make_wide_csv(run=[*map("r{}".format, range(5)), "Best"], **SIX_RUN_SCORES),
        WIDE_OPTIONS,
        "'Best'",
    ),
    "a mean among tasks": (
        make_wide_csv(
            task=[*"abcdef", "GLUE"],
            **{arm: [*scores, scores.mean().round(3)] for arm, scores in SIX_RUN_SCORES.items()},
        ),
        f"{WIDE_OPTIONS} --task=task",
        "line 8 is the mean",
    ),
    "DataFrame.describe output": (
        pd.DataFrame(SIX_RUN_SCORES).describe().to_csv(),
        WIDE_OPTIONS,
        "0 scores",
    ),
    "one measurement": (
        make_wide_csv(run=range(8), old=[0.9] * 8, new=[0.91] * 8),
        WIDE_OPTIONS,
        "one measurement",
    ),
    "means": ("task,old,new\na,10 ± 1,11 ± 1\nb,9 ± 1,12 ± 1", WIDE_OPTIONS, "a mean ± a spread"),
}


@pytest.mark.parametrize("case_name", REJECTED_CASES)
def test_invalid_table_is_rejected_with_and_without_unpaired(case_name, compare_runner):
    table_text, options, message = REJECTED_CASES[case_name]
    with pytest.raises(sb.BadInput, match=message):
        compare_runner(table_text, options)
    with pytest.raises(sb.BadInput):
        compare_runner(table_text, f"{options} --unpaired")


def test_run_metadata_columns_are_not_hyperparameters(compare_runner):
    metadata = {
        "name": [f"sunny-sky-{i}" for i in range(12)],
        "started": [f"2024-03-0{1 + i // 4}" for i in range(12)],
        "seconds": 100 + NOISE[2, :12],
        "host": [*"ab"] * 6,
    }
    with pytest.raises(sb.BadInput, match=r"differ in host: .*--ignore host"):
        compare_runner(
            make_long_csv(*SIX_RUN_SCORES.values(), **metadata), f"{LONG_OPTIONS} --unpaired"
        )
    assert (
        compare_runner(
            make_long_csv(*SIX_RUN_SCORES.values(), **metadata),
            f"{LONG_OPTIONS} --unpaired --ignore=host",
        )["n_idea"]
        == 6
    )
    metadata["params.output_dir"] = [f"out/seed_{i % 6}" for i in range(12)]
    seeded_csv = make_long_csv(
        *SIX_RUN_SCORES.values(), seed=[*range(6)] * 2, best_epoch=range(12), **metadata
    )
    assert compare_runner(seeded_csv, LONG_OPTIONS)["n_pairs"] == 6


def test_interval_lower_bound_is_zero_on_ties(compare_runner):
    gains = np.array([0, 2, 0, -1, 2, 2, 0, 0, 1, 0, 0, 1, -1, 0, 2, 0, 1, 0, -1, 1]) / 40
    comparison = compare_runner(
        make_wide_csv(seed=range(20), old=[0.7] * 20, new=(0.7 + gains).round(3)), WIDE_OPTIONS
    )
    assert (comparison["p_value"] > 0.05, comparison["ci"][0]) == (True, 0)


def test_folds_use_nadeau_bengio_correction(compare_runner):
    baseline_scores, idea_scores = NOISE[0], NOISE[0] + 0.5 + NOISE[1]
    t_statistic = (idea_scores - baseline_scores).mean() / np.sqrt(
        (1 / 30 + 1 / 9) * (idea_scores - baseline_scores).var(ddof=1)
    )
    comparison = compare_runner(
        make_wide_csv(fold=range(30), old=baseline_scores, new=idea_scores),
        f"{WIDE_OPTIONS} --folds=10",
    )
    assert comparison["p_value"] == pytest.approx(2 * stats.t.sf(t_statistic, 29))
    repeated_folds_csv = make_wide_csv(
        repeat=np.arange(30) // 10, fold=np.arange(30) % 10, old=baseline_scores, new=idea_scores
    )
    assert compare_runner(repeated_folds_csv, WIDE_OPTIONS)["p_value"] == comparison["p_value"]
    assert sb.compare(
        baseline_scores, idea_scores, better="higher", folds=10
    ).p_value == pytest.approx(comparison["p_value"])


def test_unequal_variances_use_welch_test(compare_runner):
    baseline_scores, idea_scores = np.linspace(98, 102, 20), [96, 104, 109, 111]
    comparison = compare_runner(
        make_long_csv(baseline_scores, idea_scores), f"{LONG_OPTIONS} --unpaired"
    )
    assert comparison["p_value_raw"] < 0.05
    assert comparison["p_value"] == pytest.approx(
        stats.ttest_ind(baseline_scores, idea_scores, equal_var=False).pvalue
    )


def test_unpaired_false_positive_rate_is_bounded_with_few_noisy_runs():
    rng, metric = np.random.default_rng(0), sb.Metric("score", better="higher")
    sample_pairs = ((rng.normal(0, 1, 20), rng.normal(0, 3, 4)) for _ in range(600))
    assert (
        np.mean(
            [
                Samples(*sample_pair, metric, paired=False).compute_p_value() <= 0.05
                for sample_pair in sample_pairs
            ]
        )
        <= 0.08
    )


def test_mlflow_infinity_counts_as_diverged(compare_runner):
    baseline_scores = [1.7976931348623157e308, *NOISE[0, :5]]
    comparison = compare_runner(
        make_long_csv(baseline_scores, SIX_RUN_SCORES["new"], seed=[*range(6)] * 2), LONG_OPTIONS
    )
    assert comparison == sb.compare(
        [np.inf, *baseline_scores[1:]], SIX_RUN_SCORES["new"], better="higher"
    ).model_dump(mode="json")


def test_json_lines_may_contain_unicode_line_separator(compare_runner):
    rows = [
        {
            "model": model,
            "doc_id": i,
            "text": "one\u2028two",
            "score": float(model == "new" and i < 7),
        }
        for model in ("old", "new")
        for i in range(10)
    ]
    table_text = "\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    comparison = compare_runner(table_text, f"{LONG_OPTIONS} --pair=doc_id", "items.jsonl")
    assert (comparison["effect"], comparison["p_value"]) == (0.7, 2 / 128)


@pytest.mark.parametrize(
    ("item_count", "expected_verdict"), [(20, "inconclusive"), (2000, "negligible")]
)
def test_verdict_on_tied_items_depends_on_item_count(item_count, expected_verdict, compare_runner):
    binary_scores = [int(i % 4 > 0) for i in range(item_count)]
    comparison = compare_runner(
        make_wide_csv(id=range(item_count), old=binary_scores, new=binary_scores),
        f"{WIDE_OPTIONS} --margin=0.005",
    )
    assert (comparison["practical_verdict"], comparison["ci"][0] < 0 < comparison["ci"][1]) == (
        expected_verdict,
        True,
    )


def test_per_arm_json_files_are_compared(write_file):
    baseline_scores, idea_scores = [310, 295, 330, 305, 320, 300], [340, 352, 328, 361, 345]
    score_paths = [
        write_file(f"{arm_name}.json", json.dumps({"maze": scores}))
        for arm_name, scores in (("old", baseline_scores), ("new", idea_scores))
    ]
    comparison = parse_strict_json(
        run_cli_in_process("compare", *score_paths, "--unpaired", "--better=higher", "--json")
    )
    assert (comparison["effect"], comparison["p_value_raw"]) == (pytest.approx(35.2), 4 / 462)


def test_scores_are_compared_with_fixed_target(compare_runner):
    losses = 2.5 + np.array([-19, -8, -25, 3, -14, -21, -10, -16]) / 1e4
    comparison = compare_runner(
        make_wide_csv(seed=range(8), loss=losses), "--idea=loss --target=2.5"
    )
    assert (comparison["effect"], comparison["p_value"]) == (pytest.approx(-0.001375), 4 / 256)
    assert sb.compare(losses, better="higher", target=2.5).p_value == 4 / 256


def test_zero_variance_task_is_supported(compare_runner, tmp_path):
    baseline_scores = [1, 1, 1, 0.8, 0.82, 0.81, 0.6, 0.63, 0.61]
    idea_scores = [1, 1, 1, 0.83, 0.84, 0.85, 0.62, 0.66, 0.62]
    table_text = make_wide_csv(
        task=[*"aaabbbccc"], seed=[0, 1, 2] * 3, old=baseline_scores, new=idea_scores
    )
    comparison = compare_runner(table_text, f"{WIDE_OPTIONS} --task=task --plot=tasks.svg")
    assert [task["effect"] for task in comparison["tasks"].values()] == pytest.approx(
        [0, 0.03, 0.02]
    )
    assert "all tasks" in (tmp_path / "tasks.svg").read_text()
    assert 0 < meta.pool([0, 0.03, 0.02], [0, 3e-5, 3e-5]).estimate < 0.03


@pytest.mark.parametrize("task_count", [5, 8, 14, 30])
def test_verdict_over_tasks_matches_scipy(task_count, compare_runner):
    baseline_scores = 50 * NOISE[0, :task_count]
    idea_scores = baseline_scores + np.random.default_rng(task_count).normal(0.8, 1, task_count) * (
        np.arange(task_count) != 2
    )
    comparison = compare_runner(
        make_wide_csv(
            game=[f"g{i}" for i in range(task_count)], old=baseline_scores, new=idea_scores
        ),
        f"{WIDE_OPTIONS} --task=game",
    )
    assert comparison["p_value"] == pytest.approx(
        stats.wilcoxon(idea_scores, baseline_scores).pvalue
    )
    assert (comparison["idea_wins"], comparison["n_pairs"]) == (
        (idea_scores > baseline_scores).sum(),
        task_count,
    )
    assert (comparison["p_value"] <= 0.05) == (
        comparison["ci"][0] is not None and comparison["ci"][0] > 0
    )
    api_comparison = sb.compare(
        baseline_scores, idea_scores, better="higher", task=range(task_count)
    )
    assert api_comparison.p_value == pytest.approx(comparison["p_value"])


def test_task_labels_in_unnamed_column_are_read_as_text(write_file):
    table_text = pd.DataFrame(
        SIX_RUN_SCORES, index=["3.1", "3.10", "3.2", "3.20", "3.9", "3.11"]
    ).to_csv()
    arguments = *WIDE_OPTIONS.split(), "--task=column 1", "--better=higher", "--json"
    assert (
        len(
            parse_strict_json(
                run_cli_in_process("compare", write_file("t.csv", table_text), *arguments)
            )["tasks"]
        )
        == 6
    )


@pytest.mark.parametrize(
    ("correct_count", "item_count", "target"), [(99, 100, 0.96), (30, 30, 0.8), (18, 20, 0.99)]
)
def test_binary_scores_against_target_use_binomial_test(correct_count, item_count, target):
    comparison = sb.compare(
        [1] * correct_count + [0] * (item_count - correct_count), better="higher", target=target
    )
    tail_p_values = (
        stats.binomtest(correct_count, item_count, target, side).pvalue
        for side in ("less", "greater")
    )
    assert comparison.p_value == pytest.approx(2 * min(tail_p_values))
    assert np.add(comparison.ci, target) == pytest.approx(
        stats.binomtest(correct_count, item_count).proportion_ci()
    )


@pytest.mark.parametrize(
    "serialize_scores",
    [
        lambda scores: scores.to_frame("acc").to_csv(),
        lambda scores: scores.to_frame("acc").to_csv(sep="\t", index_label=False),
        lambda scores: scores.to_frame("acc").to_csv(sep=";", decimal=",", index=False),
        lambda scores: scores.to_json(),
    ],
    ids=["index column", "R format", "decimal commas", "JSON series"],
)
def test_single_column_files_are_parsed(serialize_scores, write_file):
    score_paths = [
        write_file(f"{arm_name}.txt", serialize_scores(pd.Series(scores)))
        for arm_name, scores in SIX_RUN_SCORES.items()
    ]
    comparison = parse_strict_json(
        run_cli_in_process("compare", *score_paths, "--unpaired", "--better=higher", "--json")
    )
    assert comparison == sb.compare(
        *SIX_RUN_SCORES.values(), better="higher", paired=False
    ).model_dump(mode="json")


def test_default_pandas_series_name_is_not_a_score(write_file):
    score_paths = [
        write_file(f"{arm_name}.csv", pd.Series(scores).to_csv(index=False))
        for arm_name, scores in SIX_RUN_SCORES.items()
    ]
    arguments = "compare", *score_paths, "--unpaired", "--better=higher", "--json"
    with pytest.raises(sb.BadInput, match="--value 0"):
        run_cli_in_process(*arguments)
    assert parse_strict_json(run_cli_in_process(*arguments, "--value=0"))["n_idea"] == 6
