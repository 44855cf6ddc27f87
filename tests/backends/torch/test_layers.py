"""Standard PyTorch layers and hooks under the JIT, compared with the eager loop."""

import pytest

from bench import Bench, assert_close
from stagebench.backends.torch.jit import replay
from stagebench.errors import JitUnsupportedError

TEMPLATE = """
import random
import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from stagebench import Idea, Splits, Track

class Sequences(Track):
    simulated = True
    space = {{"epochs": 2, "batch_size": 10, "lr": [0.001, 0.003]}}

    def data(self, config):
        x = torch.randn(75, 5, 6)
        return Splits.at_random((x, x[:, 1:3].sum((1, 2))))

    def model(self, task, config):
        return nn.Sequential(nn.Flatten(), nn.Linear(30, 1))

class Net(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.layer = {layer}
        self.head = nn.LazyLinear(1)
        self(torch.ones(2, 5, 6))

    def forward(self, x):
        layer = self.layer
        return self.head(({forward}).reshape(len(x), -1))

class Trial(Idea):
    track = Sequences
    space = {{"a": [0.1, 0.3]}}

    def build(self, task, config):
        return Net(config)
{hooks}
"""
LINEAR, IMAGE_FORWARD = "nn.Linear(6, 7)", "layer(x[:, None])"
ENCODER = "nn.TransformerEncoderLayer(6, 2, 12, dropout={}, batch_first=True)"
LAYERS = {
    "linear": (LINEAR, "layer(x).relu()"),
    "activations": (LINEAR, "F.gelu(layer(x)) + F.silu(layer(x)).sigmoid() + layer(x).tanh()"),
    "view": ("nn.Linear(30, 8)", "F.softplus(layer(x.view(-1, 30))).view(-1).view(-1, 8)"),
    "conv1d": ("nn.Conv1d(5, 4, 3, padding=1)", "F.max_pool1d(layer(x), 2)"),
    "pooling with ties and overlaps": (
        "nn.Conv2d(1, 3, 2)",
        "F.max_pool2d((y := layer(x[:, None])) - y.detach() + y.detach().sign(), (2, 3), 1)",
    ),
    "conv2d": ("nn.Conv2d(1, 3, 2)", IMAGE_FORWARD),
    "strided conv2d": (
        "nn.Conv2d(1, 3, (2, 3), (2, 1), (1, 2), (1, 2), bias=False)",
        IMAGE_FORWARD,
    ),
    "conv3d": ("nn.Conv3d(1, 2, 2, 2)", "layer(x.view(-1, 1, 5, 3, 2))"),
    "deep cnn": (
        "nn.Sequential(nn.Conv2d(1, 8, 3, 1, 1, bias=False), nn.BatchNorm2d(8), nn.MaxPool2d(2), "
        "nn.Conv2d(8, 3, 2, 1, 1, padding_mode='circular'), nn.AdaptiveAvgPool2d(2))",
        IMAGE_FORWARD,
    ),
    "grouped conv": ("nn.Conv1d(5, 10, 3, padding='same', groups=5)", "layer(x)"),
    "transposed conv": ("nn.ConvTranspose1d(5, 2, 3, 2)", "layer(x)"),
    "gru": ("nn.GRU(6, 7, batch_first=True)", "layer(x)[0]"),
    "deep gru": (
        "nn.GRU(6, 7, 2, bidirectional=True)",
        "layer(x.transpose(0, 1))[1].transpose(0, 1)",
    ),
    "gru without bias": ("nn.GRU(6, 7, bias=False, batch_first=True)", "layer(x)[0][:, -1]"),
    "lstm": ("nn.LSTM(6, 7, batch_first=True)", "layer(x)[1][1][0]"),
    "deep lstm": ("nn.LSTM(6, 7, 2, batch_first=True, bidirectional=True)", "layer(x)[0]"),
    "tanh rnn": ("nn.RNN(6, 7, 2, batch_first=True, bidirectional=True)", "layer(x)[0]"),
    "relu rnn": ("nn.RNN(6, 7, nonlinearity='relu', batch_first=True)", "layer(x)[0]"),
    "gru cell": ("nn.GRUCell(6, 7)", "layer(x[:, 1], layer(x[:, 0]))"),
    "lstm cell": ("nn.LSTMCell(6, 7)", "layer(x[:, 1], layer(x[:, 0]))[0]"),
    "embedding": ("nn.Embedding(6, 3)", "layer(x.argmax(-1))"),
    "attention": ("nn.MultiheadAttention(6, 2, batch_first=True)", "layer(x, x, x)[0]"),
    "causal": ("nn.Linear(6, 6)", "F.scaled_dot_product_attention(layer(x), x, x, is_causal=True)"),
    "transformer": (ENCODER.format(0), "layer(x)"),
    "layer norm": ("nn.Sequential(nn.Linear(30, 7), nn.LayerNorm(7))", "layer(x.flatten(1))"),
    "batch norm": (
        "nn.Sequential(nn.Linear(30, 7, False), nn.BatchNorm1d(7))",
        "layer(x.flatten(1))",
    ),
    "dropout": ("nn.Sequential(nn.Linear(6, 7), nn.Dropout(config.a))", "layer(x)"),
    "transformer with dropout": (ENCODER.format(0.2), "layer(x)"),
    "gru with dropout": ("nn.GRU(6, 7, 2, dropout=0.3, batch_first=True)", "layer(x)[0]"),
    "dropout after a gru": ("nn.GRU(6, 7, batch_first=True)", "F.dropout(layer(x)[0].relu())"),
    "dropout after a conv": ("nn.Conv1d(5, 4, 3)", "F.dropout(layer(x), 0.2, self.training)"),
    "random sampling": (
        LINEAR,
        "layer(x + 0.1 * torch.randn_like(x) * torch.rand(6))[:, torch.randperm(5)]",
    ),
    "long attention": (
        "nn.Linear(1, 2)",
        "F.scaled_dot_product_attention(*[layer(x.view(-1, 1, 30, 1).repeat(1, 1, 22, 1))] * 3)"
        ".mean(2)",
    ),
    "distribution": (LINEAR, "torch.distributions.Normal(layer(x), 2.0).log_prob(x[..., :1])"),
    "reparameterised": (LINEAR, "torch.distributions.Normal(layer(x), 0.1).rsample()"),
    "unregistered tensor": ("torch.randn(6, 4)", "x @ layer"),
}
GRADIENT_PENALTY = """
    def loss(self, model, batch, config):
        x = batch.inputs.clone().requires_grad_(True)
        y = model(x)
        (input_gradient,) = torch.autograd.grad(y, x, torch.ones_like(y), create_graph=True)
        return self.track.loss(y, batch.targets) + config.a * input_gradient.square().mean()
"""
HOOKS = {
    "clipping": """
    def after_backward(self, model, config):
        nn.utils.clip_grad_norm_(model.parameters(), config.a)
""",
    "sgd and schedule": """
    def optimizer(self, model, config):
        return torch.optim.SGD(model.parameters(), config.lr, momentum=config.a, nesterov=True)

    def schedule(self, optimizer, steps, config):
        return torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
""",
    "adamw groups": """
    def optimizer(self, model, config):
        groups = [{"params": model.layer.parameters(), "weight_decay": config.a}]
        return torch.optim.AdamW([*groups, {"params": model.head.parameters()}], config.lr)
""",
    "an optimizer that replaces weights": """
    def optimizer(self, model, config):
        class Sign(torch.optim.Optimizer):
            def step(self):
                for weight in model.parameters():
                    weight.data = weight.data - config.lr * weight.grad.tanh()

        return Sign(model.parameters(), {})
""",
    "a finish that replaces a layer": """
    def finish(self, model, task, config):
        model.head = nn.Sequential(model.head, nn.Linear(1, 1))
""",
    "cross entropy": """
    def loss(self, model, batch, config):
        logits = F.pad(model(batch.inputs), (0, 1))
        return F.cross_entropy(logits, (batch.targets > 0).long(), label_smoothing=0.1)
""",
    "averaging": """
    def averaging(self, step, config):
        return config.a
""",
    "branch on a hyperparameter": """
    def loss(self, model, batch, config):
        return super().loss(model, batch, config) ** (2 if config.a > 0.2 else 1)
""",
    "gradient penalty": GRADIENT_PENALTY,
    "torch.func gradient": """
    def loss(self, model, batch, config):
        input_gradient = torch.func.grad(lambda x: model(x).sum())(batch.inputs)
        return super().loss(model, batch, config) + config.a * input_gradient.square().mean()
""",
}
UNSUPPORTED_LOSSES = {
    "trial.py, line 39": "return loss / loss.item()",
    "data-dependent": "return loss if loss > 1 else 2 * loss",
    "`data` under vmap": "model.head.bias.data = model.head.bias.data / 2; return loss",
    "changes Python state": "self.m = getattr(self, 'm', 0 * loss).detach() + loss; return self.m",
    "into Python": "return loss * torch.ones(()).item()",
    "complex": "return loss * torch.fft.rfft(batch.inputs).abs().mean()",
    "forward-mode": "return loss + torch.func.jvp(model, *[(batch.inputs,)] * 2)[1].mean()",
    "differed from the eager loop": "return loss * np.random.rand()",
}


