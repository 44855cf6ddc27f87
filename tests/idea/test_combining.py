"""Composition of ideas: each component is applied exactly once, or the combination is rejected."""

import pytest
import torch
from torch import nn

import stagebench as sb
from bench import Bench
from stagebench.backends.torch import operations
from stagebench.backends.torch.job_context import open_job_context
from stagebench.options import Options
from stagebench.records.space import get_median_config
from stagebench.study.source_reader import read_source_code

OFFSET_LOSS = """
    def loss(self, model, batch, config):
        return super().loss(model, batch, config) + {}
"""


def declare_idea(idea_spec, **options):
    return operations.build_declaration(read_source_code(idea_spec, Options(**options)))


def compute_loss_offsets(idea_spec, **options):
    """Return the offset that each arm adds to the track's loss, using the arm's actual code."""
    offset_by_arm = {}
    for arm, arm_code in declare_idea(idea_spec, **options).code.items():
        with open_job_context(arm_code) as loaded_idea:
            instance = loaded_idea.create_instance(
                arm, get_median_config(loaded_idea.shared_space | loaded_idea.get_space(arm)), 0
            )
            batch = instance.task.train.rows(slice(8))
            track_loss = loaded_idea.track.loss(instance.model(batch.inputs), batch.targets)
            offset_by_arm[arm] = round(
                (instance.idea.loss(instance.model, batch, instance.config) - track_loss).item()
            )
    return offset_by_arm["baseline"], offset_by_arm["idea"]


def test_arm_applies_each_component_once(write_idea):
    for idea_name, loss_offset in (("one", 1), ("ten", 10), ("hundred", 100)):
        write_idea(idea_name, OFFSET_LOSS.format(loss_offset))
    assert compute_loss_offsets("one+ten") == (0, 11)
    assert compute_loss_offsets("one", on="ten+hundred") == (110, 111)
    assert compute_loss_offsets("one", baseline="ten") == (10, 1)
    assert compute_loss_offsets("one", baseline="ten", on="hundred") == (110, 101)


@pytest.mark.parametrize("base_class", ["Idea", "Ten"])
def test_idea_arm_includes_matched_baseline(write_idea, base_class):
    write_idea("ten", OFFSET_LOSS.format(10))
    write_idea("hundred", OFFSET_LOSS.format(100))
    for idea_name, loss_offset in (("one", 1), ("two", 2)):
        write_idea(
            idea_name,
            "    baseline = Ten" + OFFSET_LOSS.format(loss_offset),
            "from ten import Ten",
            base_class,
        )
    assert compute_loss_offsets("one") == compute_loss_offsets("one", on="ten") == (10, 11)
    assert compute_loss_offsets("one+two") == (10, 13)
    assert compute_loss_offsets("one", on="hundred") == (110, 111)
    assert compute_loss_offsets("hundred", baseline="one") == (11, 100)


def test_arm_cache_key_is_independent_of_role():
    single_key = Bench("weight_ema", engine="plain").setup.key
    assert Bench("lr_decay", "baseline", on="weight_ema", engine="plain").setup.key == single_key
    assert (
        Bench("lr_decay", "baseline", baseline="weight_ema", engine="plain").setup.key == single_key
    )
    combined_key = Bench("lr_decay", on="weight_ema", engine="plain").setup.key
    assert Bench("weight_ema+lr_decay", engine="plain").setup.key == combined_key != single_key


REPLACEMENT_LOSS = "def loss(self, model, batch, config): return self.track.loss(model(batch.inputs), batch.targets)"  # noqa: E501
REPLACEMENT_STEP = """
    def train_step(self, model, batch, optimizer, config):
        loss = self.track.loss(model(batch.inputs), batch.targets)
        loss.backward()
        return loss
"""
LAYER_NORM_BUILD = """
    def build(self, task, config):
        return nn.Sequential(nn.LayerNorm(64), *super().build(task, config))
"""
TRUNCATING_BUILD = """
    def build(self, task, config):
        return nn.Sequential(nn.Linear(64, 64), nn.Tanh(), *super().build(task, config)[-3:])
"""
INITIALIZING_BUILD = """
    def build(self, task, config):
        model = super().build(task, config)
        for layer in model[::2]:
            nn.init.{}(layer.weight)
        return model
"""
COSINE_SCHEDULE = (
    "def schedule(self, o, n, c): return torch.optim.lr_scheduler.CosineAnnealingLR(o, n)"
)
LR_OVERRIDE_STEP = """
    def train_step(self, model, batch, optimizer, config):
        optimizer.param_groups[0]["lr"] = config.lr / 2
        return super().train_step(model, batch, optimizer, config)
"""
COUNTER_HOOK = """
    def after_backward(self, model, config):
        super().after_backward(model, config)
        self.count = getattr(self, "count", 0) + 1
"""


