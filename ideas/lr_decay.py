"""Replace the track's schedule with cosine annealing of the learning rate to zero."""

from typing import Any

import torch

from stagebench import Config, Idea


class LRDecay(Idea):
    def schedule(self, optimizer: Any, steps: int, config: Config) -> Any:
        return torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
