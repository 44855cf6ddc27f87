from torch import nn

from stagebench import Idea


class BatchStatsEvalIdea(Idea):
    track = "digits"

    def build(self, task, config):
        model = super().build(task, config)
        model[0] = nn.Linear(64, 64, bias=False)
        return model.insert(1, nn.BatchNorm1d(64, track_running_stats=False))
