from stagebench import Idea


class GradNoneIdea(Idea):
    """DINO's cancel_gradients_last_layer."""

    track = "digits"
    step = 0

    def after_backward(self, model, config):
        self.step += 1
        if self.step <= 24:
            for parameter in model[-1].parameters():
                parameter.grad = None
