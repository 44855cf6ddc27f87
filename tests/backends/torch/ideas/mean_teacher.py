"""A teacher outside the model, updated by a hook as a moving average of the student."""

import copy

import torch
import torch.nn.functional as F

from stagebench import Idea


class MeanTeacher(Idea):
    track = "digits"

    def build(self, task, config):
        model = super().build(task, config)
        self.teacher = copy.deepcopy(model).requires_grad_(False)
        return model

    def loss(self, model, batch, config):
        logits = model(batch.inputs)
        return F.cross_entropy(logits, batch.targets) + F.mse_loss(
            logits, self.teacher(batch.inputs)
        )

    @torch.no_grad()
    def after_backward(self, model, config):
        for teacher_weight, student_weight in zip(
            self.teacher.parameters(), model.parameters(), strict=True
        ):
            teacher_weight.lerp_(student_weight, 0.1)
