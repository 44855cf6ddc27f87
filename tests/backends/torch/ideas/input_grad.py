import torch
import torch.nn.functional as F

from stagebench import Idea


class InputGradIdea(Idea):
    """Free adversarial training: reuse the input's gradient from the same backward pass."""

    track = "digits"

    def build(self, task, config):
        self.delta = torch.zeros(64, requires_grad=True)
        return super().build(task, config)

    def loss(self, model, batch, config):
        return F.cross_entropy(model(batch.inputs + self.delta), batch.targets)

    def after_backward(self, model, config):
        self.delta.data = (self.delta.data + 0.05 * self.delta.grad.sign()).clamp(-0.2, 0.2)
        self.delta.grad = None
