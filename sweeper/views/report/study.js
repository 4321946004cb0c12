// A study's data, how values read as text, and how text gets into the document.
"use strict";

const isNumber = (value) => typeof value === "number";
const least = (values) => values.reduce((a, b) => Math.min(a, b), Infinity);
const most = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);
const distinct = (values) => [...new Set(values)];
const own = (mapping, name) => (mapping && Object.hasOwn(mapping, name) ? mapping[name] : null);
const valuesOf = (column, trials) => trials.map(column.of).filter((value) => value != null);

// What the report embeds and the server sends: see data.py. An update holds only what has changed.
// A column is a named value of every trial. Its `of` gives null or undefined where a trial has none.
class Study {
  data = { explanations: null, curves: [], runningCurves: [] };
  byNumber = new Map();
  revision = 0;
  #logged = new Map();

  // `key` names the study in addresses. It is null in the report, which has only one.
  constructor(key) {
    this.key = key;
  }

  update({ version, isWhole, trials = [], logged = [], ...parts }) {
    this.version = version;
    if (!trials.length && !logged.length && !Object.keys(parts).length) return;
    this.revision++;
    if (isWhole) for (const map of [this.byNumber, this.#logged]) map.clear();
    Object.assign(this.data, parts);
    for (const trial of trials) this.byNumber.set(trial.number, trial);
    for (const [number, metrics] of logged) this.#logged.set(number, metrics);

    this.trials = [...this.byNumber.values()].sort((a, b) => a.number - b.number);
    // Among the runs of a confirmation, one seed's value decides nothing.
    this.isConfirmation = this.trials.some((trial) => trial.finalist != null);
    this.answer = this.isConfirmation ? null : this.data.answer;
    const leaders = new Set(this.isConfirmation ? [] : this.data.leaders);
    for (const trial of this.trials) trial.leads = leaders.has(trial.number);
    this.completed = this.trials.filter((trial) => trial.values?.every(isNumber));
    this.objectives = this.data.objectives.map((objective, index) => ({
      ...objective,
      index,
      sign: objective.direction === "maximize" ? -1 : 1,
      of: (trial) => trial.values?.[index],
    }));
    this.params = this.#columns((trial) => trial.params);
    for (const param of this.params) param.log = this.data.logScale.includes(param.name);
    this.attributes = this.#columns((trial) => trial.attributes).slice(0, 20);
    this.logged = this.#columns((trial) => this.#logged.get(trial.number)).slice(0, 20);
  }

  #columns(mappingOf) {
    const names = new Set();
    for (const trial of this.trials) for (const name in mappingOf(trial)) names.add(name);
    return [...names].map((name) => ({ name, of: (trial) => own(mappingOf(trial), name) }));
  }

  // For each metric, the lines of a sample of the trials, and of all that are running.
  get curves() {
    const metrics = new Map(this.data.curves.map((metric) => [metric.name, { ...metric }]));
    for (const { name, ...line } of this.data.runningCurves) {
      if (!metrics.has(name)) metrics.set(name, { name, lines: [] });
      const metric = metrics.get(name);
      metric.lines = [line, ...metric.lines.filter((other) => other.number !== line.number)];
    }
    return [...metrics.values()];
  }

  // The address of the study, of one of its trials, or of several trials overlaid.
  address(...numbers) {
    const study = this.key === null ? [] : [["study", this.key]];
    return `#${new URLSearchParams([...study, ...numbers.map((number) => ["trial", number])])}`;
  }
}

const currentAddress = () => new URLSearchParams(location.hash.slice(1));

// Puts the reader's choices into the address, so that a bookmark has them. An empty one leaves it.
function keepInAddress(choices) {
  const address = currentAddress();
  for (const [key, value] of Object.entries(choices)) {
    if (value) address.set(key, value);
    else address.delete(key);
  }
  history.replaceState(null, "", new URL(`#${address}`, location.href));
}

const counted = (count) => count.toLocaleString("en");
const plural = (count, noun) => `${counted(count)} ${noun}${count === 1 ? "" : "s"}`;
const collator = new Intl.Collator("en", { numeric: true });

function compare(a, b) {
  return isNumber(a) && isNumber(b) ? a - b : collator.compare(a, b);
}

function shown(value, digits = 5) {
  if (typeof value === "object" && value) return JSON.stringify(value);
  if (!isNumber(value) || (Number.isInteger(value) && Math.abs(value) < 1e15))
    return `${value ?? ""}`;
  const rounded = Number(value.toPrecision(digits));
  return Math.abs(rounded) < 1e-3 || Math.abs(rounded) >= 1e7
    ? rounded.toExponential()
    : `${rounded}`;
}

function shownSize(bytes) {
  if (bytes < 2 ** 20) return `${(bytes / 2 ** 10).toFixed(0)} KiB`;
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

// The data has local times as if they were UTC, because Plotly shows dates in UTC.
const shownTime = (moment) => new Date(moment).toISOString().slice(0, 19).replace("T", " ");

const HANDLERS = ["onclick", "onchange", "oninput", "onsubmit"];
const present = (children) => children.flat(9).filter((child) => child != null && child !== false);

// Strings among the children become text nodes, never markup. Null and false are left out.
function element(name, attributes = {}, ...children) {
  const made = document.createElement(name);
  for (const [key, value] of Object.entries(attributes)) {
    if (HANDLERS.includes(key)) made[key] = value;
    else if (value != null && value !== false) made.setAttribute(key, value === true ? "" : value);
  }
  made.append(...present(children));
  return made;
}

// Gives `parent` these children, but keeps the nodes that it has where it can. So an update takes
// away neither the focus, nor selected text, nor a scroll position, nor what the reader unfolded.
// An element with a `data-key` is only ever matched with one of the same key.
function patch(parent, ...children) {
  const focused = document.activeElement;
  patchChildren(parent, [...element("div", {}, ...children).childNodes]);
  if (focused !== document.activeElement && focused?.isConnected)
    focused.focus({ preventScroll: true });
}

function patchChildren(parent, wanted) {
  const kindOf = (node) => `${node.nodeName} ${node.dataset?.key}`;
  const unused = [...parent.childNodes];
  const kept = wanted.map((node) => {
    const index = unused.findIndex((old) => kindOf(old) === kindOf(node));
    return index < 0 ? node : patchNode(unused.splice(index, 1)[0], node);
  });
  for (const node of unused) node.remove();
  let next = parent.firstChild;
  for (const node of kept) {
    if (node === next) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
}

function patchNode(old, wanted) {
  if (old.nodeType === Node.TEXT_NODE) {
    if (old.data !== wanted.data) old.data = wanted.data;
    return old;
  }
  for (const name of distinct([...old.getAttributeNames(), ...wanted.getAttributeNames()])) {
    const value = wanted.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  for (const handler of HANDLERS) old[handler] = wanted[handler];
  if (old.type === "checkbox") old.checked = wanted.checked;
  const chosen = wanted.localName === "select" ? wanted.value : null;
  patchChildren(old, [...wanted.childNodes]);
  if (chosen !== null && old.value !== chosen) old.value = chosen;
  return old;
}

const button = (text, onclick, attributes = {}) =>
  element("button", { type: "button", onclick, ...attributes }, text);
const heading = (text) => element("h2", {}, text);
const note = (text) => element("p", { class: "note" }, text);
const sentence = (text) => element("p", { class: "empty" }, text);
const outcomeStyle = (outcome) => `--outcome: var(--${outcome}, var(--pruned))`;
const dot = (outcome, ...children) =>
  element("span", { class: "dot", style: outcomeStyle(outcome) }, children);
const trialLink = (study, number, text = `trial ${number}`) =>
  element("a", { href: study.address(number) }, text);

// Names with their values. A pair without a value is left out.
function pairs(entries) {
  const pair = ([name, value]) => {
    const isPlain = !(value instanceof Node);
    const title = isPlain && isNumber(value) && value;
    return element(
      "div",
      {},
      element("dt", {}, name),
      element("dd", { title }, isPlain ? shown(value) : value),
    );
  };
  return element("dl", {}, entries.filter(([, value]) => value != null).map(pair));
}

// A table that scrolls sideways in a narrow window. A row is a `tr` or a list of what its cells hold.
function table(headings, rows) {
  const cell = (name) => (content) =>
    content?.localName === name ? content : element(name, {}, content);
  const row = (cells) => (Array.isArray(cells) ? element("tr", {}, cells.map(cell("td"))) : cells);
  return element(
    "div",
    { class: "scroller" },
    element(
      "table",
      {},
      element("thead", {}, element("tr", {}, headings.map(cell("th")))),
      element("tbody", {}, rows.map(row)),
    ),
  );
}
