"""The elementwise part of one recurrent step, forward and backward.

Tensors are [replicas, features, examples], so that each gate is contiguous per replica. A cell's
state is `(h,)`, or `(h, c)` for an LSTM.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor, tanh

State = Sequence[Tensor]


def backpropagate_tanh(gradient: Tensor, output: Tensor, out: Tensor) -> Tensor:
    """Write gradient · (1 − output²) to `out`, and return `out`."""
    return torch.ops.aten.tanh_backward.grad_input(gradient, output, grad_input=out)


def backpropagate_sigmoid(gradient: Tensor, output: Tensor, out: Tensor) -> Tensor:
    """Write gradient · output · (1 − output) to `out`, and return `out`."""
    return torch.ops.aten.sigmoid_backward.grad_input(gradient, output, grad_input=out)


class Cell(ABC):
    """The gate computation of one recurrent architecture."""

    state_count = 1

    def fuse_weights(self, w_ih: Tensor, w_hh: Tensor, b_ih: Tensor, b_hh: Tensor) -> list[Tensor]:
        """Return the matrices that map the last rows of [h; x; 1] to the gate pre-activations."""
        return [torch.cat([w_hh, w_ih, b_ih + b_hh], dim=2)]

    @abstractmethod
    def compute_next_state(self, gates: Tensor, state: State) -> State:
        """Return the next state, using operations that autograd can differentiate twice."""

    @abstractmethod
    def forward(self, gates: Tensor, state: State, next_state: State) -> None:
        """Write `next_state`, and store in `gates` the activations that `backward` needs."""

    @abstractmethod
    def backward(
        self, gates: Tensor, state: State, next_state: State, d_next_state: State, d_gates: Tensor
    ) -> Sequence[Tensor | None]:
        """Write `d_gates`, and return the gradient of `state` on paths that bypass the weights."""


class Gru(Cell):
    """A GRU cell. Its gates are reset, update, and the candidate's terms from h and from x."""

    def fuse_weights(self, w_ih: Tensor, w_hh: Tensor, b_ih: Tensor, b_hh: Tensor) -> list[Tensor]:
        hidden_size = w_hh.shape[2]
        gate_weights, candidate_weights = torch.cat([w_ih, b_ih], dim=2).split(
            [2 * hidden_size, hidden_size], dim=1
        )
        input_projection = torch.cat([gate_weights, torch.zeros_like(candidate_weights)], dim=1)
        weight, bias = input_projection.split([w_ih.shape[2], 1], dim=2)
        return [torch.cat([w_hh, weight, bias + b_hh], dim=2), candidate_weights]

    def compute_next_state(self, gates: Tensor, state: State) -> State:
        reset_gate, update_gate, hidden_term, input_term = gates.chunk(4, dim=1)
        return (
            torch.lerp(
                (input_term + reset_gate.sigmoid() * hidden_term).tanh(),
                state[0],
                update_gate.sigmoid(),
            ),
        )

    def forward(self, gates: Tensor, state: State, next_state: State) -> None:
        gates[:, : gates.shape[1] // 2].sigmoid_()
        reset_gate, update_gate, hidden_term, candidate = gates.chunk(4, dim=1)
        tanh(candidate.addcmul_(reset_gate, hidden_term), out=candidate)
        torch.lerp(candidate, state[0], update_gate, out=next_state[0])

    def backward(
        self, gates: Tensor, state: State, next_state: State, d_next_state: State, d_gates: Tensor
    ) -> Sequence[Tensor | None]:
        reset_gate, update_gate, hidden_term, candidate = gates.chunk(4, dim=1)
        d_reset_gate, d_update_gate, d_hidden_term, d_candidate = d_gates.chunk(4, dim=1)
        d_bypass = d_next_state[0] * update_gate
        torch.sub(d_next_state[0], d_bypass, out=d_candidate)
        # next_state − candidate = update_gate · (state − candidate), and `d_candidate` already
        # includes the factor (1 − update_gate).
        torch.sub(next_state[0], candidate, out=d_update_gate).mul_(d_candidate)
        backpropagate_tanh(d_candidate, candidate, out=d_candidate)
        torch.mul(d_candidate, reset_gate, out=d_hidden_term)
        torch.mul(d_hidden_term, hidden_term, out=d_reset_gate).addcmul_(
            d_reset_gate, reset_gate, value=-1
        )
        return (d_bypass,)


class Lstm(Cell):
    """An LSTM cell. Its gates are in torch's order: input, forget, candidate, output."""

    state_count = 2

    def compute_next_state(self, gates: Tensor, state: State) -> State:
        input_gate, forget_gate, candidate, output_gate = gates.chunk(4, dim=1)
        cell_state = forget_gate.sigmoid() * state[1] + input_gate.sigmoid() * candidate.tanh()
        return output_gate.sigmoid() * cell_state.tanh(), cell_state

    def forward(self, gates: Tensor, state: State, next_state: State) -> None:
        gates[:, : gates.shape[1] // 2].sigmoid_()
        input_gate, forget_gate, candidate, output_gate = gates.chunk(4, dim=1)
        torch.mul(forget_gate, state[1], out=next_state[1]).addcmul_(
            input_gate, tanh(candidate, out=candidate)
        )
        tanh(next_state[1], out=next_state[0]).mul_(output_gate.sigmoid_())

    def backward(
        self, gates: Tensor, state: State, next_state: State, d_next_state: State, d_gates: Tensor
    ) -> Sequence[Tensor | None]:
        input_gate, forget_gate, candidate, output_gate = gates.chunk(4, dim=1)
        d_input_gate, d_forget_gate, d_candidate, d_output_gate = d_gates.chunk(4, dim=1)
        tanh_cell_state = tanh(next_state[1], out=d_input_gate)
        backpropagate_sigmoid(
            torch.mul(d_next_state[0], tanh_cell_state, out=d_output_gate),
            output_gate,
            out=d_output_gate,
        )
        d_cell_state = d_next_state[0] * output_gate
        backpropagate_tanh(d_cell_state, tanh_cell_state, out=d_cell_state).add_(d_next_state[1])
        backpropagate_sigmoid(
            torch.mul(d_cell_state, candidate, out=d_input_gate), input_gate, out=d_input_gate
        )
        backpropagate_sigmoid(
            torch.mul(d_cell_state, state[1], out=d_forget_gate), forget_gate, out=d_forget_gate
        )
        backpropagate_tanh(
            torch.mul(d_cell_state, input_gate, out=d_candidate), candidate, out=d_candidate
        )
        return None, d_cell_state.mul_(forget_gate)


class TanhRnn(Cell):
    def compute_next_state(self, gates: Tensor, state: State) -> State:
        return (gates.tanh(),)

    def forward(self, gates: Tensor, state: State, next_state: State) -> None:
        tanh(gates, out=next_state[0])

    def backward(
        self, gates: Tensor, state: State, next_state: State, d_next_state: State, d_gates: Tensor
    ) -> Sequence[Tensor | None]:
        backpropagate_tanh(d_next_state[0], next_state[0], out=d_gates)
        return (None,)


class ReluRnn(Cell):
    def compute_next_state(self, gates: Tensor, state: State) -> State:
        return (gates.relu(),)

    def forward(self, gates: Tensor, state: State, next_state: State) -> None:
        torch.clamp(gates, min=0, out=next_state[0])

    def backward(
        self, gates: Tensor, state: State, next_state: State, d_next_state: State, d_gates: Tensor
    ) -> Sequence[Tensor | None]:
        torch.sign(next_state[0], out=d_gates).mul_(d_next_state[0])
        return (None,)
