import json
import textwrap
from pathlib import Path

import pytest

from sweeper.config.loading import load_config, parse_assignments, settings_from
from sweeper.errors import ConfigError


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Loads a sweep file, and checks that study.json could hold the result."""
    (tmp_path / "train.py").touch()
    monkeypatch.chdir(tmp_path)

    def load(text, *assignments):
        Path("sweep.yaml").write_text(textwrap.dedent(text).lstrip("\n"))
        settings = load_config(Path("sweep.yaml"), parse_assignments(assignments))
        assert settings_from(json.loads(json.dumps(settings.to_plain()))) == settings
        return settings

    return load


@pytest.fixture
def mistakes(load):
    def mistakes(*arguments):
        with pytest.raises(ConfigError) as caught:
            load(*arguments)
        return str(caught.value).split("\n")

    return mistakes
