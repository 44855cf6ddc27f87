"""Pass each predicted state through invertible couplings that are conditioned on the GRU."""

from collections.abc import Mapping

from torch import Tensor, nn

from _flow import CLAIMS, Flow, check_flow, measure_flow_errors
from stagebench import Batch, Config, Idea, Task, extend
from stagebench.models.rollout import RolloutGRU


class FlowHead(RolloutGRU):
    flow: Flow

    def predict(self, hidden_state: Tensor, state: Tensor) -> Tensor:
        return self.flow(super().predict(hidden_state, state), hidden_state)[0]


class RealNVP(Idea):
    fits = ("dynamics", "dynamics_noisy")
    space = {"K": [2, 4, 8]}
    reference = {"K": 4, "epochs": 12}
    neutral = {"K": 0}
    claims = CLAIMS

    def build(self, task: Task, config: Config) -> nn.Module:
        model = super().build(task, config)
        return extend(model, FlowHead, flow=Flow(config.K, context_size=model.width))

    def measure(self, model: FlowHead, batch: Batch, config: Config) -> Mapping[str, Tensor]:
        hidden_state = model.rollout(batch.inputs).memories[0]
        return measure_flow_errors(model.flow, model.head(hidden_state), hidden_state)

    def check(self) -> Mapping[str, Tensor]:
        return check_flow()
