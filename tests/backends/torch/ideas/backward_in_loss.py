import torch.nn.functional as F

from stagebench import Idea


class BackwardInLossIdea(Idea):
    """FGSM: the unperturbed backward pass computes `x.grad` and half of the weight gradient."""

    track = "digits"

    def loss(self, model, batch, config):
        x = batch.inputs.clone().requires_grad_()
        (0.5 * F.cross_entropy(model(x), batch.targets)).backward()
        adversarial_inputs = (x + 0.2 * x.grad.sign()).detach()
        return 0.5 * F.cross_entropy(model(adversarial_inputs), batch.targets)
