"""Sweeps whose trials are paused while they hold memory on the stand-in for the CUDA driver."""

import os
import signal
from pathlib import Path

import psutil
import pytest

from sweeper_workers.system.cuda_checkpoint import TIME_LIMIT_VARIABLE
from tests.project import wait_until

# The state is a sum that is kept only on the device, and is right if no step is lost or repeated.
TRAINING = """
    import ctypes, os, time

    def train(number, x, after_step):
        cuda, state = ctypes.CDLL("libcuda.so.1"), ctypes.c_double()
        def use():
            cuda.cuDevicePrimaryCtxRetain(None, 0), cuda.cuMemAlloc_v2(None, 8)
        if "SECOND_USER" in os.environ and not os.fork():
            use(), open(f"used-{number}", "w"), time.sleep(600)
        while "SECOND_USER" in os.environ and not os.path.exists(f"used-{number}"):
            time.sleep(0.01)
        use()
        if not os.fork():  # It inherits the device, as a data loader's worker does.
            time.sleep(600)
        for step in range(1, 9):
            cuda.cuMemcpyDtoH_v2(ctypes.byref(state), 0, 8)
            state.value += x / 8
            cuda.cuMemcpyHtoD_v2(0, ctypes.byref(state), 8)
            with open("steps", "a") as file:
                print(number, step, os.getpid(), file=file)
            after_step(x + 1 / step, step)
        return state.value

    def objective(trial):
        import optuna
        def after_step(loss, step):
            trial.report(loss, step)
            while os.path.exists("hold") and trial.number == 2:
                time.sleep(0.02)
            if trial.should_prune():
                raise optuna.TrialPruned
        return train(trial.number, trial.params["x"], after_step)
"""
SETTINGS = {"space": {"x": {"low": 0.0, "high": 1.0}}, "seed": 0, "max_step": 8, "budget": "3x"}
# Each is paused after its first step, and the budget is enough for all to go on later.
SETTINGS |= {"enqueue": [{"x": 0.3}, {"x": 0.4}, {"x": 0.9}], "n_trials": 3}
THERE_AND_BACK = ["Lock", "Checkpoint", "Restore", "Unlock"]


