"""A parametrization that stores its power-iteration state in buffers."""

from torch.nn.utils import parametrizations

from stagebench import Idea


class SpectralNorm(Idea):
    track = "digits"

    def build(self, task, config):
        model = super().build(task, config)
        parametrizations.spectral_norm(model[2])
        return model
