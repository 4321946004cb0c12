// The views that the report and the live page share, and which of them an address shows:
//   #study=NAME                    a study; the report leaves `study` out
//   #study=NAME&trial=7            a trial
//   #study=NAME&trial=7&trial=9    trials overlaid
//   #study=NAME&study=OTHER        studies overlaid
// A view has a `root` element. Its `refresh()` gets the latest data from `site`, and shows it.
"use strict";

// Where the data comes from. This is the report's; live.js replaces its members.
const site = {
  isLive: false,
  plotlyLoaded: Promise.resolve(),
  // The study of that key, up to date.
  async study() {
    if (!this.embedded) {
      this.embedded = new Study(null);
      this.embedded.update(JSON.parse(document.getElementById("data").textContent));
    }
    return this.embedded;
  },
  // What is known of a trial beyond its row.
  async details(study, trial) {
    const lines = study.curves.flatMap(({ name, lines }) => lines.map((l) => ({ ...l, name })));
    const failure = study.data.failures.find((each) => each.example === trial.number);
    const curves = lines.filter((line) => line.number === trial.number);
    return { curves, traceback: failure?.evidence };
  },
  studyActions: () => [],
  waitingTrials: () => null,
  trialActions: () => [],
  home: () => null,
};

const card = (id, wide = false) => element("section", { id, class: wide && "wide" });

// `above` is the way back: pairs of a name and an address.
function showHeader(header, above, title, status, actions = []) {
  document.title = [
    title,
    ...above.slice(site.isLive ? 1 : 0).map(([name]) => name),
    "Sweeper",
  ].join(" · ");
  const links = above.map(([name, href]) => [element("a", { href }, name), " / "]);
  patch(
    header,
    element(
      "div",
      {},
      links.length > 0 && element("nav", { "aria-label": "The way back" }, links),
      element("h1", { tabindex: -1 }, title),
      element("p", {}, status),
    ),
    element("div", { class: "controls" }, actions),
  );
}

const wayBack = (study) => [
  ...(site.isLive ? [["Studies", "#"]] : []),
  ...(study ? [[study.data.name, study.address()]] : []),
];

// The sections of a study's view, in their order. Each has a `section` element and an `update()`.
function studySections(study) {
  // A card is hidden while `content(study)` gives nothing.
  const text = (id, content, wide) => ({
    section: card(id, wide),
    update() {
      patch(this.section, content(study));
      this.section.hidden = !this.section.firstChild;
    },
  });
  const plot = (id, title, figure, options) =>
    new Plot(id, title, { figure: (...picked) => figure(study, ...picked), ...options });
  const objectives = () => [study.objectives];
  const params = () => mostImportantFirst(study, study.params, study.objectives[0]);
  return [
    text("best", bestCard),
    text("outcomes", outcomesCard),
    text("advice", adviceCard, true),
    text("comparison", comparisonCard, true),
    plot("gains", "Gain over the baseline", gainsFigure, { isShown: () => hasGains(study) }),
    plot("tuning", "Best result by budget spent", tuningFigure, {
      isShown: () => study.data.compared,
    }),
    text("verdict", confirmationCard),
    plot("confirmation", "Finalists on fresh seeds", confirmationFigure, {
      isShown: () => study.data.confirmed,
    }),
    text("explanation", explanationCard, true),
    plot("history", "Optimisation history", historyFigure, { choices: objectives }),
    plot("curves", "Learning curves", curvesFigure, { choices: () => [study.curves] }),
    text("running", runningCard, true),
    text("waiting", site.waitingTrials, true),
    plot("pareto", "Pareto front", paretoFigure, {
      choices: () => [study.objectives, [...study.objectives.slice(1), study.objectives[0]]],
      isShown: () => study.objectives.length > 1,
      wide: true,
    }),
    plot("parallel", "Parallel coordinates", parallelFigure, { choices: objectives, wide: true }),
    plot("importance", "Parameter importance", importanceFigure, {
      choices: objectives,
      isShown: () => !study.isConfirmation,
    }),
    plot("slice", "Effect of a parameter", effectFigure, {
      choices: () => [params(), study.objectives],
    }),
    plot("memory", "Peak memory by trial", memoryFigure, {
      choices: () => [MEMORIES.filter((kind) => valuesOf(kind, study.trials).length)],
    }),
    plot("timeline", "Timeline", timelineFigure),
    text("failures", () => [heading("Failures by cause"), failureList(study)], true),
    new TrialTable(study),
  ];
}

