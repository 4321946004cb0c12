"""Sweeps on a machine whose GPUs are played by a stand-in for the driver."""

import os
import sys
from collections import Counter

import pytest

TOGETHER = """
    import os, time
    from pathlib import Path

    def objective(trial, company=1):
        (trial.dir / "gpus").write_text(os.environ["CUDA_VISIBLE_DEVICES"])
        while len(list(trial.dir.parents[1].glob("*/files/gpus"))) < company:
            time.sleep(0.01)
        return 0
"""


@pytest.fixture(autouse=True)
def no_mask(project, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def given(project, trials):
    return [(project.path / trial["dir"] / "gpus").read_text() for trial in trials]


@pytest.mark.slow
def test_each_trial_has_its_own_gpus_within_the_mask(project, machine, monkeypatch, start_method):
    machine(*(f"GPU-{name}" for name in "abcdef"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,2,GPU-d,4,5")
    trials = project.run(
        TOGETHER,
        n_trials=2,
        n_jobs="auto",
        gpus_per_trial=2,
        objective_args={"company": 2},
        start_method=start_method,
    )
    assert sorted(given(project, trials)) == ["1,2", "3,4"]


def test_fractions_share_each_gpu_evenly(project, machine, run_here):
    machine("GPU-a", "GPU-b")
    trials, _ = run_here(
        TOGETHER, n_trials=4, n_jobs="auto", gpus_per_trial=0.5, objective_args={"company": 4}
    )
    assert Counter(given(project, trials)) == {"0": 2, "1": 2}


@pytest.mark.slow
def test_trials_keep_off_a_gpu_that_another_program_takes(project, machine):
    taken = [{"uuid": "GPU-a", "pid": 1}, {"uuid": "GPU-b", "pid": 1}]
    machine(*taken, "GPU-c", "GPU-d").rename("later.txt")
    machine(taken[0], "GPU-b", "GPU-c", "GPU-d")
    source = """
        import os

        def objective(trial):
            (trial.dir / "gpus").write_text(os.environ["CUDA_VISIBLE_DEVICES"])
            if trial.number == 0:
                os.replace("later.txt", os.environ["STAND_IN_GPUS"])
            return 0
    """
    first, *_, last = given(project, project.run(source, n_trials=4))
    assert (first, last) == ("1", "2")
    assert "2 GPUs idle: set n_jobs: auto" in project.last.stderr


@pytest.mark.slow
def test_more_jobs_than_the_gpus_hold_is_refused_unless_they_are_turned_off(project, machine):
    machine("GPU-a")
    refused = project.sweep("start", project.config(TOGETHER, n_jobs=2), status=2)
    assert "room for 1 on 1 GPU" in refused.stderr
    assert given(project, project.run(TOGETHER, n_trials=1, n_jobs=2, gpus="none")) == [""]


def test_a_list_is_used_as_given_without_a_driver(project, machine, run_here):
    trials, _ = run_here(TOGETHER, n_trials=1, gpus=[3])
    assert given(project, trials) == ["3"]


@pytest.mark.slow
def test_what_did_not_fit_in_a_share_is_tried_again_in_a_whole_gpu(project, machine):
    machine("GPU-a")
    source = """
        def objective(trial):
            if trial.suggest_int("size", 1, 3) > 1:
                raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")
            return 0
    """
    settings = {"memory_grows_with": ["size"], "n_trials": 2, "gpus_per_trial": 0.5}
    project.run(source, enqueue=[{"size": size} for size in (2, 3, 1, 3)], **settings)
    project.sweep("resume", "sweeps/demo", "--n-trials", 3, "--set", "gpus_per_trial=1")
    outcomes = [trial["outcome"] for trial in project.trials()]
    assert outcomes == ["gpu_oom", "skipped", "complete", "gpu_oom"]


@pytest.mark.slow
def test_a_trial_is_shown_its_gpu_and_no_other_launchers_ranks(project, machine, monkeypatch):
    machine("GPU-a", "GPU-b")
    for name in ("SLURM_NTASKS", "SLURM_PROCID", "OMPI_COMM_WORLD_SIZE", "SLURM_JOB_ID"):
        monkeypatch.setenv(name, "4")
    # The library counts its GPUs once, and sets a variable, as torch 2.3 and Lightning do.
    project.write(
        "library.py",
        """
        import os
        PID, COUNT = os.getpid(), len(os.getenv("CUDA_VISIBLE_DEVICES", "0,1").split(","))
        WARMS_POOL = os.getenv("TORCH_WARM_POOL", "1") == "1"
        os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
        """,
    )
    source = """
        import library, os
        os.environ["CUDA_VISIBLE_DEVICES"] = "1"

        def objective(trial):
            assert (library.COUNT, library.WARMS_POOL) == (1, False) and library.PID != os.getpid()
            assert "PYTORCH_NVML_BASED_CUDA_CHECK" in os.environ and "SLURM_JOB_ID" in os.environ
            hidden = {"SLURM_NTASKS", "SLURM_PROCID", "OMPI_COMM_WORLD_SIZE", "TORCH_WARM_POOL"}
            return len(hidden & os.environ.keys())
    """
    trials = project.run(source, n_trials=2, preload=["library"])
    assert [trial["values"] for trial in trials] == [[0], [0]]
    assert project.last.stderr.count("sets CUDA_VISIBLE_DEVICES to '1', but was given '0'") == 1


@pytest.mark.ci
def test_a_command_gets_its_peak_from_nvml_and_keeps_to_its_share(project, machine, run_here):
    machine("GPU-a")
    project.write(
        "torch.py",
        """
        from types import SimpleNamespace as Space
        cuda = Space(
            _lazy_call=lambda call: call(),
            get_device_properties=lambda _: Space(total_memory=5000 * 2**20),
            set_per_process_memory_fraction=lambda fraction, _: print(f"fraction: {fraction:.3f}"),
        )
        """,
    )
    project.write(
        "train.py",
        """
        import os, pathlib, time, torch
        pathlib.Path("now.txt").write_text(f"GPU-a A100 9000 1234 {os.getpid()} -1 well")
        machine = os.environ["STAND_IN_GPUS"]
        os.replace("now.txt", machine)
        for _ in range(2):  # The second question shows that the first answer has been taken in.
            while not os.path.exists(machine + ".asked"):
                time.sleep(0.05)
            os.unlink(machine + ".asked")
        """,
    )
    command = ["sh", "-c", f"{sys.executable} train.py; true"]
    [trial], _ = run_here(
        command=command, metric="fraction", direction="max", n_trials=1, gpus_per_trial=0.5
    )
    assert (trial["values"], trial["peak_gpu_memory"]) == ([0.4], 1234)


def test_a_gpu_with_ecc_errors_is_set_aside_and_its_trials_run_elsewhere(machine, run_here):
    machine("GPU-a", "GPU-b")
    source = """
        import os

        def objective(trial):
            if os.environ["CUDA_VISIBLE_DEVICES"] == "0":
                raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
            return 0
    """
    trials, said = run_here(source, n_trials=4)
    assert [(t["outcome"], t["attempts"]) for t in trials] == [
        ("complete", n) for n in (2, 2, 1, 1)
    ]
    assert said.count("no longer using GPU GPU-a") == 1


@pytest.mark.ci
def test_auto_puts_a_second_trial_beside_a_small_one_and_gives_a_large_one_room(machine, run_here):
    machine("GPU-a")
    source = """
        import os, sys, time
        from types import SimpleNamespace as Space

        sys.modules["torch.cuda"] = Space(
            is_initialized=lambda: True,
            memory_allocated=lambda: 2**30,
            max_memory_reserved=lambda: 2**30,
        )

        def objective(trial):
            if "SWEEPER_GPU_SHARE" in os.environ:
                open("joined", "w").close()
                raise RuntimeError("CUDA out of memory. Tried to allocate 39.00 GiB")
            step = 0
            while not os.path.exists("joined"):
                trial.report(0, step := step + 1)
                time.sleep(0.1)
            return trial.micro_batch(8)
    """
    trials, said = run_here(source, n_trials=2, gpus_per_trial="auto")
    assert [(trial["values"], trial["attempts"]) for trial in trials] == [([8], 1), ([8], 2)]
    assert "trying 2 trials a GPU: a trial takes up to 1.49 GiB of 40" in said
    assert "again with a GPU to itself" in said


@pytest.mark.slow
@pytest.mark.skipif("CUDA_TORCH" not in os.environ, reason="CUDA_TORCH names no folder with torch")
def test_a_cuda_build_of_torch_stays_in_the_fork_server(project, machine, monkeypatch):
    machine("GPU-a", "GPU-b", "GPU-c", "GPU-d")
    monkeypatch.setenv("PYTHONPATH", os.environ["CUDA_TORCH"], prepend=os.pathsep)
    source = """
        import ctypes, subprocess, sys
        PRELOADED = "torch._inductor.async_compile" in sys.modules
        import torch, torch._dynamo, torch._inductor.async_compile
        from sweeper_workers.system.processes import cuda_is_initialised

        def objective(trial):
            assert torch.version.cuda
            assert torch.cuda.device_count() == 1
            assert not cuda_is_initialised()
            ctypes.CDLL("libcuda.so.1").cuInit(0)
            assert cuda_is_initialised()
            if trial.number == 2:
                waiting = "[call.__name__ for call, _ in torch.cuda._queued_calls]"
                child = f"import torch; assert 'hold' in {waiting}"
                subprocess.run([sys.executable, "-c", child], check=True)
            return int(PRELOADED)
    """
    trials = project.run(source, n_trials=3, gpus_per_trial=0.5)
    assert [trial["values"] for trial in trials] == [[0], [1], [1]]
    assert "not preloaded" not in project.last.stderr
