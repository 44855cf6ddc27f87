from dataclasses import dataclass

import torch.nn.functional as F

from stagebench import Idea


@dataclass(slots=True)
class State:
    step: int = 0


class SlotsCounterIdea(Idea):
    track = "digits"

    def build(self, task, config):
        self.state = State()
        return super().build(task, config)

    def loss(self, model, batch, config):
        self.state.step += 1
        logits = model(batch.inputs)
        return (
            F.cross_entropy(logits, batch.targets)
            + (self.state.step > 12) * 0.1 * logits.square().mean()
        )
