"""One recurrent layer in one direction, over a whole stack, as a single autograd node."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stagebench.backends.torch.jit.rules.cells import Cell


class Scan(torch.autograd.Function):
    """A recurrent scan as an autograd function.

    `apply(cell, inputs, *state, *weights)` returns every step's h, then the final state.

    Inputs and outputs are [steps, replicas, features, examples]. Each step's h, x and a row of ones
    are concatenated, so that a step is one matrix product with no separate bias addition.
    """

    @staticmethod
    def forward(
        ctx: Any, cell: Cell, inputs: Tensor, *state_and_weights: Tensor
    ) -> tuple[Tensor, ...]:
        state = state_and_weights[: cell.state_count]
        weights = [weight.detach() for weight in state_and_weights[cell.state_count :]]
        step_count, replica_count, feature_count, example_count = inputs.shape
        hidden_size = state[0].shape[1]
        block_sizes = [weight.shape[1] for weight in weights]
        concatenated_inputs = inputs.new_empty(
            step_count + 1, replica_count, hidden_size + feature_count + 1, example_count
        )
        hidden_states, input_rows, bias_inputs = concatenated_inputs.split(
            [hidden_size, feature_count, 1], dim=2
        )
        input_rows[:-1] = inputs
        bias_inputs.fill_(1)
        state_sequences = [hidden_states, *(torch.empty_like(hidden_states) for _ in state[1:])]
        states = list(
            zip(*(state_sequence.unbind() for state_sequence in state_sequences), strict=True)
        )
        for initial_buffer, initial_value in zip(states[0], state, strict=True):
            initial_buffer.copy_(initial_value)
        # If no input requires a gradient, all steps reuse one cache-resident gate buffer.
        buffer_count = step_count if any(ctx.needs_input_grad) else 1
        gates = inputs.new_empty(
            buffer_count, replica_count, sum(block_sizes), example_count
        ).unbind() * (step_count // buffer_count)
        operands = [concatenated_inputs[:, :, -weight.shape[2] :].unbind() for weight in weights]
        for step_index in range(step_count):
            gate_blocks = gates[step_index].split_with_sizes(block_sizes, dim=1)
            for weight, operand, gate_block in zip(weights, operands, gate_blocks, strict=True):
                torch.bmm(weight, operand[step_index], out=gate_block)
            cell.forward(gates[step_index], states[step_index], states[step_index + 1])
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(inputs, *state_and_weights)
        ctx.intermediates = cell, weights, operands, gates, states
        return hidden_states[1:], *(final_value.detach() for final_value in states[-1])

    @staticmethod
    def backward(
        ctx: Any, d_hidden: Tensor | None, *d_final_state: Tensor | None
    ) -> tuple[Any, ...]:
        cell, weights, operands, gates, states = ctx.intermediates
        if torch.is_grad_enabled():
            return None, *_compute_differentiable_gradients(
                cell, ctx.saved_tensors, (d_hidden, *d_final_state)
            )
        inputs = ctx.saved_tensors[0]
        hidden_size = states[0][0].shape[1]
        d_state = [
            torch.zeros_like(state_tensor) if gradient is None else gradient
            for gradient, state_tensor in zip(d_final_state, states[-1], strict=True)
        ]
        d_inputs = inputs.new_empty(inputs.shape) if ctx.needs_input_grad[1] else None
        d_gates = torch.empty_like(gates[0])
        gate_blocks = d_gates.split_with_sizes([weight.shape[1] for weight in weights], dim=1)
        # `d_weights` are transposed in memory, to match the output layout of `baddbmm_`.
        d_weights = [weight.new_zeros(weight.mT.shape).mT for weight in weights]
        transposed_weights = (
            [weight[:, :, :-1].mT for weight in weights] if d_inputs is not None else []
        )
        transposed_weights = transposed_weights or [weights[0][:, :, :hidden_size].mT]
        for step_index in reversed(range(len(gates))):
            if d_hidden is not None:
                d_state[0] = d_state[0] + d_hidden[step_index]
            d_bypass, *d_other_states = cell.backward(
                gates[step_index], states[step_index], states[step_index + 1], d_state, d_gates
            )
            for d_weight, gate_block, operand in zip(d_weights, gate_blocks, operands, strict=True):
                d_weight.baddbmm_(gate_block, operand[step_index].mT)
            if step_index == 0 and not any(ctx.needs_input_grad[1 : 2 + cell.state_count]):
                return None, None, *[None] * cell.state_count, *d_weights
            d_concatenated, *d_input_terms = (
                torch.bmm(weight, gate_block)
                for weight, gate_block in zip(transposed_weights, gate_blocks, strict=False)
            )
            if d_inputs is not None:
                d_inputs[step_index] = sum(d_input_terms, d_concatenated[:, hidden_size:])
            d_previous_hidden = d_concatenated[:, :hidden_size]
            d_state = [
                d_previous_hidden if d_bypass is None else d_bypass.add_(d_previous_hidden),
                *d_other_states,
            ]
        return None, d_inputs, *d_state, *d_weights


def _compute_differentiable_gradients(
    cell: Cell, saved_tensors: Sequence[Tensor], d_outputs: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """Compute the backward pass with autograd, for a loss that contains a gradient."""
    # Alias `saved_tensors`, or gradients would also propagate through dependencies among them.
    saved_tensors = [tensor.view_as(tensor) for tensor in saved_tensors]
    inputs, weights = saved_tensors[0], saved_tensors[1 + cell.state_count :]
    state: Sequence[Tensor] = saved_tensors[1 : 1 + cell.state_count]
    hidden_states = []
    for step_input in inputs:
        concatenated_inputs = torch.cat(
            [state[0], step_input, torch.ones_like(step_input[:, :1])], dim=1
        )
        state = cell.compute_next_state(
            torch.cat(
                [weight @ concatenated_inputs[:, -weight.shape[2] :] for weight in weights], dim=1
            ),
            state,
        )
        hidden_states.append(state[0])
    outputs_with_gradients = zip((torch.stack(hidden_states), *state), d_outputs, strict=True)
    outputs, cotangents = zip(
        *(
            (output, gradient)
            for output, gradient in outputs_with_gradients
            if gradient is not None
        ),
        strict=True,
    )
    grad_inputs = [tensor for tensor in saved_tensors if tensor.requires_grad]
    gradients = iter(torch.autograd.grad(outputs, grad_inputs, cotangents, create_graph=True))
    return [next(gradients) if tensor.requires_grad else None for tensor in saved_tensors]
