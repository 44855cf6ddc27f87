"""Verify the JIT against the eager loop at every step of one complete training.

The reference run is an eager training with a separate import of the user's code. The verified
replica is at index 1 of a stack. After each comparison, its tensors are overwritten with the
reference run's, so rounding error cannot accumulate and each comparison covers one step.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, nullcontext
from typing import Any

import torch
from safetensors.torch import load
from torch import Tensor

from stagebench.backends.torch import devices
from stagebench.backends.torch.jit.agreement import compute_discrepancy
from stagebench.backends.torch.jit.stack import list_untrained_tensors
from stagebench.backends.torch.jit.training import (
    REFERENCE_SEED,
    StackedTraining,
    convert_errors_to_unsupported,
)
from stagebench.backends.torch.jit.value_reads import forbid_value_reads
from stagebench.backends.torch.job_context import get_job_dependencies, open_job_context
from stagebench.backends.torch.loop import Training
from stagebench.backends.torch.setup import Setup
from stagebench.errors import JitUnsupportedError
from stagebench.idea.loader import LoadedIdea
from stagebench.records.base import Params
from stagebench.records.space import get_dimension_bounds, get_median_config
from stagebench.records.training import WEIGHTS_FILE_NAME, Dependencies, Result
from stagebench.tracks.data import Batch, Nested
from stagebench.tracks.streams import ResumableStream, create_generator

VERIFIED_REPLICA_INDEX = 1
"""The index of the replica that is compared with the reference run.