@pytest.mark.parametrize(
    ("first_body", "second_body", "error_pattern"),
    [
        (
            OFFSET_LOSS.format(1),
            REPLACEMENT_LOSS,
            r"B.loss would override A.loss.*`super\(\).loss\(model, batch, c",
        ),
        (
            REPLACEMENT_STEP,
            OFFSET_LOSS.format(1),
            r"A.train_step would override B.loss: call `self.loss\(model",
        ),
        (LAYER_NORM_BUILD, TRUNCATING_BUILD, "B would override A's change to the model"),
        ("space = {'k': [1, 2]}", "space = {'k': [1, 2]}", "both define the hyperparameter k"),
        ("space = {'hidden': 8}", "space = {'hidden': 9}", "set hidden to different values"),
        ("alpha = 1", "alpha = 2", "both define the attribute alpha"),
        (COUNTER_HOOK, COUNTER_HOOK, "both define the attribute count"),
        ("metric = 'accuracy'", "metric = 'cross_entropy'", "conflicting values of metric"),
        (
            INITIALIZING_BUILD.format("orthogonal_"),
            INITIALIZING_BUILD.format("normal_"),
            "B would undo what A",
        ),
        (COSINE_SCHEDULE, LR_OVERRIDE_STEP, "B would undo what A"),
    ],
    ids=range(10),
)
def test_conflicting_components_are_rejected(write_idea, first_body, second_body, error_pattern):
    write_idea("a", first_body)
    write_idea("b", second_body)
    with pytest.raises(sb.BadInput, match=error_pattern):
        declare_idea("a+b", track="digits")


def test_model_rebuilt_from_submodules_is_rejected(write_idea):
    preamble = """
        from stagebench.models.rollout import RolloutGRU
        class Doubled(RolloutGRU):
            def predict(self, memory, state):
                return 2 * self.head(memory)
    """
    write_idea("b", "def build(self, t, c): return Doubled(*super().build(t, c).parts)", preamble)
    with pytest.raises(sb.BadInput, match=r"Residual.predict.*super\(\).predict\(memory, state\)"):
        declare_idea("b", on="delta_prediction")
    assert declare_idea("delta_prediction", on="b")


def test_replacement_hook_is_accepted_as_first_component(write_idea):
    write_idea("a", REPLACEMENT_LOSS)
    write_idea("b", OFFSET_LOSS.format(1))
    assert compute_loss_offsets("a+b") == (0, 1)


@pytest.mark.parametrize(
    ("idea_spec", "options", "error_pattern"),
    [
        ("rope+conv_net", {}, "different tracks"),
        ("rope+delta_prediction", {}, "delta_prediction does not fit"),
        ("placebo", {"on": "placebo"}, "in one arm twice"),
        ("placebo+", {}, "unknown idea"),
    ],
)
def test_invalid_combination_is_rejected(idea_spec, options, error_pattern):
    with pytest.raises(sb.BadInput, match=error_pattern):
        declare_idea(idea_spec, **options)


@pytest.mark.parametrize(
    "combination",
    [
        "delta_prediction+realnvp+positive_relu+koopman_hjb+residual_shield+weight_ema+lr_decay",
        "rope+qk_norm+swiglu+muon+scaled_rate",
    ],
)
def test_bundled_idea_combination_supports_jit(combination):
    assert Bench(combination, steps=3).get_fallback_reason() is None


def test_claims_are_limited_to_studied_components():
    assert not declare_idea("weight_ema", on="realnvp").claims
    claim_names = {claim.name for claim in declare_idea("positive_relu+residual_shield").claims}
    assert {"negative_preactivation_fraction", "mean_margin_shortfall"} <= claim_names


def test_extend_and_outputs_of_support_nesting():
    class DoubledLinear(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    class ShiftedLinear(nn.Linear):
        def forward(self, x):
            return super().forward(x) + self.shift

    layer, x = nn.Linear(2, 2), torch.ones(1, 2)
    original_output = layer(x)
    sb.extend(sb.extend(layer, DoubledLinear), ShiftedLinear, shift=1)
    with sb.outputs_of(layer) as outer_outputs, sb.outputs_of(layer) as inner_outputs:
        layer(x)
    torch.testing.assert_close(outer_outputs + inner_outputs, [2 * original_output + 1] * 2)
    assert "forward" not in vars(layer)
    with pytest.raises(sb.BadInput, match="already exists"):
        sb.extend(layer, DoubledLinear, shift=2)
