"""Increment a global counter in a hook. All replicas of a stack would share the counter."""

from stagebench import Idea

COUNTERS = {}


class CounterInAHook(Idea):
    track = "digits"

    def build(self, task, config):
        COUNTERS["steps"] = 0
        return super().build(task, config)

    def after_backward(self, model, config):
        COUNTERS["steps"] += 1
        if COUNTERS["steps"] > 30:
            model[0].weight.grad.zero_()
