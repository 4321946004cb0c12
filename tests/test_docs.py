"""The configs, commands, code and links that the manual shows are valid for this version."""

import re
import shlex
from functools import cache
from pathlib import Path
from typing import NamedTuple

import pytest
import typer.main
from markdown_it import MarkdownIt
from pydantic import BaseModel
from ruamel.yaml import YAML

from sweeper.cli import app
from sweeper.config.loading import load_config, parse_assignments
from sweeper.config.settings import Settings
from sweeper.study import manifest, record

REPOSITORY = Path(__file__).parents[1]
PAGES = [*sorted(REPOSITORY.glob("*.md")), *sorted(REPOSITORY.glob("docs/*.md"))]
COMMANDS = typer.main.get_command(app).commands
HYDRA_KEYS = {"hydra", "callbacks"}
"""A YAML block with only these keys belongs to a Hydra application, and is no config of ours."""


class Example(NamedTuple):
    place: str
    text: str


@cache
def tokens_of(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def blocks(*languages):
    return [
        Example(f"{page.name}:{token.map[0] + 1}", token.content)
        for page in PAGES
        for token in tokens_of(page)
        if token.type == "fence" and token.info in languages
    ]


def inline_tokens(page):
    return [child for token in tokens_of(page) for child in token.children or ()]


def each(examples):
    assert examples
    return pytest.mark.parametrize("text", [pytest.param(t, id=place) for place, t in examples])


def configs():
    examples = blocks("yaml")
    return [one for one in examples if not YAML().load(one.text).keys() <= HYDRA_KEYS]


def command_lines():
    """The `sweep` lines of code blocks, and those in running text that name a study or a config."""
    lines = [
        Example(place, line.removeprefix("$ ").removesuffix("&"))
        for place, text in blocks("", "sh", "bash", "console")
        for line in text.replace("\\\n", " ").splitlines()
        if line.removeprefix("$ ").startswith("sweep ")
    ]
    return lines + [
        Example(page.name, token.content)
        for page in PAGES
        for token in inline_tokens(page)
        if token.type == "code_inline"
        and re.fullmatch(r"sweep \w+ (sweeps/|\S+\.yaml|STUDY|CONFIG)[^\[]*", token.content)
        and "KEY=VALUE" not in token.content
        and "TRIAL" not in token.content
    ]


def links_of(page):
    tokens = [*tokens_of(page), *inline_tokens(page)]
    html = "".join(token.content for token in tokens if token.type.startswith("html"))
    links = [token.attrs.get("href") or token.attrs.get("src") for token in tokens]
    links += re.findall(r'(?:src|href)="([^"]*)"', html)
    return [link for link in links if link and "://" not in link]


def anchors_of(page):
    """The names that GitHub gives to the page's headings."""
    tokens = tokens_of(page)
    titles = [tokens[i + 1].content for i, t in enumerate(tokens) if t.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


@each(configs())
def test_a_shown_config_is_read_with_no_mistake_or_warning(text, tmp_path):
    values = YAML().load(text)
    if not values.keys() & {"objective", "command"}:
        text += "objective: train.py:objective\n"
    (tmp_path / "train.py").write_text("def objective(trial): ...")
    (tmp_path / "base.yaml").write_text("optimizer: {lr: 0.1}\nmodel: {layers: [{width: 8}]}")
    (tmp_path / "demo.yaml").write_text(text, encoding="utf-8")
    assert load_config(Path("demo.yaml"), cwd=tmp_path).remarks == ()


@each(command_lines())
def test_a_shown_command_is_parsed_and_names_real_settings(text):
    _, name, *arguments = shlex.split(text, comments=True)
    command = COMMANDS[name]
    given = command.make_context(name, arguments).params
    changes = parse_assignments(given.get("sets") or given.get("assignments") or ())
    assert {key.partition(".")[0] for key in changes} <= Settings.model_fields.keys()
    if str(config := given.get("config")).startswith("configs/"):
        load_config(Path(config), changes, cwd=REPOSITORY)


@each(blocks("python"))
def test_shown_python_compiles(text):
    compile(text, "the manual", "exec")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings_that_exist(page):
    broken = []
    for link in links_of(page):
        path, _, anchor = link.partition("#")
        target = (page.parent / path).resolve() if path else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(link)
    assert broken == []


def test_the_readme_leads_to_every_page():
    readme = REPOSITORY / "README.md"
    linked = {REPOSITORY / link.partition("#")[0] for link in links_of(readme)}
    assert {*PAGES} - {readme} - linked == set()


def test_every_command_and_flag_is_in_the_reference():
    page = (REPOSITORY / "docs/commands.md").read_text(encoding="utf-8")
    flags = {option for c in COMMANDS.values() for p in c.params for option in p.opts}
    wanted = [*(f"`sweep {name}" for name in COMMANDS), *(f for f in flags if f.startswith("--"))]
    assert [text for text in wanted if text not in page] == []


def test_every_stored_key_is_described():
    page = (REPOSITORY / "docs/study-folder.md").read_text(encoding="utf-8")
    stored = [
        model
        for module in (manifest, record)
        for model in vars(module).values()
        if isinstance(model, type) and issubclass(model, BaseModel)
        if model.__module__ == module.__name__
    ]
    keys = {
        key
        for model in stored
        for key in (f.alias or name for name, f in model.model_fields.items())
    }
    assert "steering" in keys and [key for key in keys if f"`{key}`" not in page] == []
