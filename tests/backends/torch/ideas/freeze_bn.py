from torch import nn

from stagebench import Idea


class FreezeBnIdea(Idea):
    track = "digits"

    def build(self, task, config):
        return super().build(task, config).insert(1, nn.BatchNorm1d(config.hidden))

    def after_backward(self, model, config):
        if model[1].num_batches_tracked >= 24:
            model[1].eval()
