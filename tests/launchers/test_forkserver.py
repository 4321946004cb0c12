"""What the fork server preloads, and that a trial cannot tell."""

import contextlib
import mmap
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from sweeper import load_study
from tests.project import needs_torch

# A library notes the process that imported it; the trial is another one only if it was preloaded.
NOTES = "import os\nPID, SEEN = os.getpid(), os.environ.get('FLAVOUR')\n"
THREAD = "import threading as t; t.Thread(target=t.Event().wait, daemon=True).start()"


@pytest.fixture
def install(project, monkeypatch):
    folder = project.path.parent / "site-packages"
    folder.mkdir()
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
    return lambda name, source="": (folder / f"{name}.py").write_text(NOTES + source)


def objective(*libraries, above=""):
    return f"""
import os
{above}
def objective(trial):
    for name in {libraries!r}:
        library = __import__(name)
        trial.set_user_attr(name, library.PID != os.getpid())
        trial.set_user_attr(name + " saw", library.SEEN)
    return 0
"""


def noted(key):
    return [trial.user_attrs[key] for trial in load_study("sweeps/demo").trials]


def test_an_import_leaves_the_garbage_collector_as_it_was(project, install):
    install("first")
    install("second")
    source = """
        import gc

        def objective(trial):
            import first
            was_on = gc.isenabled()
            gc.disable()
            import second
            trial.set_user_attr("collects", [was_on, gc.isenabled()])
            return 0
    """
    project.run(source, n_trials=3)
    assert noted("collects") == [[True, False]] * 3


@pytest.mark.slow
def test_lazy_imports_are_learned_and_remembered_until_the_packages_change(project, install):
    install("lazy")
    project.write("own.py", NOTES)
    project.run(objective("lazy", "own"), n_trials=2)
    project.run(objective("lazy", "own"), n_trials=3)
    install("newcomer")
    project.run(objective("lazy", "own"), n_trials=5)
    assert noted("lazy") == [False, True, True, False, True]
    assert not any(noted("own"))


@pytest.mark.parametrize(
    ("preload", "own", "library"),
    [(["own"], [True, True], [False, True]), ("none", [False, False], [False, False])],
)
@pytest.mark.ci
def test_preload_adds_the_users_modules_or_turns_it_all_off(
    project, install, preload, own, library
):
    install("library")
    project.write("own.py", NOTES)
    project.run(objective("library", "own"), n_trials=2, preload=preload)
    assert (noted("own"), noted("library")) == (own, library)


def test_a_preload_that_fails_stops_the_sweep_with_its_traceback(project):
    project.write("data.py", "open('missing.bin')")
    assert project.run(objective(), preload=["data"], status=2) == []
    assert "data.py" in project.last.stderr and "missing.bin" in project.last.stderr


@pytest.mark.ci
def test_libraries_that_spoil_the_fork_server_are_left_out_and_named_once(project, install):
    install("threaded", THREAD)
    install("deadly", "'SWEEPER_TRIAL' in os.environ or os.abort()")
    install("dependent", "import threaded")
    install("sound")
    names = ("threaded", "deadly", "dependent", "sound")
    trials = project.run(objective(*names), n_trials=4)
    assert [trial["attempts"] for trial in trials] == [1] * 4
    assert [noted(name)[-1] for name in names] == [False, False, False, True]
    assert project.last.stderr.count("threaded starts a thread") == 1
    assert project.last.stderr.count("deadly ends the process") == 1


def test_a_library_that_starts_the_cuda_driver_is_left_out(project, install):
    driver = """
        static int started;
        int cuInit(int flags) { started = 1; return 0; }
        int cuDeviceGetCount(int *count) { return started ? 0 : 3; }
    """
    compiler = [*sysconfig.get_config_var("CC").split(), "-shared", "-fPIC", "-xc", "-"]
    try:
        subprocess.run(
            [*compiler, "-Wl,-soname,libcuda.so.1", "-o", "driver.so"],
            input=driver.encode(),
            check=True,
        )
    except FileNotFoundError:
        pytest.skip("needs a C compiler, to build a stand-in for the driver")
    install("idle", "import ctypes\nctypes.CDLL('./driver.so')")
    install("eager", "import ctypes\nctypes.CDLL('./driver.so').cuInit(0)")
    project.run(objective("idle", "eager"), n_trials=3)
    assert (noted("idle")[-1], noted("eager")[-1]) == (True, False)
    assert "eager initialises the CUDA driver" in project.last.stderr


@pytest.mark.ci
def test_an_interpreter_that_is_unfit_from_the_start_means_spawn(project, install):
    install("sitecustomize", THREAD)
    install("library")
    project.run(objective("library"), n_trials=2)
    assert noted("library") == [False, False]
    assert project.last.stderr.count("so trials use `spawn`") == 1


