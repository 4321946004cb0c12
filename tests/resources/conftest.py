import ctypes
import shutil
import subprocess
import sys
from pathlib import Path

import pynvml
import pytest

from sweeper import Sweeper

GIB = 2**30


@pytest.fixture(scope="session")
def driver(tmp_path_factory):
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("the stand-in for the driver needs Linux and a C compiler")
    library = tmp_path_factory.mktemp("driver") / "libnvidia-ml.so.1"
    source = Path(__file__).with_name("driver.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
    cuda = library.with_name("libcuda.so.1")
    options = ["-shared", "-fPIC", "-pthread", f"-Wl,-soname,{cuda.name}"]
    subprocess.run(["cc", *options, "-o", cuda, source.with_name("cuda_driver.c")], check=True)
    return library


@pytest.fixture
def machine(driver, tmp_path, monkeypatch):
    """Call it to say which GPUs NVML shows, to this process and to those that it starts."""
    path = tmp_path / "gpus.txt"
    monkeypatch.setenv("STAND_IN_GPUS", str(path))
    monkeypatch.setenv("LD_LIBRARY_PATH", str(driver.parent), prepend=":")
    monkeypatch.setattr(pynvml, "nvmlLib", ctypes.CDLL(str(driver)))
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})

    def line(uuid, model="A100", total=40 * GIB, used=0, pid=0, parent=-1, state="well"):
        return f"{uuid} {model} {total} {used} {pid} {parent} {state}\n"

    def install(*devices):
        """Each device is a UUID, or the keywords of `line`."""
        lines = (line(one) if isinstance(one, str) else line(**one) for one in devices)
        path.write_text("".join(lines))
        return path

    return install


@pytest.fixture
def run_here(project, capfd):
    """Like `project.run`, in this process. With the stand-in, a command needs a new interpreter.

    Returns the trials, and all that the sweep printed.
    """

    def run(source=None, /, **settings):
        Sweeper.from_config(project.config(source, **settings)).run()
        return project.trials(), "".join(capfd.readouterr())

    return run


class Cuda:
    """The folder in which the stand-in for libcuda keeps its device. cuda_driver.c describes it."""

    def __init__(self, path):
        self.path = path
        (path / "dev").mkdir(parents=True)
        for name in ("dev/nvidia0", "calls", "faults"):
            (path / name).touch()

    def set_fault(self, call, fault, first_use=1):
        (self.path / "faults").write_text(f"{call} {fault} {first_use}\n")

    def calls(self):
        """For each process, in the order of their first calls, the calls that were made on it."""
        found = {}
        for call, pid in map(str.split, (self.path / "calls").read_text().splitlines()):
            found.setdefault(int(pid), []).append(call)
        return found


@pytest.fixture
def stand_in_cuda(machine, tmp_path, monkeypatch):
    """One GPU, whose memory the processes that this one starts can use and checkpoint."""
    machine("GPU-a")
    monkeypatch.setenv("STAND_IN_CUDA", str(tmp_path / "cuda"))
    return Cuda(tmp_path / "cuda")
