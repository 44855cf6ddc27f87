"""Regularize a small recurrent ReLU layer to be positive, and observable from two units."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from _relu import (
    CLAIMS,
    OBSERVED_UNIT_COUNT,
    UNIT_COUNT,
    check_shift,
    compute_observability_matrix,
    compute_positivity_loss,
    measure_affine_regime,
)
from stagebench import Batch, Claim, Config, Idea, Task, extend, outputs_of
from stagebench.models.rollout import RolloutGRU


class RecurrentHead(RolloutGRU):
    """A recurrent ReLU head. The hidden state is [e, a]: GRU state e, and a = As + We + b."""

    recurrence: nn.Linear
    drive: nn.Linear

    def observe(self, steps: Tensor, hidden_state: Tensor | None = None) -> Tensor:
        if hidden_state is None:
            gru_state = super().observe(steps)
            return torch.cat([gru_state, self.drive(gru_state)], dim=-1)
        gru_state, preactivation = hidden_state.split([self.width, UNIT_COUNT], dim=-1)
        gru_state = super().observe(steps, gru_state)
        return torch.cat(
            [gru_state, self.recurrence(preactivation.relu()) + self.drive(gru_state)], dim=-1
        )

    def predict(self, hidden_state: Tensor, state: Tensor) -> Tensor:
        return super().predict(
            hidden_state[:, -UNIT_COUNT : OBSERVED_UNIT_COUNT - UNIT_COUNT].relu(), state
        )

    def analyze_rollout(self, hidden_states: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Return all pre-activations of a rollout, and each example's observability matrix."""
        preactivations = [hidden_state[:, -UNIT_COUNT:] for hidden_state in hidden_states]
        return torch.cat(preactivations), compute_observability_matrix(
            self.recurrence.weight, preactivations[1:]
        )


class WithRecurrentHead(Idea):
    def build(self, task: Task, config: Config) -> nn.Module:
        model = super().build(task, config)
        model.head = nn.Linear(OBSERVED_UNIT_COUNT, 2)
        recurrence = nn.Linear(UNIT_COUNT, UNIT_COUNT, bias=False)
        drive = nn.Linear(model.width, UNIT_COUNT)
        # With only two observed units, a single dead ReLU prevents learning.
        nn.init.ones_(drive.bias)
        return extend(model, RecurrentHead, recurrence=recurrence, drive=drive)


class ObservableReLU(WithRecurrentHead):
    baseline = WithRecurrentHead
    fits = ("dynamics", "dynamics_noisy")
    space = {"penalty": [0.01, 0.1, 1.0], "lambda_obs": [0.001, 0.01]}
    neutral = {"penalty": 0.0, "lambda_obs": 0.0}
    claims = (*CLAIMS, Claim("singular_value_ratio", at_least=0.01))

    def loss(self, model: RecurrentHead, batch: Batch, config: Config) -> Tensor:
        with outputs_of(model, "rollout") as rollouts:
            loss = super().loss(model, batch, config)
        preactivations, observability_matrix = model.analyze_rollout(rollouts[0].memories)
        gram_matrix = observability_matrix.mT @ observability_matrix + 1e-4 * torch.eye(
            UNIT_COUNT, device=preactivations.device
        )
        # Normalize by the trace, so that scaling up the weights does not reduce the loss.
        log_mean_eigenvalue = gram_matrix.diagonal(dim1=-2, dim2=-1).mean(-1).log()
        conditioning_loss = (
            log_mean_eigenvalue - torch.linalg.slogdet(gram_matrix)[1] / UNIT_COUNT
        ).mean()
        regularizer = (
            config.penalty * compute_positivity_loss(preactivations)
            + config.lambda_obs * conditioning_loss
        )
        return loss + regularizer

    def measure(self, model: RecurrentHead, batch: Batch, config: Config) -> Mapping[str, Tensor]:
        preactivations, observability_matrix = model.analyze_rollout(
            model.rollout(batch.inputs).memories
        )
        singular_values = torch.linalg.svdvals(observability_matrix)
        singular_value_ratio = (singular_values[:, -1] / singular_values[:, 0]).median()
        return measure_affine_regime(model, batch, preactivations) | {
            "singular_value_ratio": singular_value_ratio
        }

    def check(self) -> Mapping[str, Tensor]:
        return check_shift()
