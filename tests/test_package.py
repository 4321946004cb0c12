import importlib.util
import inspect
import subprocess
import sys
import sysconfig
import venv

import optuna
import pytest
import tomlkit

import sweeper
from sweeper.config.settings import Settings
from tests.project import REPOSITORY


def test_the_public_names_are_these_and_all_load():
    names = "ConfigError SweepFailed Sweeper SweeperError Trial current_trial"
    names += " explain load_metrics load_study"
    assert [getattr(sweeper, name).__name__ for name in dir(sweeper)] == names.split()


def test_every_setting_is_a_keyword_that_help_and_notebooks_show():
    shown = inspect.signature(sweeper.Sweeper).parameters.keys()
    assert shown >= {*Settings().to_plain(), "study", "callbacks", "carry_globals"}


def test_optuna_is_held_to_the_minor_version_whose_private_names_are_used():
    project = tomlkit.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    major, minor = map(int, optuna.__version__.split(".")[:2])
    assert f"optuna>={major}.{minor},<{major}.{minor + 1}" in project["dependencies"]


@pytest.mark.slow
@pytest.mark.parametrize("how", ["wheel", "git"])
def test_an_installed_copy_runs_a_sweep(project, tmp_path, monkeypatch, how):
    pytest.importorskip("build")
    monkeypatch.delenv("PYTHONPATH", raising=False)  # It may lead to the checkout.
    if not (REPOSITORY / ".git").exists():
        pytest.skip("needs a git checkout")
    source = f"git+{REPOSITORY.as_uri()}"
    if how == "wheel":
        subprocess.run(["git", "clone", "-q", REPOSITORY, tmp_path / "clone"], check=True)
        project.python("-m", "build", tmp_path / "clone", "--outdir", tmp_path / "dist")
        (source,) = (tmp_path / "dist").glob("*.whl")

    # The dependencies are borrowed. A path file does not bring the checkout's editable install.
    home = tmp_path / "environment"
    venv.create(home)
    python = home / "bin" / "python"
    pip = [sys.executable, "-m", "pip", "--python", python]
    subprocess.run([*pip, "install", "-q", "--no-deps", source], check=True)
    (packages,) = home.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    source = """
        import sweeper, sweeper_workers

        def objective(trial):
            return all("environment" in m.__file__ for m in (sweeper, sweeper_workers))
    """
    config = project.config(source, n_trials=3)
    done = subprocess.run([home / "bin" / "sweep", "start", config], capture_output=True, text=True)
    assert "warning" not in done.stderr
    assert [trial["values"] for trial in project.trials()] == [[1]] * 3
    assert (project.path / "sweeps/demo/report.html").stat().st_size > 10**6

    # An `__init__.py` would hide the other plugins of Hydra.
    assert [path.name for path in packages.glob("hydra_plugins/*.py")] == ["sweeper_plugin.py"]
    if how == "wheel" and importlib.util.find_spec("hydra"):
        source = """
            import hydra, sys

            @hydra.main(version_base="1.3")
            def main(cfg):
                plugin = sys.modules["hydra_plugins.sweeper_plugin"]
                return cfg.x + ("environment" in plugin.__file__)

            main()
        """
        sweep = ["-m", "hydra/sweeper=sweeper", "hydra.sweeper.sampler=grid", "+x=1,2"]
        subprocess.run([python, project.write("app.py", source), *sweep], check=True)
        assert sorted(trial["values"] for trial in project.trials("sweeps/app")) == [[2], [3]]
