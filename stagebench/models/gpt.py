"""`gpt_small`: a pre-norm transformer that predicts the next byte."""

import torch
from torch import Tensor, nn
from torch.nn import functional

BYTES = 256


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.head_width = heads, width // heads
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width, bias=False)

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Apply causal attention. Each argument is [examples, heads, positions, head_width]."""
        return functional.scaled_dot_product_attention(query, key, value, is_causal=True)

    def forward(self, x: Tensor) -> Tensor:
        projections = self.qkv(x).unflatten(-1, (3, self.heads, self.head_width)).unbind(2)
        attention_output = self.attend(*(projection.transpose(1, 2) for projection in projections))
        return self.out(attention_output.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width)
        self.attention = Attention(width, heads)
        self.feed_forward_norm = nn.LayerNorm(width)
        self.feed_forward: nn.Module = nn.Sequential(
            nn.Linear(width, 4 * width, bias=False),
            nn.GELU(),
            nn.Linear(4 * width, width, bias=False),
        )

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x))
        return x + self.feed_forward(self.feed_forward_norm(x))


class GPT(nn.Module):
    """A model that maps [examples, positions] bytes to [examples, positions, 256] logits.

    The logits at each position predict the next byte.
    """

    def __init__(self, width: int, layers: int, heads: int, context: int) -> None:
        super().__init__()
        self.width, self.context = width, context
        self.tokens = nn.Embedding(BYTES, width)
        self.positions: nn.Parameter | None = nn.Parameter(torch.empty(context, width))
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, BYTES)
        for embedding in (self.tokens.weight, self.positions):
            nn.init.normal_(embedding, std=width**-0.5)

    def forward(self, text: Tensor) -> Tensor:
        x = self.tokens(text)
        if self.positions is not None:
            x = x + self.positions[: text.shape[1]]
        return self.head(self.norm(self.blocks(x)))