@pytest.fixture
def bench_factory(write_file):
    def make_bench(layer_source=LINEAR, forward_source="layer(x).tanh()", hook_source=""):
        return Bench(
            write_file(
                "trial.py",
                TEMPLATE.format(layer=layer_source, forward=forward_source, hooks=hook_source),
            )
        )

    return make_bench


def assert_jit_matches_eager(bench, expected_engine="compiled"):
    assert bench.get_fallback_reason() is None
    specs = [
        bench.make_spec(0),
        bench.make_spec(1, lr=0.003),
        bench.make_spec(2),
        bench.make_spec(0, lr=0.002),
    ]
    stacked_results = bench.train(*specs)
    assert {stacked_result.path for stacked_result in stacked_results} == {expected_engine}
    for spec, stacked_result in zip(specs[:2], stacked_results, strict=False):
        assert_close(stacked_result, bench.train_eagerly(spec))
    if expected_engine == "compiled":
        assert bench.train(specs[3]) == stacked_results[3:]
        assert bench.train(specs[2], specs[1], specs[0]) == stacked_results[2::-1]


@pytest.mark.parametrize("layer_name", LAYERS)
def test_layer_matches_eager_loop(layer_name, bench_factory):
    assert_jit_matches_eager(bench_factory(*LAYERS[layer_name]))


