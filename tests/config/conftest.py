import pytest

from sweeper.config.loading import load_config
from sweeper.errors import ConfigError


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "train.py").write_text("raise SystemExit('a config must not import this')")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def load(folder):
    def load(content, overrides=None):
        path = folder / "config.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config(path.relative_to(folder), overrides or {})

    return load


@pytest.fixture
def mistakes(load):
    def mistakes(*arguments):
        with pytest.raises(ConfigError) as caught:
            load(*arguments)
        return str(caught.value).split("\n")

    return mistakes
