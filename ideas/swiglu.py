"""Gate the feed-forward layers with SiLU, at 2/3 of the width for an equal parameter count."""

from torch import Tensor, nn

from stagebench import Config, Idea, Task


class Gated(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        hidden_width = 8 * width // 3
        self.gate, self.up = (nn.Linear(width, hidden_width, bias=False) for _ in range(2))
        self.down = nn.Linear(hidden_width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(nn.functional.silu(self.gate(x)) * self.up(x))


class SwiGLU(Idea):
    track = "text"
    fits = ("text",)

    def build(self, task: Task, config: Config) -> nn.Module:
        model = super().build(task, config)
        for block in model.blocks:
            block.feed_forward = Gated(model.width)
        return model
