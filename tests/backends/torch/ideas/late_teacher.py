import copy

import torch
import torch.nn.functional as F

from stagebench import Idea


class LateTeacherIdea(Idea):
    """Snapshot distillation: from step 24 on, learn also from a frozen copy."""

    track = "digits"
    teacher = None

    def build(self, task, config):
        model = super().build(task, config)
        model.register_buffer("step", torch.tensor(0))
        return model

    def after_backward(self, model, config):
        model.step += 1
        if model.step == 24:
            self.teacher = copy.deepcopy(model).requires_grad_(False)

    def loss(self, model, batch, config):
        logits = model(batch.inputs)
        loss = F.cross_entropy(logits, batch.targets)
        if self.teacher is not None:
            loss = loss + F.cross_entropy(logits, self.teacher(batch.inputs).softmax(-1))
        return loss
