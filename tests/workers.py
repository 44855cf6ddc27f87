"""Run plain functions in local workers."""

from dataclasses import dataclass

from stagebench.execution.base import FunctionJob, ResourceRequest, WorkerEnvironment
from stagebench.execution.local import LocalExecutor


@dataclass(frozen=True)
class GpuFunctionJob(FunctionJob):
    resources = ResourceRequest(gpu_count=1)


class FunctionExecutor(LocalExecutor):
    def __init__(self, worker_count, preload):
        super().__init__(worker_count, WorkerEnvironment(preload))

    def submit_function(self, function, on_gpu=False):
        return self.submit(GpuFunctionJob(function) if on_gpu else FunctionJob(function))
