"""Replace the MLP with a CNN. A positive control, unless the positions are shuffled."""

from torch import nn

from stagebench import Config, Idea, Task

CHANNEL_COUNT = 25


class ConvNet(Idea):
    track = "mnist1d"
    fits = ("mnist1d", "mnist1d_shuffled")

    def build(self, task: Task, config: Config) -> nn.Module:
        layers: list[nn.Module] = [nn.Unflatten(1, (1, -1))]
        for in_channels, kernel_size in ((1, 5), (CHANNEL_COUNT, 3), (CHANNEL_COUNT, 3)):
            layers += [
                nn.Conv1d(in_channels, CHANNEL_COUNT, kernel_size, stride=2, padding=1),
                nn.ReLU(),
            ]
        return nn.Sequential(*layers, nn.Flatten(), nn.Linear(5 * CHANNEL_COUNT, 10))
