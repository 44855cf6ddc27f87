"""Normalise each head's queries and keys, so that the attention logits cannot diverge."""

from torch import Tensor, nn

from stagebench import Config, Idea, Task, extend
from stagebench.models.gpt import Attention


class NormalizedAttention(Attention):
    query_norm: nn.Module
    key_norm: nn.Module

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return super().attend(self.query_norm(query), self.key_norm(key), value)


class QKNorm(Idea):
    track = "text"
    fits = ("text",)

    def build(self, task: Task, config: Config) -> nn.Module:
        model = super().build(task, config)
        for attention in (block.attention for block in model.blocks):
            query_norm, key_norm = (nn.RMSNorm(attention.head_width) for _ in range(2))
            extend(attention, NormalizedAttention, query_norm=query_norm, key_norm=key_norm)
        return model
