from stagebench import Idea


class PostAccumulateHookIdea(Idea):
    track = "digits"

    def build(self, task, config):
        model = super().build(task, config)

        def center_gradient(parameter):
            parameter.grad -= parameter.grad.mean(1, keepdim=True)

        for parameter in model.parameters():
            if parameter.dim() > 1:
                parameter.register_post_accumulate_grad_hook(center_gradient)
        return model