def test_variables_set_above_the_imports_reach_a_preloaded_library(project, install):
    install("library")
    source = objective("library", above="os.environ['FLAVOUR'] = open('flavour').read()")
    project.write("flavour", "a secret")
    project.run(source, n_trials=3)
    assert (noted("library")[-1], noted("library saw")) == (True, ["a secret"] * 3)
    cached = [path for path in (project.path.parent / "cache").rglob("*") if path.is_file()]
    assert cached and not any("a secret" in path.read_text() for path in cached)


@pytest.mark.ci
def test_a_variable_that_differs_from_trial_to_trial_is_never_stale(project, install):
    install("library")
    source = """
        import os

        def objective(trial):
            os.environ["FLAVOUR"] = str(trial.number)
            import library
            return int(library.SEEN)
    """
    assert [trial["values"] for trial in project.run(source, n_trials=4)] == [[0], [1], [2], [3]]
    assert project.last.stderr.count("library is imported under another FLAVOUR") == 1


@pytest.mark.slow
@needs_torch
def test_a_parallel_tensor_operation_in_a_preloaded_module_hangs_no_trial(project):
    project.write(
        "data.py", "import torch\ntorch.set_num_threads(2)\nROWS = torch.ones(3000, 3000).exp()"
    )
    source = "import data\ndef objective(trial): return data.ROWS.log().mean()"
    trials = project.run(source, n_trials=2, preload=["data"], trial_timeout=120)
    assert [trial["outcome"] for trial in trials] == ["complete"] * 2


def can_gather_huge_pages():
    switch = Path("/sys/kernel/mm/transparent_hugepage/enabled")
    with mmap.mmap(-1, 2**23, flags=mmap.MAP_PRIVATE) as memory, contextlib.suppress(OSError):
        memory.write(b"x" * len(memory))
        memory.madvise(25)  # MADV_COLLAPSE
        return "[never]" not in switch.read_text()
    return False


@pytest.mark.ci
def test_a_fork_server_that_has_settled_shares_huge_pages_but_no_writes(project):
    if not can_gather_huge_pages():
        pytest.skip("needs Linux 6.1 and free huge pages")
    project.write("data.py", "ROWS = bytearray(b'x') * 2**26")
    source = """
        import data
        def objective(trial):
            sizes = open("/proc/self/smaps_rollup").read()
            trial.set_user_attr("huge", int(sizes.partition("AnonHugePages:")[2].split()[0]))
            intact = data.ROWS.count(b"x")
            data.ROWS[:2**25:2**20] = bytes(32)
            return intact
    """
    trials = project.run(source, n_trials=8, preload=["data"], trial_memory="40MB")
    assert [trial["values"] for trial in trials] == [[2**26]] * 8
    assert noted("huge")[-1] > 0


@pytest.mark.ci
def test_new_memory_is_charged_to_the_trial_that_fills_it_and_to_no_other(project):
    project.write("data.py", "import mmap; ROWS = mmap.mmap(-1, 2**24, flags=mmap.MAP_PRIVATE)")
    source = """
        import data
        def objective(trial):
            data.ROWS[::2**12] = bytes(2**12)
            return 0
    """
    trials = project.run(source, n_trials=10, preload=["data"])
    assert min(trial["peak_host_memory"] for trial in trials) > 0.9 * 2**24


@pytest.mark.parametrize(("folder", "run"), [("src/", ["src/train.py"]), ("", ["-m", "train"])])
def test_a_commands_own_modules_are_preloaded_from_where_it_imports_them(project, folder, run):
    project.write("data.py", "raise ImportError('the wrong module')")
    project.write(f"{folder}data.py", NOTES)
    project.write(f"{folder}train.py", "import data; print('pid:', data.PID)")
    command, space = [sys.executable, *run, "{x}"], {"x": [1]}
    settings = {"direction": "min", "space": space, "n_trials": 2, "preload": ["data"]}
    trials = project.run(command=command, metric="pid", **settings)
    assert trials[0]["values"] and trials[0]["values"] == trials[1]["values"]


@pytest.mark.ci
def test_variables_that_python_reads_at_its_start_take_effect(project):
    source = "import sys\ndef objective(trial): return sys.flags.optimize"
    [trial] = project.run(source, n_trials=1, env={"PYTHONOPTIMIZE": 1})
    assert trial["values"] == [1]


def test_an_edit_reaches_the_next_trial_after_the_fork_server_has_compiled_the_file(project):
    source = """
        import pathlib
        def objective(trial):
            if trial.number == 7:
                own = pathlib.Path(__file__)
                own.write_text(own.read_text().replace("return " + "1", "return " + "2"))
            return 1
    """
    trials = project.run(source, n_trials=9)
    assert [trial["values"] for trial in trials] == [[1]] * 8 + [[2]]
