from stagebench import Idea


class UnfreezeIdea(Idea):
    """LP-FT: linear probing, then fine-tuning."""

    track = "digits"
    step = 0

    def build(self, task, config):
        model = super().build(task, config)
        model[0].requires_grad_(False)
        return model

    def after_backward(self, model, config):
        self.step += 1
        if self.step == 24:
            model.requires_grad_(True)
