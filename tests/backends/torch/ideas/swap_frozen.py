from stagebench import Idea


class SwapFrozenIdea(Idea):
    """Train with a fixed head, then freeze the first layer and train the head."""

    track = "digits"
    step = 0

    def build(self, task, config):
        model = super().build(task, config)
        model[-1].requires_grad_(False)
        return model

    def after_backward(self, model, config):
        self.step += 1
        if self.step == 24:
            model[0].requires_grad_(False)
            model[-1].requires_grad_(True)
