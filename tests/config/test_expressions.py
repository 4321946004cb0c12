"""`derived` and `require`."""

import contextlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sweeper.config.expressions import Absent, derive, read_expression
from sweeper.config.readers import Invalid

START = """command: x {overrides}
space:
  lr: {low: 1e-4, high: 1e-1, log: true}
  +model.max-depth: [2, 3]
  optimizer: [adam, sgd]
  momentum: {low: 0.5, high: 0.9, when: {optimizer: sgd}}
"""
VALUES = {"lr": 0.01, "+model.max-depth": 3, "optimizer": "adam", "trial_dir": "t", "seed": 7}


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("lr / 10", 0.001),
        ("2 ** model.max_depth", 8),
        ("max(1, round(sqrt(lr) * 25))", 2),
        ('f"{trial_dir}/run-{lr:.0e}"', "t/run-1e-02"),
        ("1 - momentum if optimizer == 'sgd' else None", None),
        ("optimizer in ('adam', 'adamw') and not exists(trial_dir + '/last.pt')", True),
        ("[model.max_depth] * 2", [3, 3]),
        ("seed", 7),
        (16, 16),
        (True, True),
    ],
)
def test_an_expression_gives_what_python_would(text, value):
    assert derive({"seed": read_expression(text)}, VALUES) == {"seed": value}


def test_values_may_need_each_other_in_any_order_and_are_absent_with_their_parameter(load):
    derived = load(START + "derived: {a: b + 1, b: model.max_depth, c: momentum, d: c * 2}").derived
    assert derive(derived, VALUES) == {"a": 4, "b": 3}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("derived: {a: lrr / 10}", "`lrr` is not known; did you mean `lr`?"),
        ("derived: {a: cosine}", "put it in quotes"),
        ("derived: {a: b, b: a}", "is a cycle"),
        ("derived: {lr: 1}", "rename"),
        ("derived: {a: open('x')}", "`open` cannot be called"),
        ("derived: {a: optimizer.upper()}", "cannot be called"),
        ("derived: {a: __import__('os')}", "cannot be called"),
        ("derived: {a: lr.__class__}", "is not known"),
        ("derived: {a: (1).real}", "is not allowed"),
        ("derived: {a: '[x for x in (1, 2)]'}", "is not allowed"),
        ("derived: {a: 2 ^ 3}", "write `**`"),
        ("derived: {a: 9 ** 9 ** 9}", "too large"),
        ("derived: {a: 10 ** 10 ** model.max_depth}", "too large"),
        ("derived: {a: optimizer * 10 ** 9}", "too large"),
        ("derived: {a: 'round(1, -10 ** 9)'}", "too large"),
        ("derived: {a: 'f\"{lr:999999999}\"'}", "is not allowed"),
        ("derived: {a: optimizer / 2}", "cannot be worked out"),
        ("derived: {a: lr /}", "is not an expression"),
        ("require: [lr > 1]", "none of 10,000 random draws"),
        ("require: [trial_number > 1]", "only parameters"),
        ("require: model.max_depth % 2", "is no condition"),
        ("require: momentum", "is no condition"),
        ("require: [lr = 1]", "is not an expression"),
        ("enqueue: [{lr: 0.1}]\nrequire: lr < 0.01", "breaks `lr < 0.01`"),
    ],
)
def test_a_bad_expression_is_refused_with_its_line(mistakes, line, message):
    first, *_ = mistakes(START + line)
    assert first.startswith("config.yaml:7: ") and message in first


def test_a_requirement_holds_for_a_trial_that_lacks_its_parameter(load):
    required = load(START + "derived: {rest: 1 - momentum}\nrequire: rest < 0.2").requirements
    unmet = [
        required.first_unmet(VALUES | more) for more in ({}, {"momentum": 0.9}, {"momentum": 0.5})
    ]
    assert [each and each.text for each in unmet] == [None, None, "rest < 0.2"]


PARTS = "lr optimizer 0 9 999 1e308 'a' ( ) [ ] , + - * / // % ** < == if else max round . f'{lr}'"


@given(st.lists(st.sampled_from(PARTS.split()), max_size=9).map(" ".join))
def test_any_text_gives_pythons_value_or_a_message(text):
    with contextlib.suppress(Invalid, Absent):
        value = read_expression(text).evaluate(VALUES)
        assert json.dumps(value) == json.dumps(eval(f"({text}\n)", dict(VALUES)))