@pytest.fixture(autouse=True)
def small_gpu(project, stand_in_cuda, machine, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    machine(*({"uuid": uuid, "total": 2**26} for uuid in ("GPU-a", "GPU-b")))


@pytest.fixture
def sweep(run_here):
    def run(source=TRAINING, **settings):
        trials, said = run_here(source, **SETTINGS | settings)
        assert {trial["outcome"] for trial in trials} <= {"complete", "pruned", "paused"}
        complete = [trial for trial in trials if trial["outcome"] == "complete"]
        assert len(complete) > 1
        assert all(trial["values"] == [pytest.approx(trial["params"]["x"])] for trial in complete)
        return said

    return run


def steps():
    """Each as the trial's number, the step and the process id."""
    return [tuple(map(int, line.split())) for line in Path("steps").read_text().splitlines()]


def repeats():
    return len(steps()) - len({step[:2] for step in steps()})


def test_paused_trials_leave_the_gpu_and_lose_nothing(sweep, stand_in_cuda):
    # The stand-in would hang if a call came while its process was stopped.
    sweep()
    assert not repeats()
    probe, *paused = stand_in_cuda.calls().items()
    assert probe[1] == THERE_AND_BACK
    assert {pid for pid, _ in paused} <= {pid for *_, pid in steps()}
    assert all(calls == (THERE_AND_BACK * 9)[: len(calls)] for _, calls in paused)
    assert any(len(calls) >= 4 for _, calls in paused)


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.slow
def test_a_frozen_trial_is_stopped_and_off_the_gpu_and_ends_with_the_sweep(
    project, stand_in_cuda, ending
):
    project.write("hold", "")
    project.config(TRAINING, **SETTINGS)
    process = project.start()
    wait_until(lambda: os.path.exists("steps") and 2 in {number for number, *_ in steps()})
    frozen = psutil.Process(next(pid for number, _, pid in steps() if number == 1))
    assert [each.status() for each in (frozen, *frozen.children())] == ["stopped"] * 2
    assert (stand_in_cuda.path / f"{frozen.pid}.host").exists()
    process.send_signal(ending)
    wait_until(lambda: not project.processes())


@pytest.mark.slow
def test_no_trial_is_touched_after_a_failed_probe(sweep, stand_in_cuda):
    stand_in_cuda.set_fault("Restore", "garble")
    assert "the GPU's memory came back changed" in sweep()
    assert list(stand_in_cuda.calls().values()) == [THERE_AND_BACK]


@pytest.mark.ci
def test_a_trial_whose_restore_fails_starts_over(project, sweep, stand_in_cuda):
    stand_in_cuda.set_fault("Restore", "fail", first_use=2)
    said = sweep()
    assert repeats() and "deadline" not in said
    assert "cuCheckpointProcessRestore gave CUDA_ERROR_NOT_SUPPORTED" in project.log(1)


@pytest.mark.slow
def test_a_trial_whose_checkpoint_hangs_is_killed_and_no_other_is_tried(
    sweep, stand_in_cuda, monkeypatch
):
    monkeypatch.setenv(TIME_LIMIT_VARIABLE, "5")
    stand_in_cuda.set_fault("Checkpoint", "hang", first_use=2)
    assert "the driver did not answer in time" in sweep()
    assert list(stand_in_cuda.calls().values()) == [THERE_AND_BACK, ["Lock", "Checkpoint"]]


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.parametrize(("call", "use"), [("Restore", 1), ("Checkpoint", 2), ("Restore", 2)])
def test_a_hanging_driver_does_not_hold_up_the_end(project, stand_in_cuda, call, use, ending):
    stand_in_cuda.set_fault(call, "hang", first_use=use)
    project.config(TRAINING, grace_period=1, **SETTINGS)
    process = project.start()
    wait_until(lambda: sum(calls.count(call) for calls in stand_in_cuda.calls().values()) == use)
    process.send_signal(ending)
    wait_until(lambda: not project.processes(), timeout=30)


@pytest.mark.slow
def test_a_trial_that_cannot_be_locked_is_not_frozen(sweep, stand_in_cuda):
    stand_in_cuda.set_fault("Lock", "fail", first_use=2)
    assert "could not be moved (cuCheckpointProcessLock gave" in sweep()
    _, *paused = stand_in_cuda.calls().values()
    assert len(paused) > 1 and all(calls == ["Lock"] for calls in paused)


@pytest.mark.slow
def test_a_probe_that_found_the_gpu_full_is_tried_again(sweep, stand_in_cuda):
    full = stand_in_cuda.path / "full"
    fill = f"open({str(full)!r}, 'w') if trial.number == 0 and step == 1 else None"
    empty = f"os.path.exists({str(full)!r}) and os.remove({str(full)!r})"
    source = TRAINING.replace("trial.report(", f"{fill}; trial.report(")
    said = sweep(source.replace("import optuna", f"import optuna; {empty}"))
    assert "could not be moved (cuDevicePrimaryCtxRetain" in said
    assert len(stand_in_cuda.calls()) > 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "why"),
    [
        ({"env": {"SECOND_USER": "1"}}, "several of its processes use the GPU"),
        ({"gpus_per_trial": 2}, "it has several ranks or GPUs"),
    ],
)
def test_only_one_process_on_one_gpu_is_moved(sweep, stand_in_cuda, settings, why):
    assert why in sweep(**settings)
    assert not stand_in_cuda.calls()


@pytest.mark.slow
def test_a_trial_that_has_not_opened_its_gpu_is_simply_frozen(sweep, stand_in_cuda):
    sweep(TRAINING.replace("cuda.cuDevicePrimaryCtxRetain(None, 0), ", ""))
    assert not repeats() and not stand_in_cuda.calls()


@pytest.mark.slow
def test_trials_on_two_gpus_are_paused_side_by_side(sweep, start_method):
    sweep(n_jobs=2, n_trials=8, budget="5x", start_method=start_method)
    assert not repeats()


@pytest.mark.slow
def test_a_command_is_moved_and_not_the_process_that_runs_it(project, stand_in_cuda):
    project.write("train.py", TRAINING)
    script = """
        import sys, time, train

        def after_step(loss, step):
            print(f"step: {step} loss: {loss}", flush=True)
            time.sleep(0.3)

        x = float(sys.argv[1])
        assert abs(train.train(int(10 * x), x, after_step) - x) < 1e-9
    """
    project.write("script.py", script)
    trials = project.run(command="python script.py {x}", metric="loss", **SETTINGS)
    assert trials[0]["values"] == [pytest.approx(0.3 + 1 / 8)] and not repeats()
    _, *paused = stand_in_cuda.calls()
    assert paused and set(paused) <= {pid for *_, pid in steps()}
