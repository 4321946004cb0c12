// The study's data, and how its values read as text.
"use strict";

const study = JSON.parse(document.getElementById("data").textContent);
const trials = study.trials;
const isNumber = (value) => typeof value === "number";

// A column is a named value of every trial. `of` gives null or undefined where a trial has none.
const objectives = study.objectives.map((objective, index) => ({
  ...objective,
  index,
  sign: objective.direction === "maximize" ? -1 : 1,
  of: (trial) => trial.values?.[index],
}));
const params = study.params.map((param, i) => ({ ...param, of: (trial) => trial.params[i] }));
const attributes = study.attributes.map((name, i) => ({
  name,
  of: (trial) => trial.attributes[i],
}));
const completed = trials.filter((trial) => trial.values?.every(isNumber));
const pruned = trials.filter((trial) => trial.outcome === "pruned" && isNumber(trial.report));

const valuesOf = (column, some = trials) => some.map(column.of).filter((value) => value != null);
const least = (values) => values.reduce((a, b) => Math.min(a, b), Infinity);
const most = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);
const counted = (count) => count.toLocaleString("en");
const collator = new Intl.Collator("en", { numeric: true });

function compare(a, b) {
  return isNumber(a) && isNumber(b) ? a - b : collator.compare(a, b);
}

function shown(value, digits = 5) {
  if (!isNumber(value) || (Number.isInteger(value) && Math.abs(value) < 1e15))
    return `${value ?? ""}`;
  const rounded = Number(value.toPrecision(digits));
  return Math.abs(rounded) < 1e-3 || Math.abs(rounded) >= 1e7
    ? rounded.toExponential()
    : `${rounded}`;
}

function shownSize(bytes) {
  return bytes < 2 ** 30
    ? `${(bytes / 2 ** 20).toFixed(0)} MiB`
    : `${(bytes / 2 ** 30).toFixed(1)} GiB`;
}

function shownDuration(milliseconds) {
  const seconds = milliseconds / 1000;
  if (seconds < 60) return `${seconds.toFixed(seconds < 10 ? 2 : 1)}s`;
  const minutes = Math.floor(seconds / 60);
  if (minutes < 60) return `${minutes}m ${Math.floor(seconds % 60)}s`;
  return `${Math.floor(minutes / 60)}h ${minutes % 60}m`;
}

// Strings among the children become text nodes, never markup.
function element(name, properties = {}, ...children) {
  const made = Object.assign(document.createElement(name), properties);
  made.append(...children);
  return made;
}
