"""The training loop, batched over the replicas of a stack."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from stagebench.backends.torch import devices, evaluation
from stagebench.backends.torch.averaging import Average
from stagebench.backends.torch.jit import checks
from stagebench.backends.torch.jit.adam import StackedAdam, is_standard_adam
from stagebench.backends.torch.jit.batches import StackedExamples
from stagebench.backends.torch.jit.counters import CounterValues
from stagebench.backends.torch.jit.replay import EXECUTOR_BY_DEVICE_TYPE, VmapPass
from stagebench.backends.torch.jit.stack import Stack, list_trained_tensors, list_untrained_tensors
from stagebench.backends.torch.job_context import get_job_dependencies, open_job_context
from stagebench.backends.torch.loop import Training
from stagebench.backends.torch.setup import Setup
from stagebench.errors import JitUnsupportedError, OverriddenHookError
from stagebench.idea.base import as_list, overrides_hook, require_scalar_loss
from stagebench.idea.fingerprint import Fingerprint, compute_fingerprint
from stagebench.idea.loader import LoadedIdea
from stagebench.records.base import Params, compute_json_digest
from stagebench.records.training import Result, Spec
from stagebench.tracks.base import Track
from stagebench.tracks.streams import compute_rng_digest, create_generator
from stagebench.user_code import describe_error

REFERENCE_SEED = -1
"""No study uses this seed, so a reference run never replays a recording of its own model."""


def train_stack(setup: Setup, specs: Sequence[Spec]) -> list[Result]:
    """Train `specs` as one stack, which is split in half recursively on an out-of-memory error."""
    with convert_errors_to_unsupported(), devices.use_device(setup.device):
        try:
            return _train_replicas(setup, specs)
        except torch.OutOfMemoryError:
            if len(specs) == 1:
                raise
    midpoint = len(specs) // 2
    return train_stack(setup, specs[:midpoint]) + train_stack(setup, specs[midpoint:])


def _train_replicas(setup: Setup, specs: Sequence[Spec]) -> list[Result]:
    with open_job_context(setup.code) as loaded_idea:
        reference_fingerprint = create_replica(loaded_idea, setup, specs[0].config, REFERENCE_SEED)[
            1
        ]
        stacked_training = StackedTraining(
            loaded_idea, setup, [(spec.config, spec.seed) for spec in specs]
        )
        for training, spec in zip(stacked_training.trainings, specs, strict=True):
            training.metrics_only = spec.metrics_only
        checks.require_equal_fingerprints([reference_fingerprint, *stacked_training.fingerprints])
        stacked_training.run()
        phase = specs[0].phase
        training_results = [
            training.compute_result(phase, setup.costly_metric_names[phase])
            for training in stacked_training.trainings
        ]
        dependencies = get_job_dependencies(loaded_idea)
        return [
            replace(training_result, path=stacked_training.path, dependencies=dependencies)
            for training_result in training_results
        ]


@contextmanager
def convert_errors_to_unsupported() -> Iterator[None]:
    """Convert errors to `JitUnsupportedError`.

    An error caused by the idea recurs in the eager loop, which reports the error's source.
    """
    try:
        yield
    except (JitUnsupportedError, OverriddenHookError):
        raise
    except (Exception, SystemExit) as error:
        error_prefix, _, vmap_message = describe_error(error).partition("vmap: ")
        error_message = error_prefix.removesuffix("RuntimeError: ") + vmap_message
        first_sentence = error_message.splitlines()[0].split(". ")[0]
        raise JitUnsupportedError(f"the code fails in a stack ({first_sentence})") from error


def create_replica(
    loaded_idea: LoadedIdea, setup: Setup, config: Params, seed: int
) -> tuple[Training, Fingerprint]:
    """Return an initialized training, and the fingerprint of its Python state."""
    assert setup.stacking
    replica = loaded_idea.create_instance(setup.code.arm, config, seed)
    training = Training(replica, torch.device(setup.device), setup.scoring_chunk_size)
    if setup.stacking.mixes_learning_rates:
        checks.require_lr_unread(training)
    if _has_custom_optimizer(training):
        training.make_optimizer()
    checks.require_representable(training)
    return training, _compute_state_fingerprint(loaded_idea, training)


class StackedTraining:
    """The training loop of a stack.

    Each replica is an eager `Training` that receives its gradients and predictions from the stack.
    """

    def __init__(
        self, loaded_idea: LoadedIdea, setup: Setup, replica_specs: Sequence[tuple[Params, int]]
    ) -> None:
        assert setup.stacking
        self._loaded_idea, self._needs_training_mode = loaded_idea, True
        trainings_with_fingerprints = [
            create_replica(loaded_idea, setup, config, seed) for config, seed in replica_specs
        ]
        self.trainings = [training for training, _ in trainings_with_fingerprints]
        self.fingerprints = [
            state_fingerprint for _, state_fingerprint in trainings_with_fingerprints
        ]
        checks.require_equal_fingerprints(self.fingerprints)
        self.first_training = first_training = self.trainings[0]
        replicas = [training.replica for training in self.trainings]
        self.stack = stack = Stack(
            replicas, first_training.device, setup.stacking.mixes_learning_rates
        )
        for training, weight_row in zip(self.trainings, stack.weights, strict=True):
            if training.average:  # `weight_row` contains all trained parameters
                frozen_weights = [
                    weight for weight in training.model.parameters() if not weight.requires_grad
                ]
                training.average = Average([weight_row, *frozen_weights].copy)
        optimizers = [training.optimizer for training in self.trainings]
        self._adam = (
            StackedAdam(stack, optimizers) if _can_use_stacked_adam(first_training) else None
        )
        self.has_hooks = self._adam is None or overrides_hook(first_training.idea, "after_backward")
        self._gradient_rows = list(
            zip(*(view.unbind() for view in stack.gradient_views), strict=True)
        )
        self.noise_generators = [
            create_generator(replica.seed, "noise" + replica.idea.streams) for replica in replicas
        ]
        self._examples = StackedExamples(
            [replica.task.train for replica in replicas], first_training.device
        )
        validation_examples = StackedExamples(
            [replica.splits.validation for replica in replicas], first_training.device
        )
        chunk_slices = evaluation.get_chunk_slices(
            validation_examples.example_count, setup.scoring_chunk_size
        )
        self._validation_chunks = [
            validation_examples.gather_slice(row_slice) for row_slice in chunk_slices
        ]

        program_digest = compute_json_digest(
            setup.session, setup.identity, setup.stacking.get_program_params(replica_specs[0][0])
        )
        cache_key = program_digest, self.fingerprints[0].digest
        executor_class = EXECUTOR_BY_DEVICE_TYPE.get(first_training.device.type, VmapPass)
        check_state = partial(self._require_unchanged_state, [0])
        self._backward_pass = executor_class(
            _run_backward_pass, stack, (_run_backward_pass, cache_key), check_state
        )
        self._forward_pass = executor_class(
            _run_forward_pass, stack, (_run_forward_pass, cache_key), check_state
        )
        self.path = executor_class.path

    def run(self) -> None:
        """Run all training steps. The caller then collects each replica's result."""
        initial_rng_digest = compute_rng_digest()
        while not self.first_training.is_finished:
            losses = [self.run_step(row_indices) for row_indices in self.start_epoch()]
            self.end_epoch(losses)
        checks.require_unchanged_rng(initial_rng_digest, compute_rng_digest())
        self._require_unchanged_state(range(len(self.trainings)))

    def start_epoch(self) -> Sequence[Tensor]:
        """Start an epoch, and return each step's row indices, of shape [replicas, examples]."""
        if self._needs_training_mode or self.has_hooks:
            for training in self.trainings:
                training.start_training()
        self._needs_training_mode = False
        examples, permutations = zip(
            *(training.draw_epoch() for training in self.trainings), strict=True
        )
        if not self._examples.has_source_batches(examples):
            self._examples = StackedExamples(examples, self.stack.device)
        self._reattach_hooked_parameters()
        return (
            torch.stack(permutations)
            .to(self.stack.device)
            .split(self.first_training.batch_size, dim=1)
        )

    def run_step(self, row_indices: Tensor) -> Tensor:
        losses = self.backward(row_indices)
        self.update_weights()
        self.end_step()
        return losses

    def backward(self, row_indices: Tensor) -> Tensor:
        """Return each replica's loss on the batch at `row_indices`, and write the gradients."""
        self.stack.generators = self.noise_generators
        return self._backward_pass(self._counter_values, *self._examples.gather_rows(row_indices))

    def update_weights(self) -> None:
        if self.has_hooks:
            for replica_index in range(len(self.trainings)):
                self._run_update_hooks(replica_index)
            self.stack.reattach_parameters()
        if self._adam:
            self._adam.step()

    def end_step(self) -> None:
        for training in self.trainings:
            training.end_step()

    def end_epoch(self, losses: list[Tensor]) -> None:
        needs_validation = [training.end_epoch() for training in self.trainings]
        if not any(needs_validation):
            return
        self._needs_training_mode = True
        for training in self.trainings:
            training.start_scoring()
        self._reattach_hooked_parameters()
        mean_losses, predictions = (
            torch.stack(losses, dim=1).mean(1).tolist(),
            self.predict_validation().cpu(),
        )
        for training, mean_loss, prediction in zip(
            self.trainings, mean_losses, predictions, strict=True
        ):
            training.process_validation(mean_loss, prediction)

    @torch.no_grad()
    def predict_validation(self) -> Tensor:
        """Return each replica's predictions on the validation data."""
        self.stack.generators = [
            create_generator(replica.seed, "prediction") for replica in self.stack.replicas
        ]
        prediction_chunks = [
            self._forward_pass(self._counter_values, *input_chunk)
            for input_chunk in self._validation_chunks
        ]
        return (
            torch.cat(prediction_chunks, dim=1)
            if len(prediction_chunks) > 1
            else prediction_chunks[0]
        )

    @property
    def _counter_values(self) -> CounterValues:
        return {"step": self.first_training.step, "epoch": self.first_training.epoch}

    def _run_update_hooks(self, replica_index: int) -> None:
        training, gradient_rows = self.trainings[replica_index], self._gradient_rows[replica_index]
        parameter_entries = list(
            zip(
                self.stack.parameters[replica_index],
                gradient_rows,
                self.stack.has_gradient,
                strict=True,
            )
        )
        for parameter, gradient_row, has_gradient in parameter_entries:
            parameter.grad = gradient_row if has_gradient else None
        training.idea.after_backward(training.model, training.config)
        if self._adam is None:
            for optimizer in as_list(training.optimizer):
                optimizer.step()
            return
        for (
            parameter,
            gradient_row,
            _,
        ) in parameter_entries:  # `StackedAdam` reads the gradient rows
            if parameter.grad is None:
                gradient_row.zero_()
            elif parameter.grad is not gradient_row:
                gradient_row.copy_(parameter.grad)

    def _reattach_hooked_parameters(self) -> None:
        if self.has_hooks:
            self.stack.reattach_parameters()

    def _require_unchanged_state(self, replica_indices: Collection[int]) -> None:
        for replica_index in replica_indices:
            training = self.trainings[replica_index]
            checks.require_representable(training)
            current_fingerprint = _compute_state_fingerprint(
                self._loaded_idea, training, self.stack.replica_tensors[replica_index]
            )
            checks.require_unchanged_state(self.fingerprints[replica_index], current_fingerprint)


