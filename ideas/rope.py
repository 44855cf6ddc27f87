"""Rotate queries and keys by their position, instead of using learned position embeddings."""

import torch
from torch import Tensor, nn

from stagebench import Config, Idea, Task, extend
from stagebench.models.gpt import Attention


class RotaryAttention(Attention):
    cos: Tensor
    sin: Tensor

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return super().attend(self.apply_rotation(query), self.apply_rotation(key), value)

    def apply_rotation(self, x: Tensor) -> Tensor:
        x1, x2 = x.chunk(2, dim=-1)
        cos, sin = self.cos[: x.shape[-2]], self.sin[: x.shape[-2]]
        return torch.cat([x1 * cos - x2 * sin, x1 * sin + x2 * cos], dim=-1)


class Rope(Idea):
    track = "text"
    fits = ("text",)

    def build(self, task: Task, config: Config) -> nn.Module:
        model = super().build(task, config)
        model.positions = None
        for attention in (block.attention for block in model.blocks):
            frequencies = 10_000 ** -(
                torch.arange(0, attention.head_width, 2) / attention.head_width
            )
            angles = torch.outer(torch.arange(model.context), frequencies)
            extend(
                attention, RotaryAttention, cos=nn.Buffer(angles.cos()), sin=nn.Buffer(angles.sin())
            )
        return model
