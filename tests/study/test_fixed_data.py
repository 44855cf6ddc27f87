"""Tests of the sampling variance of test rows, and of test split rotation."""

import pytest
import torch

import stagebench as sb
from bench import Bench
from stagebench.backends.torch.evaluation import compute_jackknife_scores
from stagebench.tracks.splitting import split_rows, use_rotation
from stagebench.tracks.streams import Stream


@pytest.mark.parametrize(
    ("row_count", "test_fraction", "fold_count"), [(1000, 0.2, 4), (1003, 0.2, 4), (50, 0.3, 2)]
)
def test_rotation_changes_test_split_and_keeps_validation_split(
    row_count, test_fraction, fold_count
):
    splits_by_rotation = []
    for rotation in range(4):
        with use_rotation(rotation), Stream(0, "data"):
            splits_by_rotation.append(
                [
                    indices.tolist()
                    for indices in split_rows(row_count, validation=0.2, test=test_fraction)
                ]
            )
    for train_indices, validation_indices, test_indices in splits_by_rotation:
        assert sorted(train_indices + validation_indices + test_indices) == list(range(row_count))
        assert (validation_indices, len(test_indices)) == (
            splits_by_rotation[0][1],
            len(splits_by_rotation[0][2]),
        )
    distinct_test_indices = {
        row_index for _, _, test_indices in splits_by_rotation for row_index in test_indices
    }
    assert len(distinct_test_indices) == min(
        row_count - len(splits_by_rotation[0][1]), fold_count * len(splits_by_rotation[0][2])
    )


def test_jackknife_leaves_out_each_block_once():
    targets = torch.arange(80.0)
    splits = sb.Splits(*[(torch.zeros(80, 1), targets)] * 3)
    actual_scores = compute_jackknife_scores(sb.Track(), torch.zeros(80), splits, None)["mse"]
    squared_errors = targets.square()
    expected_scores = (squared_errors.sum() - squared_errors.view(40, 2).sum(1)) / 78
    assert list(actual_scores) == pytest.approx(expected_scores.tolist(), rel=1e-5)

    transposed_prediction = torch.zeros(1, 80)  # not sliceable by row, so the model is rerun
    recomputed_scores = compute_jackknife_scores(
        sb.Track(), transposed_prediction, splits, lambda batch: batch.inputs.T
    )
    assert recomputed_scores["mse"] == actual_scores


def test_stacked_rotated_splits_match_eager_loop():
    bench = Bench("placebo", track="co2", steps=5)
    specs = [bench.make_spec(seed, "confirm") for seed in range(5)]
    for spec, stacked_result in zip(specs, bench.train(*specs), strict=True):
        eager_result = bench.train_eagerly(spec)
        assert stacked_result.without_blocks["mse"] == pytest.approx(
            eager_result.without_blocks["mse"], rel=1e-4
        )


TWO_COLUMN_IDEA_SOURCE = """
    import torch
    from stagebench import Idea, Splits, Track

    class Table(Track):
        space = {"hidden": 8, "epochs": 10}

        def data(self, config):
            x = torch.randn(300, 2)
            return Splits.at_random((x, x.sum(1) + 0.3 * torch.randn(300)))

        def model(self, task, config):
            return make_column_model(0)

    def make_column_model(column):
        model = torch.nn.Linear(2, 1)
        model.register_forward_pre_hook(lambda _, x: x[0] * torch.eye(2)[column])
        return model

    class OtherColumn(Idea):
        track = Table

        def build(self, task, config):
            return make_column_model(1)
"""


def test_equivalent_column_is_inconclusive_with_stop_reason_rows(write_file):
    study = sb.run(
        write_file("other_column.py", TWO_COLUMN_IDEA_SOURCE), space={"lr": 0.05}, quiet=True
    )
    assert (study.comparison.practical_verdict, study.record.bench_report.stop.reason) == (
        "inconclusive",
        "rows",
    )
    assert "jackknife over test rows" in study.record.verdict
    assert "the test rows, not the seeds" in study.record.limitations
    assert sb.judge(study.id).report == study.report
