"""Tests of the sentences around a verdict."""

import math
import random

import pytest

import stagebench as sb

NOISE_TRACK_IDEA = """
    import torch
    from stagebench import Idea, Splits, Track

    class Line(Track):
        simulated = True
        space = {"lr": 0.03, "epochs": 5, "hidden": 8, "slope": 0.0}

        def data(self, config):
            inputs = [torch.randn(256, 1) for _ in range(3)]
            return Splits(*((x, config.slope * x[:, 0] + torch.randn(256)) for x in inputs))

    class Other(Idea):
        track, streams = Line, "other"
"""


def run_study(compute_idea_loss, **options):
    def train_baseline(config, seed):
        return 0, random.Random(seed).gauss(0, 0.01)

    def train_idea(config, seed):
        return 0, compute_idea_loss(seed) + random.Random(f"idea {seed}").gauss(0, 0.01)

    return sb.versus(train_baseline, train_idea, better="lower", quiet=True, **options).record


def test_sentence_leads_with_divergences():
    report = run_study(lambda seed: math.nan if seed == 2 else 0, seeds=8)
    assert report.verdict.startswith("The idea diverged on 1 of 8 seeds, each counted as a loss. ")


def test_sentence_qualifies_borderline_effect_only():
    borderline_text = run_study(lambda seed: -0.008, margin=0.006, min_seeds=8).verdict
    assert "a significant improvement on this test set." in borderline_text
    assert "may be within the margin of ±0.006, and is probably overestimated" in borderline_text
    clear_text = run_study(lambda seed: -1, margin=0.006, min_seeds=8).verdict
    assert clear_text.endswith("set. 8 pairs cannot exclude a failure on up to 31% of seeds.")


@pytest.mark.parametrize(("slope", "is_mentioned"), [(0, True), (3, False)])
def test_sentence_says_if_neither_arm_beats_constant(slope, is_mentioned, write_file):
    idea_path = write_file("other.py", NOISE_TRACK_IDEA)
    study = sb.run(idea_path, space={"slope": slope}, seeds=16, engine="plain", quiet=True)
    assert ("Neither arm beats a constant prediction" in study.record.verdict) == is_mentioned
