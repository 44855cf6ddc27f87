"""The eager loop, compared with handwritten loops, and the features that it supports."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch

import stagebench as sb
from bench import Bench, assert_close, load_result_weights
from stagebench.backends.torch import preflight
from stagebench.backends.torch.job_context import open_job_context
from stagebench.idea.weights import restore_weights
from stagebench.records.training import WEIGHTS_FILE_NAME
from stagebench.tracks.streams import Stream, create_generator

IDEAS = Path(__file__).with_name("ideas")
HEADER = """
import torch
from torch import nn
from stagebench import Idea, Splits, Track

class Line(Track):
    space = {"epochs": 3, "batch_size": 10, "hidden": 4}

    def data(self, config):
        x = torch.randn(100, 3)
        return Splits.at_random((x, x.sum(1)))
"""


@pytest.fixture
def bench_factory(write_file):
    """Return a function that creates a `Bench` from the source of `idea_body` and `track_body`."""

    def create_bench(idea_body="", track_body="", **options):
        source = f"{HEADER}{track_body}\nclass Custom(Idea):\n    track = Line\n{idea_body}"
        return Bench(write_file("custom.py", source), **options)

    return create_bench


@pytest.mark.parametrize(
    "idea_name",
    [
        *("sam", "accumulate", "uncertainty_weights", "grad_none", "config_mutation", "unfreeze"),
        *("tied_transposed", "denormal_eps", "batch_stats_eval", "grad_noise", "global_step"),
        *("lazy", "complex_fno", "sparse_embedding", "class_history"),
    ],
)
def test_eager_loop_matches_handwritten_loop(idea_name):
    bench = Bench(IDEAS / f"{idea_name}.py", epochs=4, engine="plain")
    spec = bench.make_spec(5, "confirm")
    with open_job_context(bench.setup.code) as loaded_idea, Stream(5, "noise"):
        replica = loaded_idea.create_instance("idea", spec.config, 5)
        idea, model, config = replica.idea, replica.model, replica.config
        optimizer, order_generator = (
            idea.optimizer(model, config),
            create_generator(5, "batch order"),
        )
        for _ in range(4):
            model.train()
            for row_indices in torch.randperm(718, generator=order_generator).split(64):
                optimizer.zero_grad()
                idea.loss(model, replica.task.train.rows(row_indices), config).backward()
                idea.after_backward(model, config)
                optimizer.step()
        inputs, targets = replica.splits.test
        expected_loss = torch.nn.functional.cross_entropy(model.eval()(inputs), targets).item()
        # Global and class state must not leak from the first training to the second.
        for training_result in bench.train(spec, spec):
            assert (training_result.scores["cross_entropy"], training_result.path) == (
                expected_loss,
                "plain",
            )
        rebuilt_model = loaded_idea.create_instance("idea", spec.config, 5).model
        restore_weights(rebuilt_model, training_result.files[WEIGHTS_FILE_NAME])
        assert torch.equal(rebuilt_model(inputs), model(inputs))


def test_steps_option_sets_progress_counters(bench_factory, capsys):
    hook_source = """
    def after_backward(self, model, config):
        print(config.step, config.steps, config.epoch, config.epochs)
"""
    bench = bench_factory(hook_source, steps=8, engine="plain")
    capsys.readouterr()
    (training_result,) = bench.train(bench.make_spec(0))
    assert capsys.readouterr().out.splitlines() == [f"{i} 8 {i // 6} 2" for i in range(8)]
    assert [epoch for epoch, _ in training_result.curves["train_loss"]] == [1, 2]
    assert "epochs" not in bench.space


def test_equivalent_steps_and_epochs_produce_equal_results(bench_factory):
    steps_bench, epochs_bench = bench_factory(steps=12), bench_factory(epochs=2)
    assert steps_bench.train(steps_bench.make_spec(0)) == epochs_bench.train(
        epochs_bench.make_spec(0)
    )


def test_track_can_declare_length_in_steps(bench_factory):
    track_body = '    space = {"epochs": None, "steps": 50}'
    assert bench_factory(track_body=track_body, preset="quick").space["steps"] == (10,)
    assert "steps" not in bench_factory(track_body=track_body, epochs=2).space


def test_hyperparameter_named_steps_shadows_progress_counter(bench_factory):
    hook_source = """
    space = {"steps": 2, "step": 0.5}

    def loss(self, model, batch, config):
        return super().loss(model, batch, config) * 0 + config.steps + config.step
