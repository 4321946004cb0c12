"""Words the doubts about a printed metric, each with the settings that settle it."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence

from sweeper_workers.command.reading.line_kinds import QUALIFIER, TOTAL, Context
from sweeper_workers.command.reading.scanning import (
    BAR_START,
    COUNTER,
    NAME_START,
    NUMBER,
    SPLITS,
    Match,
    captured_number,
    excerpt,
    is_same_value,
    parse_number,
)
from sweeper_workers.protocol.job import Metric

Setting = Callable[[Metric], str]
"""Gives the line of the config in which this metric replaces the one that is being read."""

_MAX_KINDS = 6
_START = r"(?<![\w/])"
"""Keeps a pattern for `loss` from reading `val_loss` or `train/loss`."""
_ANY_NUMBER = re.compile(rf"(?<![\w.]){NUMBER}")
_ENDING = re.compile(rf"(?<=[=:] ){NUMBER}(?=\s*%?\s*$)")
_GROUPS = (r"(\S+)", r"(-?[\d.]+(?:e[-+]?\d+)?|nan|inf)", r"(-?[\d.,]+(?:[eE][-+]?\d+)?|nan|inf)")

# These match what follows a number.
_MORE = re.compile(
    r"(?:%?\s*(?:/|[-=]+>|→)\s*|[:,._-]|\s?[x\xd7*]\s?(?=10))(?=-?\.?\d)"
    rf"|%?\s*[(\[]\s*(?={NUMBER}%?\s*[)\]])"
    rf"|\s+(?={NUMBER}\s*$)"
    r"|[BT]\b"
)
_NEXT_IN_LIST = re.compile(rf"[,\s]+(?={NUMBER})")
_UNIT = re.compile(r"\s?([mµun]?s|min|h|[kKMG]i?B)\b(?![=:/])")


class Misreadings:
    """Notices values that are read only in part, and words doubts. It tests each pattern."""

    def __init__(self, metric: Metric) -> None:
        self._metric = metric
        self._name = metric.name
        self._whole_name = re.compile(rf"{NAME_START}{re.escape(metric.name)}(?![\w/-])")
        self._units: dict[str, Match] = {}
        self._partly_read: tuple[Match, int] | None = None
        self._unread: list[str] = []

    def note(self, match: Match) -> None:
        """Look at what follows a value that counts."""
        # A table's cell has no name before it.
        if self._metric.pattern or self._partly_read or match.name_at == match.number[0]:
            return
        line, (start, end) = match.line, match.number
        if unit := _UNIT.match(line, end):
            self._units.setdefault(unit[1], match)
        in_list = "[" in line[match.name_at + len(self._name) : start]
        more = _MORE.match(line, end) or (_NEXT_IN_LIST.match(line, end) if in_list else None)
        if not more:
            return
        if other := re.compile(NUMBER).match(line, more.end()):
            is_count = more[0].isspace() and other[0].isdigit() and "." in line[start:end]
            percent = round(parse_number(other[0]) / 100, 12)
            is_percentage = line.startswith("%", other.end()) and "(" in more[0]
            if (is_count and not in_list) or (
                is_percentage and is_same_value(match.value, percent)
            ):
                return
        self._partly_read = match, more.end()

    def note_unread(self, line: str) -> None:
        """Keep a line that has the name but gave no value, and the line after it."""
        if self._name in line and self._whole_name.search(line):
            if not self._unread or not self._number_beside_name(self._unread[0]):
                self._unread = [line]
        elif len(self._unread) == 1 and any(character.isalnum() for character in line):
            self._unread.append(line)

    def advice(self, setting: Setting) -> str | None:
        """For a metric that was never read: a line that has its name, and how to read that."""
        if not self._unread:
            return None
        line, *below = self._unread
        name = self._whole_name.search(line)
        assert name
        said = f"it printed `{excerpt(line, name.start())}`"
        if number := self._number_beside_name(line):
            if number.start() > name.start():
                # The first number may be a constant, as in `on the 10000 test images: 54`.
                last = _ENDING.search(line, number.end())
                if last and not COUNTER.search(line, number.end()):
                    number = last
                start, end = _escape(self._name) + _shape(line[name.end() : number.start()]), ""
            else:
                start, end = "", _shape(line[number.end() : name.start()]) + _escape(self._name)
        elif below and (numbers := list(_ANY_NUMBER.finditer(line := below[0]))):
            number = min(numbers, key=lambda each: abs(sum(each.span()) - sum(name.span())))
            said += f" and then `{excerpt(line, number.start())}`"
            if line[: number.start()].rstrip().endswith((":", "=")):
                return said  # The number has a name of its own.
            start = "^" + _shape(line[: number.start()])
            end = _shape(line[number.end() :].rstrip()) + r"\s*$"
        else:
            return said
        value = parse_number(number[0])
        if not (metric := self._with_pattern([(start, end)], line, value)):
            return said
        return f"{said}; to read {value:g} from that, write `{setting(metric)}`"

    def _number_beside_name(self, line: str) -> re.Match[str] | None:
        name = self._whole_name.search(line := BAR_START.sub("", line))
        if not name:
            return None
        before = list(_ANY_NUMBER.finditer(line, 0, name.start()))
        return _ANY_NUMBER.search(line, name.end()) or (before[-1] if before else None)

    def partly_read(self, setting: Setting) -> str | None:
        if len(self._units) > 1:
            lines = [f"  {excerpt(each.line, each.name_at)}" for each in self._units.values()]
            fix = "  Have the script print it in one unit."
            return "\n".join([f"`{self._name}` is printed in several units:", *lines, fix])
        if not self._partly_read:
            return None
        match, rest = self._partly_read
        line, start = match.line, match.number[0]
        text = [
            f"`{self._name}` is followed by more than one plain number:",
            f"  {excerpt(line, match.name_at)}",
        ]
        choices = [(start, match.value)]
        if other := re.compile(NUMBER).match(line, rest):
            choices.append((rest, parse_number(other[0])))
            if re.fullmatch(r"[-+]?\d+,\d+", whole := line[start : other.end()]):
                choices.insert(0, (start, float(whole.replace(",", "."))))
        for at, value in choices:
            before = _escape(self._name) + _shape(line[match.name_at + len(self._name) : at])
            if metric := self._with_pattern([(_START + before, "")], line, value):
                text += [f"    if {value:g} is meant, write", f"      {setting(metric)}"]
        return "\n".join([*text, "  For any other value, have the script print it as one number."])

    def missing_step(self, counters: Sequence[str], setting: Setting) -> str:
        text = [
            f"the command never printed a value for `{self._metric.step}`, the metric's `step`:"
        ]
        for step in (*counters, None):
            purpose = f"to use its `{step}`" if step else "to count the metric's values"
            metric = self._metric.model_copy(update={"step": step})
            text += [f"  {purpose}, write", f"    {setting(metric)}"]
        return "\n".join(text)

    def several_kinds(self, rivals: Sequence[Match], setting: Setting) -> str:
        text = [f"`{self._name}` is printed in several kinds of line, and only one can be tuned:"]
        for match in rivals[:_MAX_KINDS]:
            under = f" (under `{match.heading}`)" if match.heading else ""
            text.append(f"  {excerpt(match.line, match.name_at)}{under}")
            if metric := self._reading_only(match, rivals):
                is_part = match.batch and match.batch[0] < match.batch[1] - 1
                what = f"{match.value:g}{', the mean of only some batches' * bool(is_part)}"
                text += [f"    to read {what}, write", f"      {setting(metric)}"]
        fix = "  For any other value, such as a mean, have the script print it under its own name."
        return "\n".join([*text, fix])

    def wrong_split(
        self, match: Match, split: str, held_out: Mapping[str, Match], setting: Setting
    ) -> str:
        kind = "validation" if split == "test" else "held-out"
        text = [f"`{self._name}` seems to be of the {split} data, and there is a {kind} value too:"]
        for name, other in held_out.items():
            line = setting(self._metric.model_copy(update={"name": name}))
            text.append(f"  {excerpt(other.line, other.name_at)}")
            is_test = "test" in f"{name.lower()} {Context.of(other, name).split}"
            text += [
                f"    to tune {'the test score ' * is_test}{other.value:g}, write",
                f"      {line}",
            ]
        text.append(f"  {excerpt(match.line, match.name_at)}")
        if metric := self._reading_only(match, list(held_out.values())):
            text += [f"    to tune {match.value:g} all the same, write", f"      {setting(metric)}"]
        else:
            text.append(f"    to tune {match.value:g} all the same, give `metric` a `pattern`")
        return "\n".join(text)

    def _reading_only(self, match: Match, rivals: Sequence[Match]) -> Metric | None:
        """The metric with a name or a pattern that reads this kind of line, and no other."""
        line = match.line
        others = [other for other in rivals if other.line is not line]
        qualifier = QUALIFIER.search(line, max(0, match.name_at - 60), match.name_at)
        if qualifier and not self._metric.pattern:
            name = qualifier[0] + self._name
            is_plain = re.fullmatch(SPLITS, qualifier[1], re.I)
            if is_plain and line.count(name) == 1 and not any(name in o.line for o in others):
                return self._metric.model_copy(update={"name": name})
        printed = re.compile(NUMBER).match(line, match.number[0])
        value = parse_number(printed[0]) if printed else match.value
        # A percentage is printed with fewer digits than it is read with.
        value = value if line[match.number[1] - 1] == ")" else match.value
        candidates = list(self._candidates(match, others))
        metric = self._with_pattern(candidates, line, value, [other.line for other in others])
        if not metric and any(each.heading for each in (match, *others)):
            # A path in a heading may change from one trial to the next.
            heading = r"\S+".join(map(_shape, re.split(r"\S*/\S*", match.heading)))
            above = [(rf"^{heading}\n.*?{a.lstrip('^')}", b) for a, b in candidates]
            texts = [f"{other.heading}\n{other.line}" for other in others]
            metric = self._with_pattern(above, f"{match.heading}\n{line}", value, texts)
        # A pattern reads a running mean in every line, and only the last is whole.
        only_last = {"reduce": "last", "window": None}
        return metric.model_copy(update=only_last) if metric and match.batch else metric

    def _candidates(self, match: Match, others: Sequence[Match]) -> Iterator[tuple[str, str]]:
        """What may stand before and after the number in a pattern, the most telling first."""
        line = match.line
        if match.name_at < match.number[0]:
            name = _escape(self._name) + _shape(
                line[match.name_at + len(self._name) : match.number[0]]
            )
            before = line[: match.name_at]
            if qualifier := QUALIFIER.search(before[-60:]):
                yield rf"\b{_escape(qualifier[0])}{name}", ""
            name = _START + name
            for word in self._telling_words(match, before):
                yield rf"\b{_escape(word)}\b.*?{name}", ""
            for word in re.findall(rf"(?i)\b(?:{SPLITS})\b", line[match.number[1] :]):
                yield name, rf".*\b{word}\b"
            foreign = {word for other in others for word in self._telling_words(other, other.line)}
            if foreign := {word for word in foreign if word not in line}:
                yield rf"^(?!.*\b(?:{'|'.join(map(_escape, sorted(foreign)))})\b).*?{name}", ""
            yield name, ""
            for total in sorted(TOTAL.findall(line[match.number[1] :]), key=float, reverse=True):
                yield name, rf".*/ ?{total}\b"
            for total in TOTAL.findall(before)[::-1]:
                yield rf"/ ?{total}\b.*?{name}", ""
        yield "^" + _shape(line[: match.number[0]]), ""

    def _telling_words(self, match: Match, text: str) -> list[str]:
        """The words of a line that tell its kind, as they are spelled in `text`."""
        context = Context.of(match, self._name)
        part = [r"[\s:=#_]*".join(context.part)] if context.part else []
        labels = map(re.escape, sorted(context.labels - {*context.part}))
        sought = [SPLITS, *part, *labels, *map(re.escape, sorted(context.counters))]
        return [word for each in sought for word in re.findall(rf"(?i)\b(?:{each})\b", text)[::-1]]

    def _with_pattern(
        self,
        candidates: Sequence[tuple[str, str]],
        line: str,
        value: float,
        others: Sequence[str] = (),
    ) -> Metric | None:
        """With the first pattern that reads just `value` from the line and nothing from the others.

        A candidate is what comes before the number's group, and what comes after it.
        """

        def values(pattern: str, text: str) -> list[float]:
            found = map(captured_number, re.finditer(pattern, text))
            return [each for each in found if each is not None]

        for pattern in (start + group + end for start, end in candidates for group in _GROUPS):
            is_right = len(pattern) <= 300 and repr(values(pattern, line)) == repr([value])
            if is_right and not any(values(pattern, other) for other in others):
                return self._metric.model_copy(update={"pattern": pattern})
        return None


def config_line(metrics: Sequence[Metric], goal: str | None = None) -> str:
    """The `metric` setting in YAML. A W&B sweep file has its `goal` in there too."""

    def spelled(value: object) -> str:
        text = str(value)
        is_word = re.fullmatch(r"[A-Za-z_][\w./@-]*(?: [\w./@-]+)*", text)
        is_keyword = text.lower() in ("true", "false", "null", "yes", "no", "on", "off")
        is_plain = not isinstance(value, str) or (is_word and not is_keyword)
        return text if is_plain else "'" + text.replace("'", "''") + "'"

    def mapping(metric: Metric) -> str:
        given = metric.model_dump(exclude_defaults=True)
        given |= {"reduce": metric.reduce, "goal": goal} if goal else {}
        return "{" + ", ".join(f"{key}: {spelled(value)}" for key, value in given.items()) + "}"

    listed = ", ".join(map(mapping, metrics))
    return f"metric: {listed}" if len(metrics) == 1 else f"metric: [{listed}]"


def _shape(text: str) -> str:
    """A pattern for this text with any numbers in it, and any amount of space."""
    parts = re.split(r"((?<=\w)\s+(?=[-+.\w]|$)|\s+|(?<![\w.@])[-+]?\d[\d.]*(?:e[-+]?\d+)?)", text)
    pattern = ""
    for index, part in enumerate(parts):
        if index % 2 == 0:
            # Numbers are often padded after a bracket, as in `[ 9/39]`.
            pattern += _escape(part) + r"\s*" * part.endswith(("(", "["))
        elif part.isspace():
            follows_word = "".join(parts[index - 2 : index] or parts[:index])[-1:].isalnum()
            pattern = pattern.removesuffix(r"\s*") + (r"\s+" if follows_word else r"\s*")
        else:
            pattern += r"[-+.\de]+"
    return pattern


def _escape(text: str) -> str:
    """As `re.escape`, but it leaves spaces and hyphens as they are, for people to read."""
    return re.sub(r"[][\\.^$*+?{}|()]", r"\\\g<0>", text)
