import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from stagebench import Idea


class CheckpointReentrantIdea(Idea):
    track = "digits"

    def loss(self, model, batch, config):
        hidden_state = checkpoint(model[1:4], model[0](batch.inputs), use_reentrant=True)
        return F.cross_entropy(model[4](hidden_state), batch.targets)
