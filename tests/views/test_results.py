import csv
import json

from sweeper.views.status import status_json
from tests.project import wait_until


def rows(folder):
    with (folder / "trials.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def with_files(folder):
    return sorted(int(path.parents[1].name) for path in folder.glob("trials/*/files/model.txt"))


def test_a_sweep_hands_over_its_results_while_it_runs_and_at_its_end(project):
    project.config(
        """
        import os, time

        def objective(trial):
            x = trial.suggest_float("x", -10, 10)
            trial.set_user_attr("note", "=1+1")
            (trial.dir / "model.txt").write_text(str(x))
            trial.report(x, 0)
            if x > 8:
                raise ValueError("too large")
            while trial.number == 5 and not os.path.exists("go"):
                open("waiting", "w").close()
                time.sleep(0.02)
            return x
        """,
        n_trials=6,
        enqueue=[{"x": x} for x in (3, -1, 9, 2, 10, -10)],
        pruner="none",
        keep_best=2,
        quiet=True,
    )
    folder = project.path / "sweeps/demo"
    sweep = project.start()
    wait_until((project.path / "waiting").exists)
    wait_until(lambda: with_files(folder) == [1, 3, 5])
    wait_until(lambda: (folder / "trials.csv").exists() and len(rows(folder)) == 6)
    assert rows(folder)[5]["outcome"] == "running"
    assert json.loads((folder / "best.json").read_text())["number"] == 1
    assert float((folder / "best/model.txt").read_text()) == -1

    project.write("go", "")
    assert sweep.wait() == 0
    assert with_files(folder) == [1, 5]
    for kept in ("output.log", "metrics.jsonl"):
        assert len(list(folder.glob(f"trials/*/{kept}"))) == 6
    assert json.loads((folder / "best.json").read_text()) == project.status()["best"]
    assert float((folder / "best/model.txt").read_text()) == -10
    assert [row["value"] for row in rows(folder)] == ["3.0", "-1.0", "", "2.0", "", "-10.0"]
    attributes = {name: cell for name, cell in rows(folder)[2].items() if "user_attrs" in name}
    assert attributes == {"user_attrs_note": "'=1+1"}

    summary = sweep.output()
    assert summary.startswith("demo finished after 6 trials\n  4 complete, 2 error\n")
    assert "Best value: -10, in trial 5\n  x  -10\n" in summary
    assert "2 × error, such as trial 2: ValueError: too large" in summary
    assert all(name in summary for name in ("best/", "best.json", "trials.csv", "report.html"))
    assert project.sweep("status", "demo.yaml").stdout == summary


def test_several_objectives_hand_over_the_pareto_front(sweeps, capsys):
    directions = ["minimize", "maximize"]
    sweeps.run(lambda t: (t.number, [1, 0, 2][t.number]), direction=directions, n_trials=3)
    front = json.loads((sweeps.folder / "best.json").read_text())
    assert front == status_json(sweeps.study)["pareto"]
    assert [result["number"] for result in front] == [0, 2]
    assert "Pareto front: 2 trials (minimize, maximize)" in capsys.readouterr().out
