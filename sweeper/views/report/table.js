// The table of a study's trials. Only one page of it is in the document at a time.
"use strict";

const PAGE_LENGTH = 50;
const MOST_OVERLAID = 16;

const outcomeOf = (trial) => trial.outcome + (trial.infeasible ? " (infeasible)" : "");

// How long the trial took, or has been running.
function timeOf(study, trial) {
  if (trial.outcome !== "running") return trial.seconds == null ? null : trial.seconds * 1000;
  return trial.started ? Math.max(0, study.data.now - trial.started) : null;
}

// The columns in which any of the trials has a value. `id` tells two of the same name apart.
function columnsOf(study, trials) {
  const named = (kind, columns) => columns.map((each) => ({ ...each, id: `${kind}.${each.name}` }));
  const candidates = study.data.confirmed?.candidates;
  const finalists = candidates && new Map(candidates.map(({ number, mean }) => [number, mean]));
  return [
    { name: "trial", of: numberOf, wrap: (text, trial) => trialLink(study, trial.number, text) },
    { name: "outcome", of: outcomeOf, wrap: (text, trial) => dot(trial.outcome, text) },
    { name: "finalist", of: (trial) => trial.finalist, show: (number) => `trial ${number}` },
    { name: "seed", of: (trial) => trial.seed },
    ...named("objective", study.objectives),
    { name: "mean on fresh seeds", of: (trial) => finalists?.get(trial.number) },
    ...named("param", study.params),
    { name: "last report", of: (trial) => trial.report },
    { name: "step", of: (trial) => trial.step },
    ...named("logged", study.logged).map((each) => ({ ...each, name: `last ${each.name}` })),
    { name: "time", of: (trial) => timeOf(study, trial), show: shownDuration },
    { name: "host memory", of: (trial) => trial.hostMemory, show: shownSize },
    { name: "GPU memory", of: (trial) => trial.gpuMemory, show: shownSize },
    { name: "attempts", of: (trial) => (trial.attempts > 1 ? trial.attempts : null) },
    { name: "resumed", of: (trial) => (trial.resumed ? "yes" : null) },
    ...named("attribute", study.attributes),
    { name: "reason", of: (trial) => trial.reason },
  ]
    .map((column) => ({ id: column.name, ...column, values: valuesOf(column, trials) }))
    .filter((column) => column.values.length)
    .map((column) => ({ ...column, class: column.values.every(isNumber) && "number" }));
}

function textOf(column, trial) {
  const value = column.of(trial);
  return value == null ? "" : (column.show ?? shown)(value);
}

function cellOf(column, trial) {
  const text = textOf(column, trial);
  const title = !column.show && column.of(trial);
  return element("td", { class: column.class, title }, column.wrap?.(text, trial) ?? text);
}

// Sorting and filtering are kept in the address, so that they can be bookmarked.
class TrialTable {
  #page = 0;
  #chosen = new Set();
  #filter = element("input", {
    type: "search",
    placeholder: "Filter",
    "aria-label": "Filter the trials",
    oninput: () => this.#arrange({ filter: this.#filter.value }),
  });
  #overlay = element("span");
  #body = element("div");

  constructor(study) {
    this.study = study;
    const controls = element("div", { class: "controls" }, this.#overlay, this.#filter);
    const parts = [element("h2", {}, "Trials"), controls, this.#body];
    this.section = element("section", { id: "trials", class: "wide" }, parts);
  }

  #arrange(changes) {
    keepInAddress(changes);
    this.#page = 0;
    this.update();
  }

  update() {
    const { study } = this;
    const address = currentAddress();
    const filter = address.get("filter") ?? "";
    if (this.#filter.value !== filter) this.#filter.value = filter;
    const columns = columnsOf(study, study.trials);
    const asked = columns.find((column) => column.id === address.get("sort"));
    const sorting = asked ?? columns.find((column) => column.sign) ?? columns[0];
    const sign = asked ? (address.has("descending") ? -1 : 1) : (sorting?.sign ?? 1);

    const words = filter.toLowerCase().split(/\s+/).filter(Boolean);
    const matches = (trial) => {
      const text = columns.map((column) => textOf(column, trial)).join(" ");
      return words.every((word) => text.toLowerCase().includes(word));
    };
    const found = (words.length ? study.trials.filter(matches) : [...study.trials]).sort((s, t) => {
      if (!asked && study.answer && s.leads !== t.leads) return t.leads - s.leads;
      const [a, b] = [sorting.of(s), sorting.of(t)];
      return a == null || b == null ? (a == null) - (b == null) : sign * compare(a, b);
    });
    this.#page = Math.min(this.#page, Math.max(0, Math.ceil(found.length / PAGE_LENGTH) - 1));
    const first = this.#page * PAGE_LENGTH;
    const page = found.slice(first, first + PAGE_LENGTH);

    const heading = (column) => {
      const isSorted = column === sorting;
      const sort = () => this.#arrange({ sort: column.id, descending: isSorted && sign > 0 && 1 });
      const order = isSorted && (sign > 0 ? "ascending" : "descending");
      const attributes = { class: column.class, "aria-sort": order, "data-key": column.id };
      return element("th", attributes, button(column.name, sort));
    };
    const row = (trial) =>
      element(
        "tr",
        { class: trial.leads && "leads", "data-key": trial.number },
        chooser(this.#chosen, trial.number, `trial ${trial.number}`, () => this.update()),
        columns.map((column) => cellOf(column, trial)),
      );
    const turn = (text, id, by, disabled) =>
      found.length > PAGE_LENGTH &&
      button(text, () => ((this.#page += by), this.update()), { id, disabled });
    const span = `${counted(first + 1)}–${counted(first + page.length)} of ${counted(found.length)}`;
    patch(
      this.#body,
      page.length > 0 && table([chooserHeading(), ...columns.map(heading)], page.map(row)),
      element(
        "footer",
        {},
        element("span", {}, page.length ? span : filter ? "No trial matches." : "No trials."),
        turn("Previous", "previous", -1, first === 0),
        turn("Next", "next", 1, first + page.length >= found.length),
      ),
    );
    patch(
      this.#overlay,
      study.trials.length > 1 && overlayButton(this.#chosen, study.address(...this.#chosen)),
    );
  }
}

// A cell with a checkbox that puts `item` into the set `chosen`.
function chooser(chosen, item, name, changed) {
  const checked = chosen.has(item);
  const box = element("input", {
    type: "checkbox",
    checked,
    disabled: !checked && chosen.size >= MOST_OVERLAID,
    "aria-label": `Choose ${name}`,
    onchange: () => (chosen.delete(item) || chosen.add(item), changed()),
  });
  return element("td", { class: "chooser" }, box);
}

const chooserHeading = () => element("th", { class: "chooser", "aria-label": "Chosen" });

function overlayButton(chosen, address) {
  const disabled = chosen.size < 2;
  const title = disabled && "Tick two or more rows";
  const text = disabled ? "Overlay" : `Overlay ${chosen.size}`;
  return button(text, () => (location.hash = address), { disabled, title });
}
