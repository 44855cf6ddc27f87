from stagebench import Idea


class ParamHookClipIdea(Idea):
    track = "digits"

    def build(self, task, config):
        model = super().build(task, config)
        for parameter in model.parameters():
            parameter.register_hook(lambda gradient: gradient.clamp(-0.08, 0.08))
        return model
