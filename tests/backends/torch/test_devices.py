"""Device selection. The tests that need a GPU are skipped without one."""

import os

import pytest
import torch

import stagebench as sb
from bench import Bench, assert_close
from stagebench.backends.torch import devices
from stagebench.tracks.streams import Stream
from workers import FunctionExecutor

SMALL_OPTIONS = {"epochs": 5, "space": {"n_train": 200}}
LARGE_OPTIONS = {"track": "digits", "steps": 3, "space": {"hidden": 3000}}


@pytest.fixture
def unusable_gpu(monkeypatch):
    """Simulate a visible GPU for which the installed torch build has no kernels."""
    if torch.cuda.is_available():  # simulate the kernel error, which a working GPU does not raise
        monkeypatch.setattr(devices, "get_gpu_error", lambda name: "no kernel image is available")
    monkeypatch.setattr(devices, "has_gpu", lambda name: True)
    monkeypatch.setattr(devices, "has_cuda_build", lambda: True)


def test_auto_selects_cpu_for_small_model(unusable_gpu):
    engine = Bench("placebo", device="auto", **SMALL_OPTIONS).setup.engine
    assert (engine.path, engine.device) == ("compiled", "cpu")


def test_unusable_gpu_is_skipped_by_auto_and_rejected_if_requested(unusable_gpu):
    engine = Bench("placebo", device="auto", **LARGE_OPTIONS).setup.engine
    assert (engine.path, engine.device) == ("plain", "cpu")
    assert "on the GPU, device 'cuda' cannot be used" in engine.reason
    with pytest.raises(sb.BadInput, match="'cuda' cannot be used"):
        Bench("placebo", device="cuda", **SMALL_OPTIONS)


def test_gpu_jobs_run_on_one_dedicated_worker():
    pool = FunctionExecutor(2, "os")
    try:
        gpu_futures, cpu_futures = (
            [pool.submit_function(os.getpid, use_gpu) for _ in range(9)]
            for use_gpu in (True, False)
        )
        (gpu_worker_pid,) = {future.result() for future in gpu_futures}
        assert gpu_worker_pid not in {future.result() for future in cpu_futures}
    finally:
        pool.close()


@pytest.mark.gpu
@pytest.mark.parametrize("idea_name", ["realnvp", "observable_relu", "weight_ema", "conv_net"])
def test_gpu_stack_matches_reference_run(idea_name):
    bench = Bench(idea_name, device="cuda", steps=20)
    assert bench.get_fallback_reason() is None
    specs = [bench.make_spec(seed, lr=0.001) for seed in range(4)]
    stacked_result = bench.train(*specs)[-1]
    assert stacked_result.path == "stacked"
    assert_close(stacked_result, bench.train_eagerly(specs[-1]), 1e-2)


@pytest.mark.gpu
def test_auto_selects_eager_loop_on_gpu_for_large_model():
    engine = Bench("placebo", device="auto", **LARGE_OPTIONS).setup.engine
    assert (engine.path, engine.device) == ("plain", "cuda")


@pytest.mark.gpu
def test_scoring_does_not_reset_gpu_rng_state():
    samples = []
    with devices.use_device(f"cuda:{torch.cuda.device_count() - 1}") as device, Stream(0, "noise"):
        for _ in range(3):
            with Stream(0, "prediction"):
                pass
            samples.append(torch.rand((), device=device).item())
    assert len(set(samples)) == 3


@pytest.mark.gpu
def test_cpu_only_code_is_rejected_on_gpu_before_training(write_file):
    source = """
        import torch
        from stagebench import Idea
        class Noisy(Idea):
            def loss(self, model, batch, config):
                noisy = batch.inputs + torch.randn(batch.inputs.shape)
                return self.track.loss(model(noisy), batch.targets)
    """
    with pytest.raises(sb.BadInput, match="line 5"):
        Bench(write_file("noisy.py", source), device="cuda")
    assert Bench("noisy.py", device="auto", **LARGE_OPTIONS).setup.device == "cpu"
