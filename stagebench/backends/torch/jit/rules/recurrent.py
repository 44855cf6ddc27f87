"""Rules for `nn.GRU`, `nn.LSTM`, `nn.RNN` and their cells, which `vmap` does not support."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from stagebench.backends.torch.jit.rules.batching import Batching, Rule
from stagebench.backends.torch.jit.rules.cells import Cell, Gru, Lstm, ReluRnn, TanhRnn
from stagebench.backends.torch.jit.rules.random_ops import apply_dropout
from stagebench.backends.torch.jit.rules.scan import Scan


def _run_recurrent_layers(
    cell: Cell,
    batching: Batching,
    inputs: Tensor,
    state: Any,
    weights: Sequence[Tensor],
    has_biases: bool,
    layer_count: int,
    dropout_p: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> Any:
    direction_count = 1 + bidirectional
    weights_per_scan = 4 if has_biases else 2
    if (
        not isinstance(has_biases, bool)
        or len(weights) != layer_count * direction_count * weights_per_scan
    ):
        return NotImplemented  # a packed sequence, or an LSTM with projections
    initial_states = [
        batching.to_raw(state_tensor).mT
        for state_tensor in (state if cell.state_count > 1 else [state])
    ]
    activations = batching.to_raw(inputs).permute((2, 0, 3, 1) if batch_first else (1, 0, 3, 2))
    final_states = []
    for layer_index in range(layer_count):
        if layer_index and training and dropout_p:
            dropout_output = apply_dropout(
                batching, batching.wrap_tensor(activations.permute(1, 0, 3, 2)), dropout_p
            )
            activations = batching.to_raw(dropout_output).permute(1, 0, 3, 2)
        direction_outputs = []
        for direction_index in range(direction_count):
            scan_index = layer_index * direction_count + direction_index
            fused_weights = _get_fused_weights(
                cell,
                batching,
                weights[scan_index * weights_per_scan : (scan_index + 1) * weights_per_scan],
            )
            initial_state = [
                state_tensor.squeeze(1)
                if state_tensor.shape[1] == 1
                else state_tensor[:, scan_index]
                for state_tensor in initial_states
            ]
            scan_inputs = activations.flip(0) if direction_index else activations
            hidden_states, *final_state = batching.call_outside_vmap(
                Scan.apply, cell, scan_inputs, *initial_state, *fused_weights
            )
            direction_outputs.append(hidden_states.flip(0) if direction_index else hidden_states)
            final_states.append(final_state)
        activations = torch.cat(direction_outputs, dim=2) if bidirectional else direction_outputs[0]
    output_states = [
        torch.stack(per_scan_states, dim=1)
        if len(per_scan_states) > 1
        else per_scan_states[0].unsqueeze(1)
        for per_scan_states in zip(*final_states, strict=True)
    ]
    output = activations.permute((1, 3, 0, 2) if batch_first else (1, 0, 3, 2))
    return batching.wrap_tensor(output), *(
        batching.wrap_tensor(output_state.mT) for output_state in output_states
    )


def _run_recurrent_cell(
    cell: Cell, batching: Batching, inputs: Tensor, state: Any, *weights: Tensor | None
) -> Any:
    initial_state = [
        batching.to_raw(state_tensor).mT
        for state_tensor in (state if cell.state_count > 1 else [state])
    ]
    fused_weights = _get_fused_weights(
        cell, batching, [weight for weight in weights if weight is not None]
    )
    scan_inputs = batching.to_raw(inputs).mT.unsqueeze(0)
    _, *final_state = batching.call_outside_vmap(
        Scan.apply, cell, scan_inputs, *initial_state, *fused_weights
    )
    output_states = tuple(batching.wrap_tensor(output_state.mT) for output_state in final_state)
    return output_states if cell.state_count > 1 else output_states[0]


def _get_fused_weights(cell: Cell, batching: Batching, weights: Sequence[Tensor]) -> list[Tensor]:
    """Return the fused weights, cached because a rollout calls the same layer many times."""
    cache_key = (torch.is_grad_enabled(), *map(id, weights))
    if cache_key not in batching.cache:
        w_ih, w_hh, *biases = (batching.to_raw(weight) for weight in weights)
        bias_columns = [bias.unsqueeze(2) for bias in biases] or [
            torch.zeros_like(w_hh[:, :, :1])
        ] * 2
        # Keep a reference to `weights`, so that the ids in `cache_key` are not reused.
        batching.cache[cache_key] = cell.fuse_weights(w_ih, w_hh, *bias_columns), weights
    return batching.cache[cache_key][0]


_CELLS = {"gru": Gru(), "lstm": Lstm(), "rnn_tanh": TanhRnn(), "rnn_relu": ReluRnn()}
RULES: dict[Callable[..., Any], Rule] = {
    getattr(torch, cell_name + name_suffix): partial(rule, cell)
    for cell_name, cell in _CELLS.items()
    for name_suffix, rule in (("", _run_recurrent_layers), ("_cell", _run_recurrent_cell))
}