def _run_backward_pass(stack: Stack, *tensors: Tensor) -> Tensor:
    first_replica = stack.first_replica

    def compute_loss(*batched_inputs: Tensor) -> Tensor:
        batch = first_replica.task.train.replace_tensors(batched_inputs)
        return require_scalar_loss(
            first_replica.idea.loss(first_replica.model, batch, first_replica.config)
        ).reshape(())

    losses = stack.map_replicas(compute_loss, *tensors)
    stack.backward(losses)
    return losses.detach()


def _run_forward_pass(stack: Stack, *tensors: Tensor) -> Tensor:
    first_replica = stack.first_replica

    def compute_prediction(*batched_inputs: Tensor) -> Tensor:
        output = first_replica.model(
            first_replica.splits.validation.replace_tensors(batched_inputs).inputs
        )
        if not isinstance(output, Tensor):
            raise JitUnsupportedError(
                f"the model's output must be a Tensor, got {type(output).__name__}"
            )
        return output

    # Clone `tensors`, since the model may modify its inputs in place.
    return stack.map_replicas(compute_prediction, *(tensor.clone() for tensor in tensors))


def _has_custom_optimizer(training: Training) -> bool:
    return any(
        overrides_hook(training.idea, hook_name)
        or getattr(type(training.track), hook_name) != getattr(Track, hook_name)
        for hook_name in ("optimizer", "schedule")
    )


def _can_use_stacked_adam(training: Training) -> bool:
    """Return whether `StackedAdam` can replace the replicas' optimizers.

    The optimizers' state is then unavailable to hooks.
    """
    if training.optimizer is None:
        return True
    is_referenced_by_idea = any(
        attribute_value is training.optimizer for attribute_value in vars(training.idea).values()
    )
    is_standard = is_standard_adam(training.optimizer, len(list_trained_tensors(training.model)))
    return is_standard and not is_referenced_by_idea


def _compute_state_fingerprint(
    loaded_idea: LoadedIdea, training: Training, excluded_tensors: Sequence[Tensor] = ()
) -> Fingerprint:
    model = training.model
    excluded_tensors = excluded_tensors or [
        *list_trained_tensors(model),
        *list_untrained_tensors(model),
    ]
    root_objects = training.idea, model, training.config
    return compute_fingerprint(
        loaded_idea.sandbox.modules, *root_objects, metadata_only=excluded_tensors
    )
