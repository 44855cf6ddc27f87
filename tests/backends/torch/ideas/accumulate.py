import torch

from stagebench import Idea


class AccumulatingAdam(torch.optim.Adam):
    step_count = 0

    def step(self, closure=None):
        self.step_count += 1
        if self.step_count % 4 == 0:
            super().step()

    def zero_grad(self, set_to_none=True):
        if self.step_count % 4 == 0:
            super().zero_grad(set_to_none)


class AccumulateIdea(Idea):
    track = "digits"

    def optimizer(self, model, config):
        return AccumulatingAdam(model.parameters(), lr=config.lr)
