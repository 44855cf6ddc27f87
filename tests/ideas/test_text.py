import math
import random

import pytest
import torch

import stagebench as sb
from bench import Bench
from stagebench.backends.torch import evaluation
from stagebench.backends.torch.job_context import open_job_context
from stagebench.records.space import get_median_config
from stagebench.tables.corpus import read_corpus


def generate_text(line_count=600):
    rng = random.Random(0)
    return "\n".join(
        f"{line_number:04} café " + "".join(rng.choices("abc ", k=60)).strip()
        for line_number in range(line_count)
    )


def create_replica(bench, seed=0, **config):
    with open_job_context(bench.source_code) as loaded_idea:
        return loaded_idea.create_instance("idea", get_median_config(bench.space) | config, seed)


def test_baseline_outperforms_bigram_model():
    bench = Bench("placebo", "baseline", track="text")
    splits = create_replica(bench).splits
    bigram_counts = torch.full((256, 256), 0.01)
    bigram_counts.index_put_(tuple(splits.task.train), torch.tensor(1.0), accumulate=True)
    bigram_loss = (
        -(bigram_counts / bigram_counts.sum(1, keepdim=True))[tuple(splits.validation)].log().mean()
    )
    assert bench.train(bench.make_spec(0, lr=0.01))[0].scores["cross_entropy"] < bigram_loss - 0.05


@pytest.mark.parametrize("idea", ["placebo", "rope+qk_norm"])
def test_predictions_are_causal(idea):
    model = create_replica(Bench(idea, track="text", engine="plain")).model
    tokens = torch.randint(256, (2, 32))
    modified_tokens = torch.cat([tokens[:, :20], tokens[:, 20:].flip(1) ^ 1], dim=1)
    torch.testing.assert_close(model(tokens)[:, :20], model(modified_tokens)[:, :20])


def test_splits_are_disjoint_blocks_and_test_fold_rotates(tmp_path):
    (tmp_path / "count.txt").write_text(
        "".join(f"{record_index:07}|" for record_index in range(20_000))
    )
    bench = Bench("rope", track="count.txt", engine="plain")

    def get_block_indices(batch):
        decoded_rows = (bytes(row.tolist()).decode() for row in batch.inputs)
        return {int(decoded_row.split("|")[1]) // 100 for decoded_row in decoded_rows}

    splits_by_seed = [create_replica(bench, seed).splits for seed in range(4)]
    for splits in splits_by_seed:
        block_sets = [
            get_block_indices(split)
            for split in (splits.task.train, splits.validation, splits.test)
        ]
        assert [len(block_set) for block_set in block_sets] == [120, 40, 40]
        assert len(set().union(*block_sets)) == 200
    assert len(set().union(*(get_block_indices(splits.test) for splits in splits_by_seed))) == 160
    assert all(
        get_block_indices(splits.validation) == get_block_indices(splits_by_seed[0].validation)
        for splits in splits_by_seed
    )


def test_row_mean_jackknife_matches_generic_jackknife():
    replica = create_replica(Bench("rope", engine="plain"), context=4)
    track = replica.idea.track
    splits = replica.splits
    prediction = torch.randn(*splits.test.targets.shape, 256)
    row_mean_scores = evaluation.compute_jackknife_scores(track, prediction, splits, None)
    track.row_means = ()
    generic_scores = evaluation.compute_jackknife_scores(track, prediction, splits, None)
    assert list(row_mean_scores["cross_entropy"]) == pytest.approx(
        list(generic_scores["cross_entropy"]), rel=1e-6
    )


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("cp1252", "\r")]
)
def test_corpus_is_independent_of_encoding_and_newlines(encoding, newline, tmp_path):
    (tmp_path / "a.txt").write_text(generate_text(), encoding="utf-8")
    duplicated_text = f"{generate_text()}\n{generate_text()}\n"
    (tmp_path / "b.TXT").write_text(duplicated_text, encoding=encoding, newline=newline)
    utf8_corpus, encoded_corpus = (
        read_corpus(tmp_path / file_name) for file_name in ("a.txt", "b.TXT")
    )
    assert encoded_corpus.content == utf8_corpus.content == generate_text().encode()
    assert "without 600 lines" in encoded_corpus.notes[0]


def test_study_runs_on_user_text_file(write_file):
    write_file("custom.txt", generate_text())
    study = sb.run("muon", track="custom.txt", preset="quick", steps=5, quiet=True)
    bench_report = study.record.bench_report
    assert (bench_report.track, bench_report.comparison.looks[-1].rows.blocks) == ("custom.txt", 40)
    learning_rates = [
        [point.cfg["lr"] for point in arm.sweep]
        for arm in (bench_report.baseline, bench_report.idea)
    ]
    assert learning_rates == [[0.01, 0.03], [0.02, 0.04]]
    assert bench_report.idea.mean < math.log(256)
    assert sb.Registry().model(study.id)(torch.zeros(1, 3).long()).shape == (1, 3, 256)


@pytest.mark.parametrize(
    ("content", "message"), [(b"short", "has 5 bytes, and a context of 32"), (b"\0\1", "not text")]
)
def test_invalid_text_file_raises_bad_input(content, message, tmp_path):
    (tmp_path / "bad.txt").write_bytes(content)
    with pytest.raises(sb.BadInput, match=message):
        Bench("rope", track="bad.txt")