"""
    bench = bench_factory(hook_source)
    assert bench.train(bench.make_spec(0))[0].curves["train_loss"] == [(1, 2.5), (2, 2.5), (3, 2.5)]
    with pytest.raises(sb.BadInput, match="own hyperparameters"):
        bench_factory(hook_source, steps=9)


def test_early_stopping_restores_best_weights():
    bench = Bench(IDEAS / "early_stopping.py", space={"lr": 0.03})
    (training_result,) = bench.train(bench.make_spec(0))
    *_, best_score, last_score = (
        score for _, score in training_result.curves["validation_accuracy"]
    )
    assert len(training_result.curves["train_loss"]) < 30
    assert last_score <= best_score == training_result.scores["accuracy"]


def test_after_epoch_receives_validation_scores_and_can_unfreeze_weights(bench_factory):
    hook_source = """
    def build(self, task, config):
        model = super().build(task, config)
        model[0].requires_grad_(False)
        model.seen, self.first = torch.zeros(3), model[0].weight.clone()
        return model

    def after_epoch(self, model, scores, config):
        assert torch.equal(self.first, model[0].weight) == (config.epoch == 1)
        model.seen[config.epoch - 1] = scores["mse"]
        model.requires_grad_(True)
"""
    bench = bench_factory(hook_source)
    (training_result,) = bench.train(bench.make_spec(0, "confirm"))
    curve_scores = [score for _, score in training_result.curves["validation_mse"]]
    assert load_result_weights(training_result)["seen"].tolist() == pytest.approx(curve_scores)


def test_closure_optimizer_falls_back_to_eager_loop(bench_factory):
    hook_source = (
        "def optimizer(self, model, config): return torch.optim.LBFGS(model.parameters(), 0.1, 3)"
    )
    bench = bench_factory(f"    {hook_source}", space={"batch_size": 60})
    assert "needs a closure to re-evaluate the loss" in bench.get_fallback_reason()
    (_, first_loss), *_, (_, last_loss) = bench.train(bench.make_spec(0))[0].curves["train_loss"]
    assert last_loss < first_loss


def test_schedule_free_optimizer_is_scored_in_eval_mode(write_file):
    source = (IDEAS / "schedule_free.py").read_text()
    no_eval_path = write_file("unswitched.py", source.replace("def eval", "def unused"))
    eval_bench, no_eval_bench = (
        Bench(path, epochs=1) for path in (IDEAS / "schedule_free.py", no_eval_path)
    )
    eval_result, no_eval_result = (
        eval_bench.train_eagerly(eval_bench.make_spec(0)),
        no_eval_bench.train_eagerly(no_eval_bench.make_spec(0)),
    )
    assert eval_result.curves["train_loss"] == no_eval_result.curves["train_loss"]
    assert eval_result.scores["cross_entropy"] != no_eval_result.scores["cross_entropy"]


def test_track_optimizer_and_schedule_apply_to_both_arms(bench_factory):
    hook_source = """
    def optimizer(self, model, config):
        return torch.optim.SGD(model.parameters(), config.lr, momentum=0.9)

    def schedule(self, optimizer, steps, config):
        return torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)
"""
    idea_bench, default_bench = bench_factory(hook_source), bench_factory()
    expected_result = idea_bench.train_eagerly(idea_bench.make_spec(0))
    assert expected_result.scores != default_bench.train_eagerly(default_bench.make_spec(0)).scores
    for arm in ("baseline", "idea"):
        bench = bench_factory(track_body=hook_source, arm=arm)
        assert bench.get_fallback_reason() is None
        assert bench.train_eagerly(bench.make_spec(0)) == expected_result
        assert_close(bench.train(bench.make_spec(0))[0], expected_result)


NESTED_INPUTS_TRACK = """
    def data(self, config):
        x, k = torch.randn(100, 3), torch.randint(5, (100,))
        y = x.sum(1) + k
        return Splits.at_random({data})

    def model(self, task, config):
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.linear, self.table = nn.Linear(3, 1), nn.Embedding(5, 1)

            def forward(self, inputs):
                x, k = inputs.values() if isinstance(inputs, dict) else inputs
                return self.linear(x) + self.table(k)

        return Net()
"""


def test_dict_and_tuple_inputs_produce_equal_results(bench_factory):
    dataset_template = "torch.utils.data.StackDataset(torch.utils.data.StackDataset({}), y)"
    tuple_expressions = "({'x': x, 'k': k}, y)", "((x.numpy(), k), y)"
    training_results = []
    for data_expression in (
        *tuple_expressions,
        dataset_template.format("x=x, k=k"),
        dataset_template.format("x, k"),
    ):
        bench = bench_factory(track_body=NESTED_INPUTS_TRACK.format(data=data_expression))
        assert bench.get_fallback_reason() is None
        training_results += bench.train(bench.make_spec(0))
        assert_close(training_results[-1], bench.train_eagerly(bench.make_spec(0)))
    assert training_results == [training_results[0]] * 4


def test_tuple_of_rows_is_converted_to_single_tensor():
    rows, targets = zip(*(([1.0, 2.0, 3.0], 1.0) for _ in range(10)), strict=True)
    assert sb.Splits.at_random((rows, targets)).task.train.inputs.shape == (6, 3)


RANDOM_TRANSFORM_TRACK = """
    def data(self, config):
        generator = torch.Generator().manual_seed(0)

        class Jittered(torch.utils.data.Dataset):
            def __len__(self):
                return 50

            def __getitem__(self, i):
                return torch.tensor([i / 50, {draw}]), i / 50

        return {splits}
