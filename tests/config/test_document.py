import json
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sweeper.config.document import parse
from sweeper.config.loading import load_config, read_values
from sweeper.config.readers import Invalid
from sweeper.errors import ConfigError

HEAD = "objective: train.py:f\n"
CLEAN = f"""{HEAD}direction: maximize
n_trials: 1000
objective_args: {{note: café 🙂}}
space:
  lr: {{low: 0.00001, high: 0.1, log: true}}
  decay: {{low: 0.00001, high: 0.5, log: true}}
"""
AS_SAVED = {
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "cr": CLEAN.replace("\n", "\r"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "no-break spaces": CLEAN.replace(": ", ":\xa0").replace("  ", "\xa0\xa0"),
    "markers": f"---\n{CLEAN}---\n",
    "numbers": CLEAN.replace("0.00001", "1e-5").replace("1000", "1_000"),
    "quoted numbers": CLEAN.replace("0.00001", '"1e-5"').replace("1000", "'1000'"),
    "words": CLEAN.replace("maximize", "Maximize").replace("true", "yes"),
    "merge": CLEAN.replace("lr:", "lr: &lr").replace(
        "low: 0.00001, high: 0.5, log: true", "<<: *lr, high: 0.5"
    ),
    "json": json.dumps(parse(CLEAN).values, separators=(",", ":")),
    "json with tabs": json.dumps(parse(CLEAN).values, indent="\t"),
}


@pytest.mark.parametrize("form", AS_SAVED)
def test_a_config_as_people_save_it_equals_the_clean_one(load, form):
    assert load(AS_SAVED[form]) == load(CLEAN)


def test_text_stays_as_it_was_written(load):
    loaded = load(
        "command: [python, x.py, 1.10, 1e-5, true]\nname: 007\nenv: {V: 1.10, ON: true}\n"
        "space: {a: [no, 2024-01-01, '16']}"
    )
    assert loaded.command == ("python", "x.py", "1.10", "1e-5", "true")
    assert (loaded.name, loaded.env) == ("007", {"V": "1.10", "ON": "true"})
    assert loaded.space["a"].points() == ("no", "2024-01-01", "16")


def doubling(first, template):
    return f"a0: &a0 {first}\n" + "".join(
        f"a{n + 1}: &a{n + 1} {template.replace('*', f'*a{n}')}\n" for n in range(40)
    )


REFUSED = {
    "config.yaml: is empty": "# nothing\n",
    "config.yaml:1: must hold `key: value`": "- a\n",
    "config.yaml:3: seed: is already set on line 2": f"{HEAD}seed: 1\nseed: 2",
    "config.yaml:2: is not UTF-8": f"{HEAD}name: café".encode("latin-1"),
    "config.yaml:2: holds the control character U+001B": f"{HEAD}name: \x1b[2J",
    "U+0000; save the file as UTF-8": HEAD.encode("utf-32"),
    "config.yaml:1: holds the control character U+0000; save": HEAD.encode("utf-16-le"),
    "config.yaml:3: a second document": f"{HEAD}---\nseed: 1",
    "config.yaml:1: the tag `python/name:os.getcwd`": "seed: !!python/name:os.getcwd ''",
    "undefined alias": "seed: *nowhere",
    "spaces in place of tabs": "space:\n\ta: [1]",
    "remove Markdown's": f"```yaml\n{HEAD}```",
    "begin comments with `#`": '{\n// note\n"seed": 1}',
    "larger than 1 MiB": "#" * (2**20 + 1),
    "more than 50,000 values": doubling("[1]", "[*, *]"),
    "with its aliases written out": doubling("{a: 1}", "{<<: [*, *]}"),
    "10,000,000 characters": doubling("x" * 10_000, "[*, *]"),
    "does an alias hold itself": "a: &a [*a]",
    "nested more than 50 deep": "a:\n " + "- " * 2000,
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(mistakes, message):
    (line,) = mistakes(REFUSED[message])
    assert message in line


@pytest.mark.parametrize(("name", "message"), [("no.yaml", "no such file"), (".", "cannot be")])
def test_a_path_that_is_no_file_is_refused(folder, name, message):
    with pytest.raises(ConfigError, match=message):
        load_config(Path(name))


def test_values_can_be_read_without_validation(folder):
    (folder / "other.yaml").write_text("method: bayes")
    assert read_values(folder / "other.yaml") == {"method": "bayes"}


# In YAML, a key has at most 1,024 characters, and JSON spells some characters with 12.
KEYS = st.text(max_size=80)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.recursive(
        st.none() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
        lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner),
        max_leaves=8,
    )
)
def test_any_json_reads_as_json_does(value):
    assert parse(json.dumps({"key": value})).values == {"key": value}


PIECES = [*"[]{},:#'\"\\|>?=_\n\t ", "- ", ": ", "&a ", "*a", "<<: ", "!!int ", "0x", "1", "%YAML "]


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(st.sampled_from(PIECES), max_size=12).map("".join))
def test_any_text_is_read_or_refused(text):
    with suppress(Invalid):
        parse(text)
