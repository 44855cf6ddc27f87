import torch

from stagebench import Idea


class RedoIdea(Idea):
    """ReDo: every 20 steps, reinitialize the dormant units."""

    track = "digits"

    def build(self, task, config):
        model = super().build(task, config)
        model.register_buffer("step", torch.tensor(0))
        self.activations = {}
        model[1].register_forward_hook(
            lambda module, inputs, output: self.activations.update({0: output.detach()})
        )
        return model

    @torch.no_grad()
    def after_backward(self, model, config):
        model.step += 1
        if model.step % 20 == 0:
            for layer_index, activation in self.activations.items():
                activity_score = activation.mean(0) / activation.mean()
                model[layer_index].weight[activity_score < 0.1] = 0.05
                model[layer_index + 2].weight[:, activity_score < 0.1] = 0