"""
PRINT_INPUTS_HOOK = """
    def loss(self, model, batch, config):
        print(sorted(batch.inputs.tolist()))
        return super().loss(model, batch, config)
"""


@pytest.mark.parametrize(
    "noise_expression", ["torch.rand(())", "torch.rand((), generator=generator)"]
)
@pytest.mark.parametrize(
    "splits_expression", ["Splits(*[Jittered()] * 3)", "Splits.at_random(Jittered())"]
)
def test_random_transforms_are_resampled_each_epoch(
    noise_expression, splits_expression, bench_factory, capsys
):
    track_body = RANDOM_TRANSFORM_TRACK.format(draw=noise_expression, splits=splits_expression)
    bench = bench_factory(PRINT_INPUTS_HOOK, track_body, space={"batch_size": 50}, engine="plain")
    capsys.readouterr()
    bench.train(bench.make_spec(0), bench.make_spec(0))
    inputs_per_epoch = [torch.tensor(eval(line)) for line in capsys.readouterr().out.splitlines()]
    assert all(
        torch.equal(epoch_inputs[:, 0], inputs_per_epoch[0][:, 0])
        for epoch_inputs in inputs_per_epoch
    )  # column 0 identifies the row
    assert len({float(epoch_inputs[0, 1]) for epoch_inputs in inputs_per_epoch}) == 3
    assert torch.equal(torch.stack(inputs_per_epoch[:3]), torch.stack(inputs_per_epoch[3:]))
    jit_bench = bench_factory(track_body=track_body)
    assert jit_bench.get_fallback_reason() is None
    assert_close(
        jit_bench.train(jit_bench.make_spec(1), jit_bench.make_spec(2))[1],
        jit_bench.train_eagerly(jit_bench.make_spec(2)),
    )


def test_track_attributes_set_in_data_persist_in_every_training(bench_factory):
    track_body = """
    def data(self, config):
        x, self.width = torch.randn(100, 3), 7
        return Splits.at_random((x, x.sum(1)))

    def model(self, task, config):
        return nn.Sequential(nn.Linear(3, self.width), nn.Linear(self.width, 1))
"""
    bench = bench_factory(track_body=track_body)
    assert bench.get_fallback_reason() is None
    assert load_result_weights(bench.train_eagerly(bench.make_spec(0)))["0.weight"].shape == (7, 3)


def test_in_place_data_mutation_does_not_affect_other_trainings(write_file):
    source = """
        from stagebench import Idea
        class Scaling(Idea):
            def build(self, task, config):
                task.train.inputs.mul_(2)
                return super().build(task, config)
    """
    options = {"track": "digits", "epochs": 1}
    baseline_bench, idea_bench = (
        Bench("placebo", "baseline", **options),
        Bench(write_file("a.py", source), **options),
    )
    results_before = baseline_bench.train(baseline_bench.make_spec(0))
    assert idea_bench.train_eagerly(idea_bench.make_spec(0)) == idea_bench.train_eagerly(
        idea_bench.make_spec(0)
    )
    assert baseline_bench.train(baseline_bench.make_spec(0)) == results_before


def test_oversized_split_is_scored_in_chunks(bench_factory, monkeypatch):
    unchunked_bench = bench_factory()
    monkeypatch.setattr(preflight, "MAX_SCORING_BYTES", 1)
    chunked_bench = bench_factory()
    assert (unchunked_bench.setup.scoring_chunk_size, chunked_bench.setup.scoring_chunk_size) == (
        None,
        10,
    )
    assert (
        chunked_bench.setup.key
        != unchunked_bench.setup.key
        == replace(chunked_bench.setup, scoring_chunk_size=None).key
    )
    assert chunked_bench.get_fallback_reason() is None
    assert_close(
        chunked_bench.train(chunked_bench.make_spec(0))[0],
        unchunked_bench.train_eagerly(unchunked_bench.make_spec(0)),
    )


def test_error_in_finish_is_raised_in_preflight(bench_factory):
    with pytest.raises(sb.BadInput, match=r"idea at seed \d+ \(lr=0.001, .*line \d+: NameError"):
        bench_factory("    def finish(self, model, task, config): nowhere")
