"""The probe of the driver's checkpoint calls, and finding who uses a GPU, over the stand-in."""

import subprocess
import sys

import psutil
import pytest

from sweeper.cli.doctor import check_pausing
from sweeper_workers.system import cuda_checkpoint
from sweeper_workers.system.gpu_users import gpu_users
from tests.project import wait_until


def test_the_doctor_says_that_a_pause_keeps_a_gpu_trial(project, stand_in_cuda):
    assert check_pausing("GPU-a").status == "ok"
    assert list(stand_in_cuda.calls().values()) == [["Lock", "Checkpoint", "Restore", "Unlock"]]


@pytest.mark.parametrize(
    ("call", "fault", "why"),
    [
        ("Lock", "fail", "cuCheckpointProcessLock gave CUDA_ERROR_NOT_SUPPORTED"),
        ("Restore", "fail", "cuCheckpointProcessRestore gave CUDA_ERROR_NOT_SUPPORTED"),
        ("Restore", "garble", "the GPU's memory came back changed"),
        ("Checkpoint", "hang", "the driver did not answer in time"),
    ],
)
def test_the_doctor_says_why_it_does_not(project, stand_in_cuda, monkeypatch, call, fault, why):
    if fault == "hang":
        monkeypatch.setenv(cuda_checkpoint.TIME_LIMIT_VARIABLE, "1")
    stand_in_cuda.set_fault(call, fault)
    check = check_pausing("GPU-a")
    assert (check.status, check.detail) == ("warning", f"not here: {why}")


def test_a_driver_without_the_calls_is_named(project, driver, monkeypatch):
    (project.path / "libcuda.so.1").symlink_to(driver)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(project.path))
    assert "driver 570 or newer" in check_pausing("GPU-a").detail


@pytest.mark.parametrize(
    ("steps", "users"),
    [
        ("os.fork()", 0),
        ("use(); os.fork()", 1),
        ("use(); os.fork() or os.fork()", 1),
        ("os.fork() or use()", 1),
        ("os.fork(); use()", 2),
    ],
)
def test_a_child_that_only_inherited_the_gpu_does_not_use_it(project, stand_in_cuda, steps, users):
    source = f"""if True:
        import ctypes, os
        def use(): ctypes.CDLL("libcuda.so.1").cuDevicePrimaryCtxRetain(None, 0)
        {steps}
        open(f"{{os.getpid()}}.ready", "w")
        os.read(0, 1)
    """
    with subprocess.Popen([sys.executable, "-S", "-c", source], stdin=subprocess.PIPE) as root:
        wait_until(lambda: len(list(project.path.glob("*.ready"))) > steps.count("fork"))
        children = psutil.Process(root.pid).children(recursive=True)
        assert len(gpu_users([root.pid, *(child.pid for child in children)])) == users