class StudyView {
  #header = element("header");
  root = element("div");

  constructor(key) {
    this.key = key;
  }

  async refresh() {
    const study = await site.study(this.key);
    if (!this.sections) {
      this.sections = studySections(study);
      const cards = this.sections.map((each) => each.section);
      this.root.append(this.#header, element("main", {}, cards));
    }
    // Going over ten thousand trials twice a second would keep a laptop's fan running.
    const wanted = `${study.revision} ${location.hash}`;
    if (this.shown === wanted) return;
    this.shown = wanted;
    const { data } = study;
    const section = (id) => this.root.querySelector(`#${id}`);
    const jump = (text, id) => button(text, () => section(id).scrollIntoView(), { class: "quiet" });
    const facts = [study.objectives.map((objective) => objective.direction).join(", ")];
    if (!site.isLive) facts.push(`written ${shownTime(data.now).slice(0, -3)}`);
    const jumps = [
      data.failures.length > 0 && jump("Failures", "failures"),
      study.trials.length > 0 && jump("Trials", "trials"),
    ];
    if (data.isConfirming) facts.push(confirmationLink(study, "its finalists are being confirmed"));
    if (data.isStopping) facts.push("it stops once the running trials end");
    if (data.suspension) facts.push(data.suspension);
    const state = data.suspension ? dot("paused", "suspended") : dot(data.state, data.state);
    const status = [state, facts.map((fact) => [" · ", fact])];
    showHeader(this.#header, wayBack(), data.name, status, [jumps, site.studyActions(study)]);

    this.root.classList.toggle("no-results", !study.completed.length);
    this.root.classList.toggle("has-failures", data.failures.length > 0);
    this.root.classList.toggle("no-trials", !study.trials.length);
    for (const each of this.sections) each.update();
  }
}

function bestCard(study) {
  if (study.answer) return answerCard(study);
  if (study.isConfirmation) {
    const searched = site.isLive && new Study(study.key.replace(/\/confirmation$/, "")).address();
    return [
      heading("Runs of a confirmation"),
      sentence("Each repeats a finalist on a fresh seed, so no single one is the best."),
      searched && element("p", {}, element("a", { href: searched }, "The study and its verdict")),
    ];
  }
  const leaders = study.trials.filter((trial) => trial.leads);
  if (!leaders.length) {
    const why = study.completed.length
      ? "No completed trial keeps the constraints."
      : "No trial has completed.";
    return [heading("Best"), sentence(why)];
  }
  const range = (values) => `${shown(least(values), 4)} to ${shown(most(values), 4)}`;
  const count = element("strong", {}, counted(leaders.length));
  return [
    heading("Pareto front"),
    element("p", {}, count, leaders.length > 1 ? " trials" : " trial"),
    pairs(study.objectives.map(({ name, of }) => [name, range(leaders.map(of))])),
  ];
}

function answerCard(study) {
  const { number, value, interval, seeds, params, verdict, isDefaults } = study.answer;
  const { name } = study.objectives[0];
  const trial = trialLink(study, number);
  const title = isDefaults ? "Keep your defaults" : `Use trial ${number}`;
  const range = interval ? ` (95% interval: ${shownInterval(interval)})` : "";
  return [
    heading(verdict ? title : `Best ${name}`),
    element(
      "p",
      {},
      element("strong", {}, shown(value, 6)),
      seeds
        ? [` is the mean ${name} of `, trial, ` over ${plural(seeds, "fresh seed")}${range}`]
        : [" in a single run of ", trial, isDefaults && ", your defaults"],
    ),
    pairs(Object.entries(params)),
    verdict === "unclear" && note("There is no clear winner on fresh seeds."),
  ];
}

const shownInterval = (interval) => interval.map((end) => shown(end, 4)).join(" to ");

function adviceCard({ data, isConfirmation }) {
  if (isConfirmation || !data.advice.length) return null;
  return [heading("Advice"), data.advice.map((text) => element("p", {}, text))];
}

const outcomesCard = (study) => [
  heading("Outcomes"),
  budgetLine(study.data),
  outcomeShares(study),
  queueLines(study.data),
];

function budgetLine({ budget, spent, nTrials }) {
  const line = (value, max, text) =>
    element(
      "p",
      { class: "budget" },
      element("span", {}, text),
      max != null && element("progress", { value, max, "aria-label": text }),
    );
  const lines = [];
  if (budget) {
    const amounts = [budget.spent, budget.total];
    const [used, total] = amounts.map((amount) =>
      budget.unit === "seconds" ? shownDuration(amount * 1000) : shown(amount, 3),
    );
    const unit = budget.unit === "seconds" ? "" : " full trainings";
    lines.push(line(...amounts, `${used} of ${total}${unit}`));
  }
  const text =
    nTrials == null ? plural(spent, "trial") : `${counted(spent)} of ${plural(nTrials, "trial")}`;
  if (!budget || nTrials != null) lines.push(line(spent, nTrials, text));
  return lines;
}

function queueLines({ queue }) {
  const rest = queue.length > 3 ? [`and ${counted(queue.length - 3)} more jobs in the queue`] : [];
  return [...queue.slice(0, 3), ...rest].map(note);
}

function outcomeShares(study) {
  if (!study.trials.length) return sentence("No trial has started.");
  const groups = byOutcome(study.trials).sort(([, a], [, b]) => b.length - a.length);
  const share = ([outcome, { length }]) =>
    element("span", { style: `${outcomeStyle(outcome)}; flex-grow: ${length}` });
  const entry = ([outcome, { length }]) =>
    element("li", {}, dot(outcome, element("b", {}, counted(length)), ` ${outcome}`));
  return [
    element("div", { class: "shares" }, groups.map(share)),
    element("ul", {}, groups.map(entry)),
  ];
}

function runningCard(study) {
  const MOST_PAUSED = 10;
  const having = (outcome) => study.trials.filter((trial) => trial.outcome === outcome);
  const paused = having("paused");
  const trials = [...having("running"), ...paused.slice(-MOST_PAUSED)];
  if (!trials.length) return null;
  const columns = columnsOf(study, trials);
  const row = (trial) =>
    element(
      "tr",
      { "data-key": trial.number },
      columns.map((column) => cellOf(column, trial)),
      element("td", { class: "actions" }, site.trialActions(study, trial, { isBrief: true })),
    );
  const headings = columns.map((column) => element("th", { class: column.class }, column.name));
  const rest = paused.length - MOST_PAUSED;
  const frozen = paused.filter((trial) => trial.frozenMemory !== undefined);
  const held = frozen.reduce((sum, trial) => sum + trial.frozenMemory, 0);
  return [
    heading("Running and paused"),
    table([...headings, ""], trials.map(row)),
    rest > 0 && sentence(`The table of trials has ${counted(rest)} more that are paused.`),
    frozen.length > 0 && sentence(`Frozen: ${counted(frozen.length)}, in ${shownSize(held)}.`),
  ];
}

const confirmationLink = (study, text) =>
  element("a", { href: new Study(`${study.key}/confirmation`).address() }, text);

function confirmationCard(study) {
  if (!study.data.confirmed || study.data.compared) return null;
  const { candidates, sentences } = study.data.confirmed;
  const row = ({ number, values, mean, interval }) => {
    const failed = values.filter((value) => value == null).length;
    const cells = [
      trialLink(study, number, finalistName(study, number)),
      mean == null ? "" : shown(mean),
      interval && shownInterval(interval),
      values.length + (failed ? ` (${failed} failed)` : ""),
    ].map((content) => element("td", {}, content));
    return element("tr", { class: isToUse(study, { number }) && "leads" }, cells);
  };
  return [
    heading("Confirmation"),
    sentences.map((text) => element("p", {}, text)),
    table(["finalist", "mean", "95% interval", "seeds"], candidates.map(row)),
    site.isLive && element("p", {}, confirmationLink(study, "The curves and logs of these runs")),
  ];
}

function failureList(study) {
  const { failures, rarerCauses } = study.data;
  if (!failures.length) return sentence("No trial failed.");
  const entry = ({ outcome, reason, count, numbers, example, evidence }, index) =>
    element(
      "details",
      { open: index === 0, "data-key": example },
      element(
        "summary",
        {},
        dot(outcome, element("b", {}, `${counted(count)} × ${outcome}`)),
        reason,
      ),
      element(
        "p",
        {},
        count > 1 && [
          "Trials ",
          numbers.map((number, i) => [i > 0 && ", ", trialLink(study, number, number)]),
          count > numbers.length && ` and ${counted(count - numbers.length)} more`,
          ". From ",
        ],
        trialLink(study, example),
        ":",
      ),
      element("pre", { tabindex: 0 }, evidence),
    );
  return [
    failures.map(entry),
    rarerCauses > 0 && sentence(`${counted(rarerCauses)} rarer causes are in the table.`),
  ];
}

function trialOf(study, number) {
  const trial = study.byNumber.get(Number(number));
  if (!trial) throw new Error(`${study.data.name} has no trial ${number}.`);
  return trial;
}

const metricsOf = (entries) =>
  distinct(entries.flatMap(({ curves }) => curves.map(({ name }) => name))).map((name) => ({
    name,
  }));

class TrialView {
  #header = element("header");
  #facts = card("facts");
  #params = card("params");
  #reason = card("reason", true);
  #attempts = card("attempts");
  #log = card("log", true);
  #entries = [];
  #curves = new Plot("curves", "Learning curve", {
    choices: () => [metricsOf(this.#entries)],
    figure: (metric) =>
      !metric && !site.isLive && this.hasReported
        ? "The report holds the curves of only some trials. “sweep ui” shows them all."
        : overlayFigure(this.#entries, metric),
  });
  root = element("div");

  constructor(key, number) {
    Object.assign(this, { key, number });
  }

  async refresh() {
    const study = await site.study(this.key);
    const trial = trialOf(study, this.number);
    const details = await site.details(study, trial, { withLog: true });
    if (!this.root.firstChild) {
      const cards = [this.#facts, this.#params, this.#reason, this.#curves.section, this.#attempts];
      this.root.append(this.#header, element("main", {}, cards, this.#log));
    }
    const status = [
      dot(trial.outcome, outcomeOf(trial)),
      trial.leads && ` · ${leadingName(study)}`,
      trial.finalist != null && ` · ${runName(trial)}`,
    ];
    const actions = site.trialActions(study, trial, { details });
    showHeader(this.#header, wayBack(study), `Trial ${trial.number}`, status, actions);

    const elsewhere = /^(trial|outcome|resumed|reason|param\..*)$/s;
    const facts = columnsOf(study, [trial]).filter((column) => !elsewhere.test(column.id));
    patch(
      this.#facts,
      heading("Result"),
      pairs([
        ...facts.map((column) => [
          column.name,
          (column.show ?? ((value) => value))(column.of(trial)),
        ]),
        ["attempts", trial.attempts === 1 ? 1 : null],
        ["resumed", trial.resumed ? "from a checkpoint" : null],
        ["started", trial.started && shownTime(trial.started)],
        ...Object.entries(details.facts ?? {}).filter(([name]) => name !== "seed" || trial.seed == null),
      ]),
    );
    const params = Object.entries(trial.params);
    patch(
      this.#params,
      heading("Parameters"),
      params.length ? pairs(params) : sentence("None so far."),
    );
    this.#reason.hidden = !trial.reason && !details.traceback;
    patch(
      this.#reason,
      heading("Reason"),
      element("p", {}, trial.reason),
      details.traceback && element("pre", { tabindex: 0 }, details.traceback),
    );
    this.#attempts.hidden = !details.attempts?.length;
    this.#curves.section.classList.toggle("wide", this.#attempts.hidden);
    patch(this.#attempts, heading("Attempts"), attemptsTable(details.attempts ?? []));
    this.#showLog(trial, details.log);
    this.hasReported = trial.step != null;
    this.#entries = [{ name: `trial ${trial.number}`, study, curves: details.curves }];
    this.#curves.update();
  }

  // The log follows its end, unless the reader has scrolled up or is selecting text in it.
  #showLog(trial, log) {
    const before = this.#log.querySelector("pre");
    const isAtEnd = !before || before.scrollHeight - before.scrollTop - before.clientHeight < 30;
    const selection = getSelection();
    if (before && !selection.isCollapsed && before.contains(selection.anchorNode)) return;
    const link = trial.log && element("p", {}, element("a", { href: trial.log }, trial.log));
    const content = log
      ? [log.text && element("pre", { tabindex: 0 }, log.text), note(log.note)]
      : (link ?? sentence("This folder has no log of it."));
    patch(this.#log, heading("Log"), content);
    const after = this.#log.querySelector("pre");
    if (after && isAtEnd) after.scrollTop = after.scrollHeight;
  }
}

function attemptsTable(attempts) {
  const row = ({ number, steps, seconds, how }) => [
    number,
    steps && distinct(steps).join(" to "),
    seconds != null && shownDuration(seconds * 1000),
    how,
  ];
  return table(["attempt", "steps", "time", "end"], attempts.map(row));
}

// Several trials of one study, or several studies, each of which stands with its best trial.
class OverlayView {
  #header = element("header");
  #table = card("compared", true);
  #studies = [];
  #entries = [];
  root = element("div");

  constructor(keys, numbers) {
    Object.assign(this, { keys, numbers, ofStudies: keys.length > 1 });
    const curves = new Plot("curves", this.ofStudies ? "Best trials" : "Learning curves", {
      choices: () => [metricsOf(this.#entries)],
      figure: (metric) => overlayFigure(this.#entries, metric),
      wide: !this.ofStudies,
    });
    const along = [{ name: "trial" }, { name: "minutes since the first trial" }];
    const progress = new Plot("progress", "Best so far", {
      choices: () => [along, this.#studies[0].objectives],
      figure: (...picked) => progressFigure(this.#studies, ...picked),
    });
    this.plots = this.ofStudies ? [progress, curves] : [curves];
  }

  async refresh() {
    const studies = await Promise.all(this.keys.map((key) => site.study(key)));
    const [first] = studies;
    const nameOf = (trial) => (trial.finalist == null ? `trial ${trial.number}` : runName(trial));
    const chosen = this.ofStudies
      ? studies.map((study) => [study.key, study, study.trials.find((trial) => trial.leads)])
      : this.numbers.map((number) => trialOf(first, number)).map((t) => [nameOf(t), first, t]);
    this.#entries = await Promise.all(
      chosen.map(async ([name, study, trial]) => {
        const { curves } = trial ? await site.details(study, trial, {}) : { curves: [] };
        return { name, study, trial, curves };
      }),
    );
    this.#studies = studies;
    if (!this.root.firstChild) {
      const sections = this.plots.map((plot) => plot.section);
      this.root.append(this.#header, element("main", {}, sections, this.#table));
    }
    const title = `${chosen.length} ${this.ofStudies ? "studies" : "trials"} overlaid`;
    const status = chosen.map(([name]) => name).join(", ");
    showHeader(this.#header, wayBack(!this.ofStudies && first), title, status);
    const what = this.ofStudies ? "The best trial of each" : "Side by side";
    patch(this.#table, heading(what), this.#sideBySide(), note("Parameters that differ are in bold."));
    for (const plot of this.plots) plot.update();
  }

  #sideBySide() {
    const rows = new Map();
    this.#entries.forEach(({ study, trial }, place) => {
      for (const column of trial ? columnsOf(study, [trial]) : []) {
        if (!rows.has(column.id)) rows.set(column.id, { name: column.name, cells: [], values: [] });
        rows.get(column.id).cells[place] = cellOf({ ...column, class: null }, trial);
        rows.get(column.id).values[place] = column.of(trial);
      }
    });
    const row = ([id, { name, cells, values }]) => {
      const places = [...this.#entries.keys()];
      const differs = id.startsWith("param.") && distinct(places.map((i) => values[i])).length > 1;
      const filled = places.map((place) => cells[place] ?? element("td"));
      const title = element("th", { scope: "row" }, name);
      return element("tr", { class: differs && "differs" }, title, filled);
    };
    const headings = this.#entries.map(({ name, study, trial }, place) => {
      const href = this.ofStudies ? study.address() : study.address(trial.number);
      const style = `--outcome: ${overlayColour(place)}`;
      return element("a", { href, class: "dot", style }, name);
    });
    return table(["", ...headings], [...rows].map(row));
  }
}

// The latest views are kept, so that going back finds the same zoom and the same place.
const recentViews = new Map();
let currentView = null;

function viewOfAddress() {
  const address = currentAddress();
  const [keys, numbers] = ["study", "trial"].map((key) => distinct(address.getAll(key)));
  const id = JSON.stringify([keys, numbers]);
  const view = recentViews.get(id) ?? newView(site.isLive ? keys : [null], numbers);
  recentViews.delete(id);
  recentViews.set(id, view);
  if (recentViews.size > 4) {
    // Each parallel coordinates plot holds WebGL contexts, of which a browser allows only a few.
    const [[oldest, { root }]] = recentViews;
    root.querySelectorAll(".js-plotly-plot").forEach((plot) => Plotly.purge(plot));
    recentViews.delete(oldest);
  }
  return view;
}

function newView(keys, numbers) {
  if (!keys.length) return site.home();
  if (keys.length > 1 || numbers.length > 1) return new OverlayView(keys, numbers);
  return numbers.length ? new TrialView(keys[0], numbers[0]) : new StudyView(keys[0]);
}

// Shows the view of the address with the latest data. If that fails, what is there stays.
async function refresh() {
  const alert = document.getElementById("alert");
  const view = viewOfAddress();
  const isNew = view !== currentView;
  const place = document.getElementById("view");
  if (isNew) {
    if (currentView) currentView.scrollY = scrollY;
    currentView = view;
    document.body.ariaBusy = "true";
    place.replaceChildren(view.root);
  }
  try {
    await view.refresh();
    alert.hidden = true;
  } catch (error) {
    if (view !== currentView) return;
    const home = !view.root.firstChild && [" ", element("a", { href: "#" }, "Back to the start")];
    patch(alert, error.message, home);
    alert.hidden = false;
    if (error.constructor !== Error) console.error(error); // This one is a fault of the page.
  }
  if (isNew && view === currentView) {
    if (recentViews.size > 1) view.root.querySelector("h1")?.focus({ preventScroll: true });
    scrollTo(0, view.scrollY ?? 0);
  }
  await Plot.drawStale();
}

history.scrollRestoration = "manual";
addEventListener("hashchange", refresh);
// JupyterLab gives the report a `base` address, against which a link to `#...` would leave the page.
addEventListener("click", (event) => {
  const address = event.target.closest("a")?.getAttribute("href");
  if (!address?.startsWith("#") || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  location.hash = address;
});
addEventListener("DOMContentLoaded", () => site.isLive || refresh());
