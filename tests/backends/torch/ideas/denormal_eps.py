import torch.nn.functional as F

from stagebench import Idea


class DenormalEpsIdea(Idea):
    """AllenNLP's masked_log_softmax, with an entropy bonus."""

    track = "digits"

    def loss(self, model, batch, config):
        logits = model(batch.inputs)
        mask = 1 - F.one_hot(batch.targets, 10).float()
        log_probs = (logits + (mask + 1e-45).log()).log_softmax(-1)
        return (
            F.cross_entropy(logits, batch.targets)
            + 0.1 * (log_probs.exp() * log_probs).sum(-1).mean()
        )
