import torch.nn.functional as F

from stagebench import Idea


class ConfigMutationIdea(Idea):
    """Anneal `config.beta` in place, as scripts do with an argparse namespace."""

    track = "digits"
    space = {"beta": 0.1}

    def after_backward(self, model, config):
        config.beta *= 0.9

    def loss(self, model, batch, config):
        logits = model(batch.inputs)
        return F.cross_entropy(logits, batch.targets) + config.beta * logits.square().mean()
