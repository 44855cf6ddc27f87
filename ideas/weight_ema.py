"""Score a bias-corrected moving average of the weights. A positive control."""

from stagebench import Config, Idea


class WeightEMA(Idea):
    space = {"decay": [0.9, 0.97]}
    neutral = {"decay": 0.0}

    def averaging(self, step: int, config: Config) -> float:
        return (1 - config.decay) / (1 - config.decay**step)
