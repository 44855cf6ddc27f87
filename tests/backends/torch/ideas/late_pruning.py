"""Apply torch's pruning, which replaces a parameter with a new parameter and a mask."""

from torch.nn.utils import prune

from stagebench import Idea


class LatePruning(Idea):
    track = "digits"

    def after_backward(self, model, config):
        if config.step == 30:
            prune.l1_unstructured(model[0], "weight", 0.5)
