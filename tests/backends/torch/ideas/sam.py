import torch

from stagebench import Idea


class SamIdea(Idea):
    track = "digits"

    def loss(self, model, batch, config):
        super().loss(model, batch, config).backward()
        gradient_norm = torch.stack(
            [parameter.grad.norm() for parameter in model.parameters()]
        ).norm()
        self.perturbations = [
            0.5 * parameter.grad / (gradient_norm + 1e-12) for parameter in model.parameters()
        ]
        with torch.no_grad():
            for parameter, perturbation in zip(model.parameters(), self.perturbations, strict=True):
                parameter.add_(perturbation)
        model.zero_grad()
        return super().loss(model, batch, config)

    def after_backward(self, model, config):
        with torch.no_grad():
            for parameter, perturbation in zip(model.parameters(), self.perturbations, strict=True):
                parameter.sub_(perturbation)