@pytest.mark.parametrize(
    "layer_name", ["activations", "conv1d", "deep gru", "deep lstm", "transformer", "batch norm"]
)
def test_layer_matches_eager_loop_on_gpu_code_path(layer_name, bench_factory, monkeypatch):
    monkeypatch.setitem(replay.EXECUTOR_BY_DEVICE_TYPE, "cpu", replay.VmapPass)
    assert_jit_matches_eager(bench_factory(*LAYERS[layer_name]), "stacked")


@pytest.mark.parametrize("hook_name", HOOKS)
def test_hook_matches_eager_loop(hook_name, bench_factory):
    assert_jit_matches_eager(bench_factory(hook_source=HOOKS[hook_name]))


@pytest.mark.parametrize(
    "layer_name", ["gru", "deep lstm", "tanh rnn", "gru cell", "strided conv2d", "deep cnn"]
)
def test_second_order_gradient_matches_eager_loop(layer_name, bench_factory):
    assert_jit_matches_eager(bench_factory(*LAYERS[layer_name], hook_source=GRADIENT_PENALTY))


@pytest.mark.parametrize("expected_reason", UNSUPPORTED_LOSSES)
def test_unsupported_loss_is_rejected_with_one_line_reason(expected_reason, bench_factory):
    hook_source = f"""
    def loss(self, model, batch, config):
        loss = super().loss(model, batch, config)
        {UNSUPPORTED_LOSSES[expected_reason]}
"""
    fallback_reason = bench_factory(hook_source=hook_source).get_fallback_reason()
    assert expected_reason in fallback_reason
    assert "\n" not in fallback_reason


