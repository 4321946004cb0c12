"""Real scripts that know nothing of Sweeper end as if they had never been interrupted."""

import signal

import pytest

import sweeper
from tests.project import wait_until

CI = pytest.mark.ci
PRELUDE = """
import pathlib, signal, sys, time

file, stopping = pathlib.Path(sys.argv[1], "saved"), []
LOSSES = {1: 4, 2: 3, 3: 1, 4: 2}


def await_interruption(epoch):
    with open("epochs", "a") as trained:
        print(epoch, file=trained)
    if epoch == 3 and not pathlib.Path("waiting").exists():
        pathlib.Path("waiting").touch()
        while not stopping:
            time.sleep(0.01)
"""
RESUMES_WHOLE = """
for epoch in range(int(file.read_text()) + 1 if file.exists() else 1, 5):
    await_interruption(epoch)
    print(f"epoch {epoch} loss={LOSSES[epoch]}")
    file.write_text(str(epoch))
"""
SAVES_ON_SIGTERM = """
signal.signal(signal.SIGTERM, lambda *_: stopping.append(True))
for epoch in range(int(file.read_text()) + 1 if file.exists() else 1, 5):
    await_interruption(epoch)
    print(f"epoch {epoch} loss={LOSSES[epoch]}")
    if stopping:
        file.write_text(str(epoch))
        break
"""
SAVES_THEN_PRINTS = """
for epoch in range(int(file.read_text()) + 1 if file.exists() else 1, 5):
    file.write_text(str(epoch))
    await_interruption(epoch)
    print(f"epoch {epoch} loss={LOSSES[epoch]}")
"""
SAVES_NO_COUNTER = """
trained = int(file.read_text()) if file.exists() else 0
for epoch in range(1, 5):
    await_interruption(epoch)
    print(f"epoch {epoch} loss={LOSSES[epoch] - trained}")
    file.write_text(str(epoch))
"""
TAKES_SIGTERM_FOR_THE_END = """
signal.signal(signal.SIGTERM, lambda *_: stopping.append(True))
if not file.exists():
    for epoch in range(1, 5):
        await_interruption(epoch)
        print(f"epoch {epoch} loss={LOSSES[epoch]}")
        if stopping:
            break
    file.write_text(str(LOSSES[epoch]))
print(f"final loss={file.read_text()}")
"""


@pytest.mark.parametrize(
    ("script", "stop", "trained"),
    [
        pytest.param(RESUMES_WHOLE, signal.SIGKILL, "12334", id="resumes whole", marks=CI),
        pytest.param(SAVES_ON_SIGTERM, signal.SIGTERM, "1234", id="saves on SIGTERM"),
        pytest.param(
            SAVES_THEN_PRINTS, signal.SIGINT, "12341234", id="saves then prints", marks=CI
        ),
        pytest.param(SAVES_NO_COUNTER, signal.SIGKILL, None, id="saves no counter", marks=CI),
        pytest.param(
            TAKES_SIGTERM_FOR_THE_END, signal.SIGINT, "1231234", id="ends on SIGTERM", marks=CI
        ),
    ],
)
def test_an_interrupted_script_gives_the_values_of_a_whole_run(project, script, stop, trained):
    project.write("train.py", PRELUDE + script)
    metric = {"name": "loss", "reduce": "best"}
    project.config(command="python train.py {trial_dir}", metric=metric, n_trials=1)
    sweep = project.start()
    wait_until((project.path / "waiting").exists)
    readings = project.path / "sweeps/demo/trials/0000/checkpoints/readings.jsonl"
    wait_until(lambda: readings.read_text().count("value") == 2)
    sweep.send_signal(stop)
    assert sweep.wait() == (-stop if stop == signal.SIGKILL else 128 + stop)
    wait_until(lambda: not project.processes())
    project.sweep("resume", "sweeps/demo")
    (trial,) = sweeper.load_study("sweeps/demo").trials
    assert (trial.value, trial.intermediate_values) == (1, {0: 4, 1: 3, 2: 1, 3: 2})
    assert trained != "1234" or project.trials()[0]["attempts"] == 2
    # A script that is started over runs on until the kill reaches it.
    assert not trained or "".join((project.path / "epochs").read_text().split()) == trained
