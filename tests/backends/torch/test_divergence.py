"""The JIT diverges only where the eager loop does."""

import math

import pytest
import torch

import stagebench as sb
from bench import Bench, assert_close
from stagebench.backends.torch.jit import training
from stagebench.backends.torch.jit.adam import SMALLEST_MOMENT
from stagebench.backends.torch.job_context import open_job_context
from stagebench.errors import JitUnsupportedError

# At about one seed in four, ten rows have logits that differ by `logit_gap`.
RARE_SATURATION = """
    import torch
    from torch import nn
    from stagebench import Classification, Idea, Splits

    class OffsetLinear(nn.Linear):
        def forward(self, x):
            return super().forward(x[:, :2]) + x[:, 2:]

    class RareSaturation(Classification):
        simulated, space = True, {{"lr": 0.01}}

        def data(self, config):
            x = torch.cat([torch.randn(300, 2), torch.zeros(300, 2)], 1)
            y = (x[:, 0] > 0).long()
            if torch.rand(()) > 0.75:
                x[:10, 2], y[:10] = {logit_gap}, 0
            return Splits.at_random((x, y))

        def model(self, task, config):
            return OffsetLinear(2, 2)

    class Penalised(Idea):
        track = RareSaturation

        def loss(self, model, batch, config):
            logits = model(batch.inputs)
            p, margin = logits.softmax(-1), logits[:, 1] - logits[:, 0]
            return super().loss(model, batch, config) + 0.01 * ({penalty_expression}).mean()
"""
ENTROPY = "-(p * p.log()).sum(-1)"
UNDERFLOWING_TERMS = {
    "softmax": (95, ENTROPY),
    "log_softmax": (97, "-(p * logits.log_softmax(-1).exp().log()).sum(-1)"),
    "exp": (92, "margin.exp() * margin.exp().log()"),
    "product": (46, "p[:, 1] ** 2 * (p[:, 1] * p[:, 1]).log()"),
    "xlogy": (99, "torch.xlogy(p, p).sum(-1)"),
    "subnormal epsilon": (200, "-(p * (p + 1e-44).log()).sum(-1)"),
}
SEEDS = range(12)


def make_bench(write_file, logit_gap, penalty_expression):
    path = write_file(
        "penalised.py",
        RARE_SATURATION.format(logit_gap=logit_gap, penalty_expression=penalty_expression),
    )
    return Bench(path, steps=20)


def has_diverged(training_result):
    return not all(map(math.isfinite, training_result.scores.values()))


@pytest.mark.parametrize("case_name", UNDERFLOWING_TERMS)
def test_kernels_match_eager_loop_on_underflow(case_name, write_file):
    bench = make_bench(write_file, *UNDERFLOWING_TERMS[case_name])
    specs = [bench.make_spec(seed) for seed in SEEDS]
    with open_job_context(bench.setup.code) as loaded_idea:
        inputs_per_seed = [
            loaded_idea.get_splits(spec.config, spec.seed).task.train.inputs for spec in specs
        ]
    assert any(seed_inputs[:, 2].any() for seed_inputs in inputs_per_seed)
    for spec, jit_result in zip(specs, training.train_stack(bench.setup, specs), strict=True):
        assert (jit_result.path, has_diverged(jit_result)) == ("compiled", False)
        assert_close(jit_result, bench.train_eagerly(spec))


def test_divergence_in_both_engines_returns_eager_result(write_file):
    bench = make_bench(write_file, 200, ENTROPY)
    specs = [bench.make_spec(seed) for seed in SEEDS]
    outcomes = [
        (has_diverged(training_result), training_result.path)
        for training_result in bench.train(*specs)
    ]
    assert set(outcomes) == {(True, "plain"), (False, "compiled")}
    assert [is_diverged for is_diverged, _ in outcomes] == [
        has_diverged(bench.train_eagerly(spec)) for spec in specs
    ]


@pytest.mark.parametrize("eps", [1e-8, 1e-30])
def test_adam_flushes_tiny_moments_only_if_eps_dominates(eps, write_file):
    source = f"""
        import torch
        from stagebench import Idea

        class TinyLoss(Idea):
            def loss(self, model, batch, config):
                return 1e-18 * super().loss(model, batch, config)

            def optimizer(self, model, config):
                return torch.optim.Adam(model.parameters(), config.lr, eps={eps})
    """
    bench = Bench(write_file("tiny_loss.py", source), track="diabetes", steps=10)
    spec = bench.make_spec(0, lr=0.001)
    assert_close(bench.train(spec)[0], bench.train_eagerly(spec))
    with open_job_context(bench.setup.code) as loaded_idea:
        stacked_training = training.StackedTraining(loaded_idea, bench.setup, [(spec.config, 0)])
        stacked_training.run()
    moments = torch.cat(stacked_training._adam._moments).abs()
    assert bool(((moments > 0) & (moments < SMALLEST_MOMENT)).any()) == (eps == 1e-30)


def test_entropy_term_has_negligible_verdict_under_jit(write_file):
    path = write_file(
        "penalised.py", RARE_SATURATION.format(logit_gap=95, penalty_expression=ENTROPY)
    )
    bench_report = sb.run(path, steps=20, seeds=32, quiet=True).record.bench_report
    assert bench_report.engine["idea"].path == "compiled"
    assert None not in bench_report.idea.per_seed
    assert bench_report.comparison.practical_verdict == "negligible"


# Simulates a faulty kernel: the saturated rows produce NaN only under `vmap`.
NAN_ONLY_IN_JIT = (
    "margin * (1 - batch.inputs[:, 2] * (torch.func.debug_unwrap(margin) is not margin)).sqrt()"
)


def test_jit_only_divergence_raises_unsupported_error(write_file):
    bench = make_bench(write_file, 2, NAN_ONLY_IN_JIT)
    assert bench.get_fallback_reason() is None
    with pytest.raises(JitUnsupportedError, match="diverged in a stack, but not in the eager loop"):
        bench.train(*map(bench.make_spec, SEEDS))


def test_arm_falls_back_if_only_the_jit_diverges(write_file):
    path = write_file(
        "penalised.py", RARE_SATURATION.format(logit_gap=2, penalty_expression=NAN_ONLY_IN_JIT)
    )
    study = sb.run(path, steps=20, seeds=12, quiet=True)
    bench_report = study.record.bench_report
    assert "diverged in a stack" in bench_report.engine["idea"].reason
    assert bench_report.engine["baseline"].path == "compiled"
    assert set(sb.Registry().trainings(study.id, arm="idea").engine) == {"plain"}
    assert None not in bench_report.idea.per_seed
