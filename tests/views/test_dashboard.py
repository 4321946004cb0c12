import http.client
import json
import shlex
import sysconfig
from contextlib import closing, suppress
from pathlib import Path

import pytest

from tests.project import REPOSITORY, wait_until

pytestmark = pytest.mark.slow


def trials_served(port):
    connection = http.client.HTTPConnection("127.0.0.1", port)
    with suppress(ConnectionError), closing(connection):
        connection.request("GET", "/api/studies/0")
        return json.load(connection.getresponse())["trials"]


def test_the_documented_command_shows_a_running_study_with_its_reasons(project, reserved):
    pytest.importorskip("optuna_dashboard")
    page = (REPOSITORY / "docs/tracking.md").read_text().splitlines()
    program, *arguments = shlex.split(next(x for x in page if x.startswith("optuna-dashboard s")))
    project.config(
        """
        import os, time

        def objective(trial):
            if trial.number == 0:
                raise ValueError("no good")
            if trial.number == 1:
                return float("nan")
            open("waiting", "w").close()
            while not os.path.exists("go"):
                time.sleep(0.02)
            return 1
        """,
        n_trials=3,
    )
    sweep = project.start()
    wait_until((project.path / "waiting").exists)
    _, port = reserved.getsockname()
    reserved.close()
    script = Path(sysconfig.get_path("scripts"), program)
    project.background(script, *arguments, "--port", port, "--server", "wsgiref")

    trials = wait_until(lambda: trials_served(port))
    assert [trial["state"] for trial in trials] == ["Fail", "Pruned", "Running"]
    shown = [{pair["key"]: pair["value"] for pair in trial["user_attrs"]} for trial in trials]
    assert [attributes["sweeper_outcome"] for attributes in shown[:2]] == ["error", "diverged"]
    assert "ValueError: no good" in shown[0]["sweeper_reason"]

    project.write("go", "")
    assert sweep.wait() == 0
    wait_until(lambda: trials_served(port)[2]["state"] == "Complete")
