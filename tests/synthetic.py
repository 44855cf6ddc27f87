"""Plans and trainers with synthetic scores, for the protocol's tests."""

import math

import numpy as np

from stagebench import Metric
from stagebench.protocol.sequential_test import run_looks
from stagebench.records.plan import ArmPlan, Plan
from stagebench.records.space import as_space, find_refinable_names
from stagebench.records.training import Result

LEARNING_RATES = [0.001, 0.003, 0.01, 0.03, 0.1]


def build_arm_plan(name, declared_space, refine=True):
    space = as_space(declared_space)
    refined_names = find_refinable_names(space) if refine else ()
    return ArmPlan(name=name, code=name, space=space, refined=refined_names)


def build_plan(shared_space, idea_space=None, **plan_fields):
    refine = plan_fields.get("refine", True) and plan_fields.get("tuning") != "grid"
    baseline_plan = build_arm_plan("b", shared_space, refine)
    idea_plan = build_arm_plan("i", shared_space | (idea_space or {}), refine)
    empty_fields = dict.fromkeys(("track", "model", "data", "preset"), "")
    plan_fields = {
        "metric": Metric("loss", better="lower", margin=0.05),
    } | plan_fields
    return Plan(baseline=baseline_plan, idea=idea_plan, **empty_fields, **plan_fields)


def make_trainer(loss_function, trained_specs=None):
    """Return a trainer that scores `loss_function(spec, noise)`, with N(0, 1) noise per spec."""

    def train_specs(specs):
        (trained_specs if trained_specs is not None else []).extend(specs)
        noise_values = (np.random.default_rng(int(spec.key[:12], 16)).normal() for spec in specs)
        return [
            Result({"loss": loss_function(spec, noise)})
            for spec, noise in zip(specs, noise_values, strict=True)
        ]

    return train_specs


def make_quadratic_loss(best_learning_rate, sd=0.01):
    return lambda spec, noise: math.log(spec.config["lr"] / best_learning_rate) ** 2 + sd * noise


def run_to_last_look(plan, loss_function, trained_specs=None):
    return list(run_looks(plan, make_trainer(loss_function, trained_specs)))[-1]


def get_verdict(outcome):
    return outcome.confirmation.interim_test.decision.practical_verdict
