"""Tests that every bundled idea passes its checks, and that its claims and math checks can fail."""

import importlib
import math

import pytest
import torch

from bench import Bench, assert_close
from stagebench.backends.torch import mechanism
from stagebench.backends.torch.job_context import open_job_context
from stagebench.idea.sources import find_known_ideas
from stagebench.idea.weights import restore_weights
from stagebench.records.log import Mechanism
from stagebench.records.training import WEIGHTS_FILE_NAME
from stagebench.reporting.claims import build_mechanism_signature
from support import ROOT, parse_strict_json, run_cli_in_process

BUNDLED_IDEA_NAMES = sorted(path.stem for path in (ROOT / "ideas").glob("[!_]*.py"))


@pytest.fixture
def helper_importer(monkeypatch):
    """Yield a function that imports a helper module from ideas/."""
    monkeypatch.syspath_prepend(ROOT / "ideas")
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    yield lambda module_name: importlib.reload(importlib.import_module(module_name))
    torch.set_default_dtype(torch.float32)


SLOW_VERIFICATION_IDEAS = ("muon", "qk_norm", "swiglu")


@pytest.mark.parametrize(
    "idea",
    [
        pytest.param(check_name, marks=[pytest.mark.slow] * (check_name in SLOW_VERIFICATION_IDEAS))
        for check_name in BUNDLED_IDEA_NAMES
    ],
)
def test_bundled_idea_passes_all_checks(idea):
    check_by_name = {
        check["name"]: check
        for check in parse_strict_json(run_cli_in_process("check", idea, "--json"))
    }
    assert [
        check_name for check_name, check in check_by_name.items() if check["passed"] is False
    ] == []
    assert check_by_name["engine"]["detail"].startswith("the JIT")
    idea_source = find_known_ideas()[idea].read_text()
    if "neutral" in idea_source or "koopman" in idea:
        assert check_by_name["neutral is the baseline"]["passed"]
    if "claims" in idea_source or "koopman" in idea:
        assert check_by_name["math check"]["passed"]


@pytest.mark.parametrize("idea", BUNDLED_IDEA_NAMES)
def test_bundled_idea_compiles_and_matches_eager_loop(idea):
    bench = Bench(idea, steps=4)
    assert bench.get_fallback_reason() is None
    specs = [bench.make_spec(seed, "confirm", lr=0.003) for seed in (0, 1)]
    stacked_results = bench.train(*specs)
    assert stacked_results[1].path == "compiled"
    assert stacked_results[1] == bench.train(specs[1])[0]
    assert_close(stacked_results[1], bench.train_eagerly(specs[1]), 2e-5)


def test_math_checks_fail_on_incorrect_formulas(helper_importer):
    assert helper_importer("_bellman").check_tree(omitted_term="covariance")["tree_variance"] > 1e-3
    assert helper_importer("_koopman").check_scalar_system(weight=2)["residual"] > 1
    assert helper_importer("_shield").check_integrator(kappa=0)["worst_case_crossing"] > 0.01
    flow_module = helper_importer("_flow")
    flow_module.Flow.inverse = lambda self, y, context: (y, None)
    assert flow_module.check_flow()["inverse"] > 0.1
    relu_module = helper_importer("_relu")
    original_function = relu_module.compute_observability_matrix
    relu_module.compute_observability_matrix = lambda matrix, a: original_function(matrix.T, a)
    assert relu_module.check_shift()["max_perturbation_residual"] > 1e-3


def evaluate_claims(idea, corrupt_model=None, **config):
    """Train one model, apply `corrupt_model`, and return the result of each claim by name."""
    measurements_by_arm = {}
    idea_config = None
    for arm in ("idea", "baseline"):
        bench = Bench(idea, arm)
        if arm == "baseline" and not any(claim.against for claim in bench.declaration.claims):
            break
        spec = bench.make_spec(
            0, **{key: value for key, value in config.items() if key in bench.space}
        )
        idea_config = idea_config or spec.config
        weights = bench.train(spec)[0].files[WEIGHTS_FILE_NAME]
        with open_job_context(bench.source_code) as loaded_idea:
            replica = loaded_idea.create_instance(arm, spec.config, spec.seed)
            restore_weights(replica.model, weights)
            batch = replica.splits.validation
            if corrupt_model and arm == "idea":
                batch = corrupt_model(replica.model, batch) or batch
            measurements_by_arm[arm] = [
                mechanism.measure_replica(loaded_idea, replica, batch, idea_config)
            ]
    claim_signature = build_mechanism_signature(
        bench.declaration.claims, Mechanism(**measurements_by_arm), with_intervals=False
    )
    return {claim.claim.split()[0]: claim for claim in claim_signature.claims}


def shuffle_output(model, method_name):
    method = getattr(model, method_name)

    def call_with_shuffled_output(*args):
        output = method(*args)
        return (
            tuple(tensor.roll(1, 0) for tensor in output)
            if isinstance(output, tuple)
            else output.roll(1, 0)
        )

    setattr(model, method_name, call_with_shuffled_output)


def make_output_shuffler(method_name):
    return lambda model, batch: shuffle_output(model, method_name)


def zero_value_function(model, batch):
    model.value[-2].weight.data.zero_()
    model.value[-2].bias.data.fill_(-50)


def shuffle_targets(model, batch):
    return batch._replace(targets=batch.targets.roll(1, 0))


def remove_margin(model, batch):
    model.rho.zero_()


def break_inverse(model, batch):
    model.flow.inverse = lambda y, context: (y, None)


@pytest.mark.parametrize(
    ("idea", "claim_name", "corrupt_model", "config"),
    [
        (
            "bellman_variance",
            "q_error_correlation_mean",
            make_output_shuffler("predict_variance"),
            {},
        ),
        (
            "bellman_rollouts",
            "q_error_correlation_mean",
            make_output_shuffler("predict_moments"),
            {},
        ),
        ("positive_relu", "negative_preactivation_fraction", None, {"penalty": 0.0}),
        ("observable_relu", "mean_relu_affine_gap", None, {"penalty": 0.0, "lambda_obs": 0.0}),
        ("realnvp", "reconstruction_max_abs", break_inverse, {}),
        ("realnvp_density", "nll", make_output_shuffler("observe"), {}),
        ("koopman_hjb", "generator_error_ratio", shuffle_targets, {}),
        ("koopman_control", "hjb_residual_ratio", zero_value_function, {}),
        ("residual_shield", "mean_margin_shortfall", None, {"weight": 0.0}),
        ("action_shield", "violation_ratio", remove_margin, {}),
    ],
)
def test_negative_control_fails_claim(idea, claim_name, corrupt_model, config):
    claim_result = evaluate_claims(idea, corrupt_model, lr=0.01, epochs=8, **config)[claim_name]
    assert not claim_result.holds
    assert math.isfinite(claim_result.value)
    if claim_name.endswith("ratio") and corrupt_model in (zero_value_function, remove_margin):
        assert claim_result.value == pytest.approx(1)


def test_claims_hold_when_mechanism_is_active():
    assert all(
        claim.holds
        for claim in evaluate_claims("positive_relu", lr=0.01, epochs=8, penalty=1.0).values()
    )
