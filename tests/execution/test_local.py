"""Tests of local workers and their fork server, which outlives a study."""

import os
import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import psutil
import pytest

import faults
from support import ROOT, wait_until
from workers import FunctionExecutor


def run_in_new_pool(job_function, preload_module="json"):
    with closing(FunctionExecutor(1, preload_module)) as pool:
        return pool.submit_function(job_function).result()


def test_new_pool_reuses_fork_server_without_leaking_job_state():
    def leak_state():
        sys.leaked_flag = True
        return os.getppid()

    server_pid = run_in_new_pool(leak_state)
    assert run_in_new_pool(lambda: (os.getppid(), hasattr(sys, "leaked_flag"))) == (
        server_pid,
        False,
    )


def test_new_pool_uses_current_directory_and_output_streams(monkeypatch, tmp_path, capfd):
    with capfd.disabled():
        server_pid = run_in_new_pool(os.getppid)
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert run_in_new_pool(lambda: print("job output") or (os.getppid(), Path.cwd())) == (
        server_pid,
        Path.cwd(),
    )
    assert capfd.readouterr() == ("", "job output\n")


def test_changed_environment_is_visible_to_preloaded_modules(write_file, monkeypatch):
    monkeypatch.syspath_prepend(write_file("early.py", "import os; A = os.getenv('A')").parent)
    for variable_value in ("1", "2"):
        monkeypatch.setenv("A", variable_value)
        assert run_in_new_pool(lambda: sys.modules["early"].A, "early") == variable_value


def test_changed_umask_applies_to_workers():
    original_umask = run_in_new_pool(lambda: os.umask(0))
    os.umask(0o057)
    try:
        assert run_in_new_pool(lambda: os.umask(0)) == 0o057
    finally:
        os.umask(original_umask)


def test_changed_module_is_reimported(write_file, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)
    for version in (1, 22, 333):
        write_file("library.py", f"VERSION = {version}")
        assert run_in_new_pool(lambda: sys.modules["library"].VERSION, "library") == version


def test_close_terminates_busy_worker_and_its_subprocesses():
    with closing(FunctionExecutor(1, "json")) as pool:
        pids = pool.submit_function(
            lambda: (os.getpid(), subprocess.Popen(["sleep", "600"]).pid)
        ).result()
        processes = [psutil.Process(pid) for pid in pids]
        busy_future = pool.submit_function(lambda: Path("busy").touch() or signal.pause())
        wait_until(Path("busy").exists)
    assert busy_future.exception()
    wait_until(lambda: not any(map(faults.is_alive, processes)), 10)


@pytest.mark.parametrize("is_idle", [True, False])
def test_dead_fork_server_is_replaced(is_idle):
    with closing(FunctionExecutor(1, "json")) as pool:
        fork_server = psutil.Process(pool.submit_function(os.getppid).result())
        if is_idle:
            pool.close()
        os.killpg(fork_server.pid, signal.SIGKILL)
        wait_until(lambda: not faults.is_alive(fork_server))
        assert (
            run_in_new_pool(os.getppid) if is_idle else pool.submit_function(os.getppid).result()
        ) != fork_server.pid


def test_concurrent_pools_do_not_share_fork_server():
    run_in_new_pool(os.getpid)
    with closing(FunctionExecutor(1, "json")) as outer_pool:
        worker_pid = outer_pool.submit_function(os.getpid).result()
        run_in_new_pool(os.getpid)
        assert outer_pool.submit_function(os.getpid).result() == worker_pid


def test_idle_fork_server_exits_with_parent_despite_surviving_fork():
    script = (
        "import os; from workers import FunctionExecutor; "
        "pool = FunctionExecutor(1, 'json'); "
        "print(pool.submit_function(os.getppid).result(), flush=True); "
        "pool.close(); os.fork(); print(flush=True); os.read(0, 1)"
    )
    popen_options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": ROOT / "tests"}
    with subprocess.Popen([sys.executable, "-c", script], **popen_options) as parent_process:
        fork_server = psutil.Process(int(parent_process.stdout.readline()))
        parent_process.stdout.readline()
        assert faults.is_alive(fork_server)
        parent_process.kill()
        wait_until(lambda: not faults.is_alive(fork_server), 10)
