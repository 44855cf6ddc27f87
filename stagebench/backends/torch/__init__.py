"""The torch backend: trains ideas by the eager loop or by the JIT.

In the driver, which never imports torch:

backend             the `Backend` implementation
setup               the dataclasses that describe how an arm is trained
search_space        each arm's hyperparameter space
partitioning        the assignment of trainings to jobs
measurement         submits the jobs that measure stored models
jobs                the job classes

In a worker:

operations          the functions that the jobs call
loop                the eager loop, which defines the semantics of an idea
jit/                an optimization of that loop, valid only once a reference run has verified it
preflight           a few steps before a study, to fail fast and select the engine and device
conformance         the checks of `stagebench check`
composition_checks  rejects a combination of ideas in which one component overrides another
sensitivity         rejects a combination that is insensitive to a component's loss or schedule
mechanism           runs an idea's `measure` and `check`
evaluation          predictions and scores
averaging           the running average of weights
flops               parameter and FLOP counts
cache_keys          digests of code and data
devices             GPU detection and device placement
job_context         the process state in which user code runs
state_leaks         detects state that user code leaves in a process
"""
