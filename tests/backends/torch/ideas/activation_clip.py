"""Clip an activation's gradient with a tensor hook whose threshold is rarely reached."""

import torch.nn.functional as F

from stagebench import Idea


class ActivationClip(Idea):
    track = "digits"

    def loss(self, model, batch, config):
        hidden_state = model[:2](batch.inputs)
        if hidden_state.requires_grad:
            hidden_state.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
        return F.cross_entropy(model[2:](hidden_state), batch.targets)
