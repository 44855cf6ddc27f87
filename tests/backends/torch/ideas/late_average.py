"""Average the weights from step 40 on, and load the average in `finish`."""

import torch

from stagebench import Idea


class LateAverage(Idea):
    track = "digits"

    def after_backward(self, model, config):
        if config.step == 40:
            self.averaged_model = torch.optim.swa_utils.AveragedModel(model)
        if config.step >= 40:
            self.averaged_model.update_parameters(model)

    def finish(self, model, task, config):
        model.load_state_dict(self.averaged_model.module.state_dict())