@pytest.mark.parametrize(
    ("layer_source", "forward_source"),
    [
        ("random.random()", "x * layer"),
        ("(lambda v: lambda x: x * v)(random.random())", "layer(x)"),
        ("__import__('functools').partial(torch.mul, other=random.random())", "layer(x)"),
    ],
    ids=["attribute", "closure", "partial"],
)
def test_seed_dependent_model_constant_is_rejected(layer_source, forward_source, bench_factory):
    assert (
        "differs between trainings"
        in bench_factory(layer_source, forward_source).get_fallback_reason()
    )


@pytest.mark.parametrize(
    "layer_source", ["nn.LeakyReLU(0.5 if RARE else 0.1)", "nn.Tanh() if RARE else nn.Sigmoid()"]
)
def test_model_that_differs_from_reference_run_is_rejected(layer_source, bench_factory):
    hook_source = """
    def build(self, task, config):
        return Net(type("Built", (), {"rare": self._seed == 7}))
"""
    bench = bench_factory(layer_source.replace("RARE", "config.rare"), "layer(x)", hook_source)
    assert bench.get_fallback_reason() is None
    assert bench.train(bench.make_spec(0))[0].path == "compiled"
    with pytest.raises(JitUnsupportedError, match="differs between trainings"):
        bench.train(bench.make_spec(7))


@pytest.mark.parametrize(
    "mutation_statement",
    ["self.n = torch.where(spike, 0.0, 1.0)", "self.n.copy_(torch.where(spike, 0.0, 1.0))"],
)
def test_hook_that_mutates_recorded_constant_is_rejected(mutation_statement, bench_factory):
    """Test a hook that mutates `self.n` only on a gradient spike, never in the reference run."""
    hook_source = f"""
    def build(self, task, config):
        self.n = torch.ones(())
        return Net(config)

    def after_backward(self, model, config):
        spike = model.head.bias.grad.abs().sum() > 1e6
        {mutation_statement}

    def loss(self, model, batch, config):
        return super().loss(model, batch, config) * self.n
"""
    assert "changes Python state" in bench_factory(hook_source=hook_source).get_fallback_reason()


def test_config_stored_in_model_is_read_per_replica(bench_factory):
    assert_jit_matches_eager(
        bench_factory("config", "x * (layer.a + layer.step / 9 if len(x) > 2 else 1)")
    )


def test_loss_that_reads_lr_only_in_later_steps_is_rejected(bench_factory):
    hook_source = """
    def loss(self, model, batch, config):
        return super().loss(model, batch, config) * (config.lr if config.step > 5 else 1)
"""
    assert (
        "reads config.lr at later steps but not at the first"
        in bench_factory(hook_source=hook_source).get_fallback_reason()
    )


def test_plateau_scheduler_responds_to_validation_loss(bench_factory):
    # Mode 'max' treats a falling loss as a plateau, so lr drops to about zero after two epochs.
    scheduler_source = "torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, 'max', 1e-9, 0)"
    bench = bench_factory(
        hook_source=f"    def schedule(self, optimizer, steps, config): return {scheduler_source}"
    )
    assert_jit_matches_eager(bench)
    curve = bench.train(bench.make_spec(0, epochs=4))[0].curves["validation_mse"]
    (_, first_loss), (_, second_loss), _, (_, fourth_loss) = curve
    assert first_loss > second_loss == pytest.approx(fourth_loss, rel=1e-6)


def test_model_that_fills_cpu_cache_has_stack_width_one(bench_factory):
    bench = bench_factory("nn.Sequential(nn.Linear(6, 700), nn.Linear(700, 700))")
    assert bench.setup.stacking.width == 1
    assert_jit_matches_eager(bench)


def test_oversized_model_falls_back_to_eager_loop(bench_factory):
    bench = bench_factory("nn.Sequential(nn.Linear(6, 3000), nn.Linear(3000, 3000))")
    assert "too large" in bench.get_fallback_reason()
