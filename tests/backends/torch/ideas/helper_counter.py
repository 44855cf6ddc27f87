import _ramp
import torch.nn.functional as F

from stagebench import Idea


class HelperCounterIdea(Idea):
    track = "digits"

    def build(self, task, config):
        _ramp.reset_step()
        return super().build(task, config)

    def loss(self, model, batch, config):
        logits = model(batch.inputs)
        return (
            F.cross_entropy(logits, batch.targets)
            + _ramp.advance_ramp() * 0.1 * logits.square().mean()
        )
