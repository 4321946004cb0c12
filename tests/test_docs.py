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

import sweeper
from sweeper.cli import app
from sweeper.config import algorithms
from sweeper.config.loading import load_config, parse_assignments
from sweeper.config.setting_warnings import warnings_about
from sweeper.config.settings import KEYS, Settings, Trait, keys_that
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


def text_of(name):
    return (REPOSITORY / "docs" / name).read_text(encoding="utf-8")


def rows_of(name, heading):
    """The cells of each row, in the page's tables whose first column has this heading."""
    rows = []
    for block in text_of(name).split("\n\n"):
        if block.startswith(f"| {heading} |"):
            rows += [line.strip("| ").split(" | ") for line in block.splitlines()[2:]]
    return rows


def names_in(text):
    return re.findall(r"`([^`\n]+)`", text)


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
    assert warnings_about(load_config(Path("demo.yaml"), cwd=tmp_path)) == []


@each(command_lines())
def test_a_shown_command_is_parsed_and_names_real_settings(text):
    _, name, *arguments = shlex.split(text, comments=True)
    command = COMMANDS[name]
    given = command.make_context(name, arguments).params
    changes = parse_assignments(given.get("sets") or given.get("assignments") or ())
    assert {key.partition(".")[0] for key in changes} <= Settings.model_fields.keys()
    if str(config := given.get("config") or given.get("path")).startswith("configs/"):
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


def test_the_manual_stays_under_20_000_words():
    pages = [page for page in PAGES if page.name != "CHANGELOG.md"]
    assert sum(len(page.read_text(encoding="utf-8").split()) for page in pages) < 20_000


@pytest.mark.parametrize("page", sorted(REPOSITORY.glob("docs/*.md")), ids=lambda page: page.name)
def test_a_page_has_an_example_before_its_first_section(page):
    first = next(t for t in tokens_of(page) if t.type == "fence" or t.tag == "h2")
    assert first.type == "fence"


def test_the_reference_gives_each_command_exactly_its_flags():
    documented = {}
    for usage, _ in rows_of("commands.md", "command"):
        documented[usage.strip("`").split()[1]] = set(re.findall(r"(?<=[ \[])-[\w-]+", usage))
    for flags, commands, _ in rows_of("commands.md", "flag"):
        for command in names_in(commands):
            documented[command] |= {flag.split()[0] for flag in names_in(flags)}
    declared = {
        name: {max(p.opts, key=len) for p in command.params if p.param_type_name == "option"}
        for name, command in COMMANDS.items()
    }
    assert documented == declared


def test_the_reference_has_exactly_the_declared_settings():
    documented = [key.strip("`") for key, *_ in rows_of("configuration.md", "key")]
    assert sorted(documented) == sorted(KEYS)


def test_the_reference_gives_the_declared_defaults(tmp_path):
    """Where a default is one value, it must be what a config without that key gets."""
    (tmp_path / "demo.yaml").write_text("objective: package.module:function")
    declared = load_config(Path("demo.yaml"), cwd=tmp_path).to_plain()
    compared = []
    for key, default, *_ in rows_of("configuration.md", "key"):
        if match := re.fullmatch(r"`([^`/]+)`|(\d+)|none", default.partition(";")[0]):
            key, value = key.strip("`"), match[1] or match[2] or "null"
            read = load_config(
                Path("demo.yaml"), parse_assignments([f"{key}={value}"]), cwd=tmp_path
            )
            assert read.to_plain()[key] == declared[key], key
            assert value != "null" or not declared[key], key
            compared.append(key)
    assert "max_failures" in compared


@pytest.mark.parametrize(
    ("heading", "declared"), [("sampler", algorithms._SAMPLERS), ("pruner", algorithms._PRUNERS)]
)
def test_the_reference_gives_each_sampler_and_pruner_its_options(heading, declared):
    rows = rows_of("configuration.md", heading)
    documented = {name.strip("`"): set(names_in("".join(rest))) for name, *rest in rows}
    assert documented.keys() == declared.keys() - {algorithms.WANDB_HYPERBAND}
    for name, options in documented.items():
        assert declared[name].options.keys() <= options, name


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("failures.md", [outcome.value for outcome in record.Outcome]),
        ("steering.md", keys_that(Trait.STEERABLE)),
        ("resuming.md", keys_that(Trait.DECIDES_RESULTS)),
        ("python.md", [f"sweeper.{name}" for name in sweeper.__all__ if name != "Sweeper"]),
    ],
)
def test_a_page_names_all_that_is_declared_for_its_topic(page, names):
    documented = {name.partition("(")[0] for name in names_in(text_of(page))}
    assert set(names) - documented == set()


def test_every_stored_key_is_described():
    page = text_of("study-folder.md")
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
