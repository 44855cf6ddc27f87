"""Stop at the first epoch without improvement, and restore the best weights."""

import copy
import math

from stagebench import Idea


class EarlyStopping(Idea):
    track = "digits"
    best_accuracy = -math.inf

    def after_epoch(self, model, scores, config):
        if scores["accuracy"] <= self.best_accuracy:
            return True
        self.best_accuracy = scores["accuracy"]
        self.best_weights = copy.deepcopy(model.state_dict())
        return False

    def finish(self, model, task, config):
        model.load_state_dict(self.best_weights)
