import numpy as np
import torch
import torch.nn.functional as F

from stagebench import Idea


class MiddleOptionIdea(Idea):
    track = "digits"
    space = {"aug": ["dropout", "mixup", "noise"]}

    def loss(self, model, batch, config):
        x, y = batch
        if config.aug == "mixup":
            mixup_weight = np.random.beta(0.2, 0.2)
            permutation = torch.randperm(len(x))
            logits = model(mixup_weight * x + (1 - mixup_weight) * x[permutation])
            return mixup_weight * F.cross_entropy(logits, y) + (1 - mixup_weight) * F.cross_entropy(
                logits, y[permutation]
            )
        x = F.dropout(x, 0.1) if config.aug == "dropout" else x + 0.1 * torch.randn_like(x)
        return F.cross_entropy(model(x), y)