The first replica is the one that is recorded, and the last is the final writer of shared globals.
"""
SMALL_PERTURBATION, LARGE_PERTURBATION, PERTURBATION_ATTEMPT_COUNT = 1e-6, 1e-5, 4
"""The relative weight perturbations that estimate rounding error, and the attempts per scale."""
LARGE_PERTURBATION_FRACTION = 0.01
"""The maximum fraction of steps that may use `LARGE_PERTURBATION`. A bug would exceed it."""


class _ReferenceDivergedError(JitUnsupportedError):
    """The reference run diverged, so all later comparisons would pass trivially."""


def verify_against_reference(setup: Setup, config: Params) -> Dependencies:
    """Verify the JIT for `config`, and return the dependencies that the reference run read.

    A replay reads no dependencies, so replayed results inherit those of the reference run.
    """
    assert setup.stacking
    lowest_lr_config = config
    if setup.stacking.mixes_learning_rates:
        lowest_lr_config = config | {"lr": get_dimension_bounds(setup.space["lr"])[0]}
        config = config | {"lr": get_median_config(setup.space)["lr"]}
    with convert_errors_to_unsupported(), devices.use_device(setup.device):
        try:
            return _run_verification(setup, config, lowest_lr_config)
        except _ReferenceDivergedError:
            if config == lowest_lr_config:
                raise
        return _run_verification(setup, lowest_lr_config, lowest_lr_config)


def _run_verification(setup: Setup, config: Params, unverified_config: Params) -> Dependencies:
    with (
        open_job_context(setup.code) as loaded_idea,
        closing(_ReferenceRun(loaded_idea.copy_unloaded(), setup, config)) as reference_run,
    ):
        replica_specs = [
            (unverified_config, REFERENCE_SEED - 1),
            (config, REFERENCE_SEED),
            (unverified_config, REFERENCE_SEED - 2),
        ]
        if setup.stacking and setup.stacking.width == 1:  # every stack has a single replica
            replica_specs.pop()
        stacked_training = _VerifiedTraining(reference_run, loaded_idea, setup, replica_specs)
        stacked_training.run()
        stacked_training.verify_final_result()
        return get_job_dependencies(loaded_idea)


class _ReferenceRun(Training):
    """An eager training that captures intermediate values, and is independent of the JIT."""

    def __init__(self, loaded_idea: LoadedIdea, setup: Setup, config: Params) -> None:
        self.sandbox = loaded_idea.sandbox
        with self.sandbox.activate_imports():
            replica = loaded_idea.load().create_instance(setup.code.arm, config, REFERENCE_SEED)
        super().__init__(replica, torch.device(setup.device), setup.scoring_chunk_size)
        self.gradients: list[Tensor | None] = []
        self.buffers: list[Tensor] = []
        self.prediction: Nested = None
        self._after_backward_hook = self.idea.after_backward
        vars(self.idea)["after_backward"] = self._capture_gradients
        self._random_stream, self._step_iterator = (
            ResumableStream(REFERENCE_SEED, "witness"),
            self.run_steps(),
        )

    def advance_step(self) -> Tensor | None:
        """Run to the end of the next step or epoch."""
        with self.sandbox.activate_imports(), self._random_stream:
            loss = next(self._step_iterator)
            self.random_state = torch.get_rng_state()
        return loss

    def close(self) -> None:
        with self._random_stream:
            self._step_iterator.close()

    def predict(self, examples: Batch) -> Nested:
        self.prediction = super().predict(examples)
        return self.prediction

    def _capture_gradients(self, model: Any, config: Any) -> None:
        self.gradients = [
            None if weight.grad is None else weight.grad.clone() for weight in model.parameters()
        ]
        self.buffers = [tensor.detach().clone() for tensor in list_untrained_tensors(model)]
        self._after_backward_hook(model, config)


class _VerifiedTraining(StackedTraining):
    """A stacked training that is compared with the reference run at each stage."""

    def __init__(self, reference_run: _ReferenceRun, *args: Any) -> None:
        super().__init__(*args)
        self._reference_run, self._verified_training = (
            reference_run,
            self.trainings[VERIFIED_REPLICA_INDEX],
        )
        self._perturbation_generator = create_generator(REFERENCE_SEED, "nudges")
        self._large_perturbation_budget = math.ceil(
            LARGE_PERTURBATION_FRACTION * reference_run.replica.steps
        )
        # Views of the stack's buffers, shared with the model. A replay reads only these views.
        self._weights = [
            view[VERIFIED_REPLICA_INDEX] for view in self.stack.split_views(self.stack.weights)
        ]
        self._buffers = [
            stacked_buffer[VERIFIED_REPLICA_INDEX] for stacked_buffer in self.stack.buffers
        ]
        self._gradients = [view[VERIFIED_REPLICA_INDEX] for view in self.stack.gradient_views]
        self._requires_grad = [
            weight.requires_grad for weight in self._verified_training.model.parameters()
        ]

    def backward(self, row_indices: Tensor) -> Tensor:
        reference_run, run_pass = self._reference_run, super().backward
        loss = reference_run.advance_step()
        self._require_match(loss is not None, "the length of an epoch")
        assert loss is not None
        expected_has_gradient = [gradient is not None for gradient in reference_run.gradients]
        gradients = [
            gradient
            for gradient, requires_grad in zip(
                reference_run.gradients, self._requires_grad, strict=True
            )
            if requires_grad
        ]
        dense_gradients = [
            torch.zeros_like(view) if gradient is None else gradient
            for gradient, view in zip(gradients, self._gradients, strict=True)
        ]
        if not (
            loss + torch.cat([gradient.flatten() for gradient in dense_gradients]).norm()
        ).isfinite():
            raise _ReferenceDivergedError(
                f"the reference run diverged at step {reference_run.step}, "
                "so it cannot verify the JIT"
            )
        expected_tensors = {
            "the loss": [loss],
            "the gradient": dense_gradients,
            "a buffer": reference_run.buffers,
        }
        losses = self._run_and_verify_pass(
            lambda: run_pass(row_indices),
            lambda output: [[output[VERIFIED_REPLICA_INDEX]], self._gradients, self._buffers],
            expected_tensors,
        )
        has_gradient_flags = iter(self.stack.has_gradient)
        self._require_match(
            expected_has_gradient
            == [
                requires_grad and next(has_gradient_flags) for requires_grad in self._requires_grad
            ],
            "which parameters have gradients",
        )
        self._require_match(
            torch.equal(
                self.noise_generators[VERIFIED_REPLICA_INDEX].get_state(),
                reference_run.random_state,
            ),
            "the RNG state",
        )
        _copy_tensors(self._gradients, dense_gradients)
        _copy_tensors(self._buffers, reference_run.buffers)
        return losses

    def update_weights(self) -> None:
        initial_weights = [weight.clone() for weight in self._weights]
        with forbid_value_reads() if self.has_hooks else nullcontext():
            super().update_weights()
        model = self._reference_run.model
        weights = [
            weight
            for weight, requires_grad in zip(model.parameters(), self._requires_grad, strict=True)
            if requires_grad
        ]
        buffers = list_untrained_tensors(model)
        self._require_match(
            compute_discrepancy(
                self._weights, weights, initial_tensors=initial_weights
            ).is_within_tolerance,
            "the update",
        )
        self._require_match(
            compute_discrepancy(self._buffers, buffers).is_within_tolerance, "a buffer"
        )
        _copy_tensors([*self._weights, *self._buffers], [*weights, *buffers])

    def end_step(self) -> None:
        with forbid_value_reads():
            super().end_step()

    def end_epoch(self, losses: list[Tensor]) -> None:
        self._reference_run.prediction = None
        self._require_match(self._reference_run.advance_step() is None, "the length of an epoch")
        super().end_epoch(losses)
        self._require_match(
            self._reference_run.is_finished == self.first_training.is_finished,
            "the stopping condition",
        )

    def predict_validation(self) -> Tensor:
        expected_tensors = {
            "the prediction": [self._reference_run.prediction.to(self.stack.device)]
        }
        return self._run_and_verify_pass(
            super().predict_validation,
            lambda output: [[output[VERIFIED_REPLICA_INDEX]]],
            expected_tensors,
        )

    def verify_final_result(self) -> None:
        """Compare the final scores and weights with those of the reference run.

        `finish` and the final evaluation are eager in both trainings, but may read state that a
        replay never set.
        """
        with self._reference_run.sandbox.activate_imports():
            expected_result = self._reference_run.compute_result("tune")
        actual_result = self._verified_training.compute_result("tune")
        self._require_match(
            compute_discrepancy(
                _extract_tensors(actual_result), _extract_tensors(expected_result)
            ).is_within_tolerance,
            "the finished model",
        )

    def _run_and_verify_pass(
        self,
        run_pass: Callable[[], Tensor],
        select_tensors: Callable[[Tensor], Sequence[Sequence[Tensor]]],
        expected_tensors: Mapping[str, Sequence[Tensor]],
    ) -> Tensor:
        """Return the output of `run_pass`, or raise if the output differs from `expected_tensors`.

        Rounding error has no fixed bound: it can invert the sign of a ReLU's input, and dominates
        a gradient that is zero in theory. So the tolerance is widened by the sensitivity of the
        pass to weight perturbations.
        """
        restore_snapshot = self._take_snapshot()
        output = run_pass()
        discrepancies = list(
            map(compute_discrepancy, select_tensors(output), expected_tensors.values())
        )
        if all(discrepancy.is_within_tolerance for discrepancy in discrepancies):
            return output
        unperturbed_tensors = [
            [tensor.clone() for tensor in tensor_group] for tensor_group in select_tensors(output)
        ]
        for perturbation_factors in self._generate_perturbations():
            restore_snapshot()
            self.stack.weights[VERIFIED_REPLICA_INDEX].mul_(perturbation_factors)
            noise_discrepancies = map(
                compute_discrepancy, select_tensors(run_pass()), unperturbed_tensors
            )
            discrepancies = [
                discrepancy.widen_tolerances(noise_discrepancy)
                for discrepancy, noise_discrepancy in zip(
                    discrepancies, noise_discrepancies, strict=True
                )
            ]
            if all(discrepancy.is_within_tolerance for discrepancy in discrepancies):
                break
        for quantity_name, discrepancy in zip(expected_tensors, discrepancies, strict=True):
            self._require_match(discrepancy.is_within_tolerance, quantity_name)
        restore_snapshot()
        return run_pass()

    def _generate_perturbations(self) -> Iterator[Tensor]:
        """Yield the factors 1 ± `perturbation`, as only one reverts a ReLU input's sign change."""
        weight_row = self.stack.weights[VERIFIED_REPLICA_INDEX]
        for perturbation_scale in (SMALL_PERTURBATION, LARGE_PERTURBATION):
            if perturbation_scale == LARGE_PERTURBATION:
                self._large_perturbation_budget -= 1
                if self._large_perturbation_budget < 0:
                    return
            for _ in range(PERTURBATION_ATTEMPT_COUNT):
                perturbation = perturbation_scale * torch.randn(
                    len(weight_row), generator=self._perturbation_generator
                ).to(weight_row)
                yield from (1 + perturbation, 1 - perturbation)

    def _take_snapshot(self) -> Callable[[], None]:
        """Copy the weights, buffers and RNG states, and return a function that restores them."""
        tensors = [self.stack.weights, *self.stack.buffers]
        saved_tensors = [tensor.clone() for tensor in tensors]
        rng_states = [generator.get_state() for generator in self.noise_generators]

        def restore_snapshot() -> None:
            _copy_tensors(tensors, saved_tensors)
            for generator, rng_state in zip(self.noise_generators, rng_states, strict=True):
                generator.set_state(rng_state)

        return restore_snapshot

    def _require_match(self, is_match: bool, quantity_name: str) -> None:
        if not is_match:
            step = self._reference_run.step
            raise JitUnsupportedError(
                f"at step {step}, a stack differed from the eager loop in {quantity_name}"
            )


def _extract_tensors(training_result: Result) -> list[Tensor]:
    weights = load(training_result.files[WEIGHTS_FILE_NAME])
    return [
        *map(torch.tensor, training_result.scores.values()),
        *(weights[weight_name] for weight_name in sorted(weights)),
    ]


@torch.no_grad()
def _copy_tensors(target_tensors: Sequence[Tensor], source_tensors: Sequence[Tensor]) -> None:
    for target_tensor, source_tensor in zip(target_tensors, source_tensors, strict=True):
        target_tensor.copy_(source_tensor)
