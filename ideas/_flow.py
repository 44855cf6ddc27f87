"""RealNVP's affine couplings in two dimensions, conditioned on a context vector."""

import copy

import torch
from torch import Tensor, nn

from stagebench import Claim

CLAIMS = (
    Claim("reconstruction_max_abs", at_most=1e-5),
    Claim("observed_jacobian_logdet_abs_error", at_most=1e-5),
    Claim("jacobian_sign", at_least=1),
)


class Coupling(nn.Module):
    """An affine coupling y = x · exp(tanh s) + t, with s, t functions of x_fixed and context."""

    def __init__(self, context_size: int, width: int) -> None:
        super().__init__()
        self.inner = nn.Linear(1 + context_size, width)
        self.outer = nn.Linear(width, 2)
        # Initialize the coupling to the identity map.
        nn.init.zeros_(self.outer.weight)
        nn.init.zeros_(self.outer.bias)

    def forward(self, x_fixed: Tensor, context: Tensor) -> tuple[Tensor, Tensor]:
        hidden_activations = self.inner(torch.cat([x_fixed, context], dim=-1)).relu()
        scale, shift = self.outer(hidden_activations).chunk(2, dim=-1)
        return scale.tanh(), shift


class Flow(nn.Module):
    """Couplings that alternate between two coordinates. Both directions return log det dy/dz."""

    def __init__(self, depth: int, context_size: int, width: int = 32) -> None:
        super().__init__()
        if depth < 0:
            raise ValueError(f"coupling depth must be >= 0, got {depth}")
        self.couplings = nn.ModuleList(Coupling(context_size, width) for _ in range(depth))

    def forward(self, z: Tensor, context: Tensor) -> tuple[Tensor, Tensor]:
        y = list(z.chunk(2, dim=-1))
        log_det = torch.zeros_like(y[0])
        for k, coupling in enumerate(self.couplings):
            log_scale, shift = coupling(y[k % 2], context)
            y[1 - k % 2] = y[1 - k % 2] * log_scale.exp() + shift
            log_det = log_det + log_scale
        return torch.cat(y, dim=-1), log_det.squeeze(-1)

    def inverse(self, y: Tensor, context: Tensor) -> tuple[Tensor, Tensor]:
        z = list(y.chunk(2, dim=-1))
        log_det = torch.zeros_like(z[0])
        for k, coupling in reversed(list(enumerate(self.couplings))):
            log_scale, shift = coupling(z[k % 2], context)
            z[1 - k % 2] = (z[1 - k % 2] - shift) * (-log_scale).exp()
            log_det = log_det + log_scale
        return torch.cat(z, dim=-1), log_det.squeeze(-1)


def measure_flow_errors(flow: Flow, z: Tensor, context: Tensor) -> dict[str, Tensor]:
    """Return the errors of the inverse and the log-determinant against `flow` and autograd."""
    flow = copy.deepcopy(flow).double()
    context = context.detach().double()
    with torch.enable_grad():
        z = z.detach().double().requires_grad_()
        y, log_det = flow(z, context)
        jacobian_rows = [
            torch.autograd.grad(y_i.sum(), z, retain_graph=True)[0] for y_i in y.unbind(-1)
        ]
    sign, autograd_log_det = torch.linalg.slogdet(torch.stack(jacobian_rows, dim=1))
    return {
        "reconstruction_max_abs": (flow.inverse(y, context)[0] - z).abs().max(),
        "observed_jacobian_logdet_abs_error": (log_det - autograd_log_det).abs().max(),
        "jacobian_sign": sign.min(),
        "observed_mean_abs_logdet": log_det.abs().mean(),
    }


def check_flow() -> dict[str, Tensor]:
    """Return the inverse and log-determinant errors of a flow with random nonzero weights."""
    flow = Flow(depth=4, context_size=3)
    for parameter in flow.parameters():
        nn.init.normal_(parameter, std=0.3)
    errors = measure_flow_errors(flow, torch.randn(64, 2), torch.randn(64, 3))
    return {
        "inverse": errors["reconstruction_max_abs"],
        "log_determinant": errors["observed_jacobian_logdet_abs_error"],
    }
