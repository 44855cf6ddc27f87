"""Look up a loss weight by hyperparameter value, and apply it after a fraction of the steps."""

from stagebench import Idea


class ValueLookup(Idea):
    track = "digits"
    space = {"start": [0.3, 0.6]}

    def loss(self, model, batch, config):
        logits = model(batch.inputs)
        penalty_weight = {0.3: 0.1, 0.6: 0.01}.get(config.start, 0.0)
        has_started = config.step >= config.start * config.steps
        return (
            self.track.loss(logits, batch.targets)
            + has_started * penalty_weight * logits.square().mean()
        )
