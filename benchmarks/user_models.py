"""A user's track with one of several stock models, for `study.py`."""

from typing import Any

import torch
from torch import Tensor, nn

from stagebench import Config, Splits, Task, Track
from stagebench.models.mlp import mlp

SEQUENCE_LENGTH, FEATURE_COUNT = 16, 4


class Model(nn.Module):
    def __init__(self, architecture: str, hidden_size: int) -> None:
        super().__init__()
        self.architecture = architecture
        self.body: Any = {
            "mlp": lambda: mlp(SEQUENCE_LENGTH * FEATURE_COUNT, hidden_size, hidden_size),
            "lstm": lambda: nn.LSTM(FEATURE_COUNT, hidden_size, batch_first=True),
            "cnn": lambda: nn.Sequential(
                nn.Conv1d(FEATURE_COUNT, hidden_size, 3),
                nn.ReLU(),
                nn.Conv1d(hidden_size, hidden_size, 3),
                nn.ReLU(),
            ),
            "image": lambda: nn.Sequential(
                nn.Unflatten(1, (1, 8, 8)),
                *(nn.Conv2d(1, hidden_size, 3, padding=1), nn.BatchNorm2d(hidden_size), nn.ReLU()),
                nn.MaxPool2d(2),
                *(
                    nn.Conv2d(hidden_size, hidden_size, 3, padding=1),
                    nn.BatchNorm2d(hidden_size),
                    nn.ReLU(),
                ),
                *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.1)),
            ),
            "normed": lambda: nn.Sequential(
                *(
                    nn.Linear(SEQUENCE_LENGTH * FEATURE_COUNT, hidden_size),
                    nn.BatchNorm1d(hidden_size),
                    nn.ELU(),
                ),
                *(
                    nn.Dropout(0.1),
                    nn.Linear(hidden_size, hidden_size),
                    nn.LayerNorm(hidden_size),
                    nn.Softplus(),
                ),
            ),
            "attention": lambda: nn.Sequential(
                nn.Linear(FEATURE_COUNT, hidden_size),
                nn.TransformerEncoderLayer(
                    hidden_size, 2, 2 * hidden_size, dropout=0, batch_first=True
                ),
            ),
        }[architecture]()
        self.head = nn.Linear(hidden_size, 1)

    def forward(self, x: Tensor) -> Tensor:
        if self.architecture in ("mlp", "image", "normed"):
            return self.head(self.body(x.flatten(1)))
        if self.architecture == "lstm":
            return self.head(self.body(x)[1][0][0])
        return self.head(
            self.body(x.mT).mean(2) if self.architecture == "cnn" else self.body(x).mean(1)
        )


class Sequences(Track):
    space = {"kind": "mlp", "hidden": 16}

    def data(self, config: Config) -> Splits:
        x = torch.randn(1280, SEQUENCE_LENGTH, FEATURE_COUNT)
        return Splits.at_random((x, (x[:, :, 0] * x[:, :, 1]).mean(1)))

    def model(self, task: Task, config: Config) -> nn.Module:
        return Model(config.kind, config.hidden)
