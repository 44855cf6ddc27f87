"""The baseline with different initial weights and batch order. Any effect is a false positive."""

from stagebench import Idea


class Placebo(Idea):
    streams = "placebo"
