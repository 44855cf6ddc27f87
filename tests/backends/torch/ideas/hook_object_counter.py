import torch.nn.functional as F

from stagebench import Idea


class Warmup:
    def __init__(self):
        self.step = 0

    def __call__(self, module, args, output):
        self.step += module.training
        return F.dropout(output, min(0.5, self.step / 60), module.training)


class HookObjectCounterIdea(Idea):
    track = "digits"

    def build(self, task, config):
        model = super().build(task, config)
        model[1].register_forward_hook(Warmup())
        return model
