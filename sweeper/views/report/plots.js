// The figures: what each plot draws. See `Plot` for what these functions return.
"use strict";

const MOST_DOTS = 1000;
const MOST_LINES = 2000;
const MOST_AXES = 14;
const OVERLAY_COLOURS = "#3b82f6 #f97316 #10b981 #d946ef #eab308 #06b6d4 #e5484d #8b5cf6".split(
  " ",
);

const numberOf = (trial) => trial.number;
const scoreIn = (objective) => (trial) => objective.of(trial) ?? trial.report;
const overlayColour = (index) => OVERLAY_COLOURS[index % OVERLAY_COLOURS.length];

function leadingName({ objectives, answer }) {
  if (objectives.length > 1) return "Pareto front";
  if (!answer?.verdict) return "best";
  return answer.isDefaults ? "your defaults, to keep" : "the trial to use";
}

// The trials with a result, and those that were ended or paused early but had reported.
function scored(study) {
  const isCutShort = (trial) => ["pruned", "paused"].includes(trial.outcome);
  return [...study.completed, ...study.trials.filter((t) => isCutShort(t) && isNumber(t.report))];
}

const cutShortNote = (trials) =>
  trials.some((trial) => !trial.values) ? "An open circle is a trial's last report." : "";

const runName = (run) => `finalist ${run.finalist} on seed ${run.seed}`;

function hoverText(study, trial) {
  const columns = [...study.objectives, ...study.params];
  const pair = (column) => `${label(column.name)}: ${label(column.of(trial))}`;
  return (trial.hoverText ??= [
    `<b>trial ${trial.number}</b> ${trial.outcome}${trial.infeasible ? " (infeasible)" : ""}`,
    ...(trial.finalist == null ? [] : [runName(trial)]),
    ...(trial.reason ? [label(trial.reason, 70)] : []),
    ...(trial.report == null ? [] : [`${label(trial.report)} at step ${trial.step}`]),
    ...columns
      .filter((column) => column.of(trial) != null)
      .slice(0, 16)
      .map(pair),
  ].join("<br>"));
}

function byOutcome(trials) {
  const outcomes = distinct(trials.map((trial) => trial.outcome)).sort();
  return outcomes.map((outcome) => [outcome, trials.filter((trial) => trial.outcome === outcome)]);
}

// Ten thousand markers take seconds to draw. This keeps the best, the latest and an even sample.
function sampleOf(study, trials) {
  if (trials.length <= MOST_DOTS) return null;
  const [objective] = study.objectives;
  const best = [...study.completed].sort(
    (a, b) => objective.sign * (objective.of(a) - objective.of(b)),
  );
  const kept = new Set([...best.slice(0, 100), ...study.trials.slice(-100)]);
  const stride = Math.ceil(trials.length / (MOST_DOTS - 200));
  return trials.filter((trial, index) => trial.leads || kept.has(trial) || index % stride === 0);
}

// The part of a figure that has a mark for each trial. `tracesOf` makes the marks of some trials.
function marks(study, trials, tracesOf) {
  const sample = sampleOf(study, trials);
  return {
    traces: (wantsAll) => tracesOf(wantsAll ? trials : (sample ?? trials)),
    isMany: !!sample,
  };
}

function dots(study, name, trials, x, y, marker) {
  return {
    name,
    uid: name.replace(/\W/g, ""),
    type: "scatter",
    mode: "markers",
    x: trials.map(x),
    y: trials.map(y),
    customdata: trials.map((trial) => study.address(trial.number)),
    hovertext: trials.map((trial) => hoverText(study, trial)),
    hoverinfo: "text",
    marker: { size: study.trials.length > 500 ? 4 : 7, opacity: 0.75, ...marker },
  };
}

function resultDots(study, trials, x, y) {
  const leading = leadingName(study);
  const kindOf = (trial) =>
    trial.leads ? leading : trial.infeasible ? "infeasible" : trial.outcome;
  const markers = {
    pruned: { color: colour("faint"), symbol: "circle-open" },
    paused: { color: colour("paused"), symbol: "circle-open" },
    complete: { color: colour("accent") },
    infeasible: { color: colour("faint"), symbol: "x" },
    [leading]: { color: colour("lead"), size: 10, opacity: 1 },
  };
  return Object.entries(markers).map(([kind, marker]) => {
    const members = trials.filter((trial) => kindOf(trial) === kind);
    return dots(study, kind, members, x, y, marker);
  });
}

// The best value among the trials, after each of them in the order given.
function bestSoFar(trials, objective, x, color) {
  const line = { mode: "lines", x: [], y: [], line: { color, shape: "hv" } };
  const feasible = trials.filter((trial) => !trial.infeasible);
  for (const trial of feasible) {
    const [value, best] = [objective.of(trial), line.y.at(-1)];
    const isBetter = best == null || objective.sign * (value - best) < 0;
    if (!isBetter && trial !== feasible.at(-1)) continue;
    line.x.push(x(trial));
    line.y.push(isBetter ? value : best);
  }
  return line;
}

function historyFigure(study, objective) {
  const trials = scored(study);
  if (!trials.length) return "No trial has a result yet.";
  const { answer } = study;
  // The best single run so far is not the answer once there is a verdict.
  const record = {
    ...bestSoFar(study.completed, objective, numberOf, colour("lead")),
    name: "best so far",
    hoverinfo: "skip",
    showlegend: false,
  };
  const mean = answer?.seeds && {
    name: `its mean over ${answer.seeds} fresh seeds`,
    mode: "lines",
    x: [study.trials[0].number, study.trials.at(-1).number],
    y: [answer.value, answer.value],
    line: { color: colour("lead"), dash: "dash" },
    hoverinfo: "y",
  };
  const line = answer?.verdict || study.isConfirmation ? mean : record;
  return {
    ...marks(study, trials, (some) =>
      [...resultDots(study, some, numberOf, scoreIn(objective)), line].filter(Boolean),
    ),
    layout: { xaxis: countingAxis("trial", study.trials.length), yaxis: axis(objective.name) },
    logValues: trials.map(scoreIn(objective)),
    note: cutShortNote(trials),
  };
}

function curve(study, { number, steps, values }, style) {
  return {
    x: steps,
    y: values,
    mode: steps.length > 1 ? "lines" : "markers",
    hovertemplate: "%{y} at step %{x}<br>%{meta.text}<extra></extra>",
    meta: { text: hoverText(study, study.byNumber.get(number)), address: study.address(number) },
    ...style,
  };
}

function curvesLayout(name, traces) {
  const lastStep = most(traces.map((trace) => trace.x.at(-1)));
  return {
    layout: { xaxis: countingAxis("step", lastStep), yaxis: axis(name) },
    logValues: traces.flatMap((trace) => trace.y),
  };
}

function curvesFigure(study, metric) {
  if (!metric) return "No trial has called trial.report or trial.log.";
  const inLegend = new Set();
  const traces = metric.lines.map((line) => {
    const trial = study.byNumber.get(line.number);
    const name = trial.leads ? leadingName(study) : trial.outcome;
    const color = trial.leads ? colour("lead") : outcomeColour(trial.outcome);
    const [isBest, isRunning] = [trial.leads && study.answer, name === "running"];
    return curve(study, line, {
      name,
      uid: `trial${line.number}`,
      line: { color, width: isBest ? 3 : isRunning ? 2.2 : 1.3 },
      opacity: trial.leads || isRunning ? 1 : 0.6,
      legendrank: trial.leads ? 0 : trial.values ? 1 : 2,
      legendgroup: name,
      showlegend: !inLegend.has(name) && Boolean(inLegend.add(name)),
    });
  });
  traces.reverse(); // The running and the best come first, and belong on top.
  return { traces, ...curvesLayout(metric.name, traces), note: metric.note };
}

// One metric of some trials, each in a colour of its own. An entry is { name, study, curves }.
function overlayFigure(entries, metric) {
  if (!metric) return "Nothing was reported or logged.";
  const traces = entries.flatMap(({ name, study, curves }, index) =>
    curves
      .filter((line) => line.name === metric.name)
      .map((line) => {
        const dash = index < OVERLAY_COLOURS.length ? "solid" : "dot";
        const style = { color: overlayColour(index), width: 2, dash };
        return curve(study, line, { name: label(name), line: style });
      }),
  );
  const figure = { traces, ...curvesLayout(metric.name, traces) };
  figure.layout.showlegend = entries.length > 1;
  return figure;
}

// The best value so far of several studies, by their trials or by the time since each began.
function progressFigure(studies, along, { index }) {
  const traces = studies.map((study, place) => {
    const began = least(study.trials.map((trial) => trial.started ?? Infinity));
    const minutes = (trial) => (trial.ended - began) / 60000;
    const x = along.name === "trial" ? numberOf : minutes;
    const trials = study.objectives[index] ? [...study.completed].sort((a, b) => x(a) - x(b)) : [];
    const line = bestSoFar(trials, study.objectives[index], x, overlayColour(place));
    return { ...line, mode: "lines+markers", marker: { size: 5 }, name: label(study.key) };
  });
  if (!traces.some((trace) => trace.x.length)) return "No trial has completed.";
  const directions = distinct(studies.map((study) => study.objectives[index]?.direction));
  const longest = most(studies.map((study) => study.trials.length));
  const xaxis = along.name === "trial" ? countingAxis("trial", longest) : axis(along.name);
  return {
    traces,
    layout: { xaxis, yaxis: axis("best single run so far") },
    logValues: traces.flatMap((trace) => trace.y),
    note: directions.length > 1 ? "These studies do not optimise in the same direction." : "",
  };
}

const finalistName = (study, number) =>
  comparedName(study, number) ??
  (number === study.data.confirmed.defaults ? "your defaults" : `trial ${number}`);

// No finalist is highlighted once the search has gone beyond the verdict.
const isToUse = ({ answer }, { number }) => Boolean(answer?.verdict) && number === answer.number;

function confirmationFigure(study) {
  const { candidates, seeds } = study.data.confirmed;
  const runs = candidates.flatMap((candidate, place) =>
    candidate.values.map((value, i) => ({ x: place - 0.12, value, seed: seeds[i] })),
  );
  const means = (name, color, isWanted) => {
    const some = candidates.filter((each) => isNumber(each.mean) && isWanted(each));
    const reach = (end) => some.map((each) => Math.abs((each.interval?.[end] ?? NaN) - each.mean));
    return {
      name,
      mode: "markers",
      x: some.map((candidate) => candidates.indexOf(candidate) + 0.12),
      y: some.map((candidate) => candidate.mean),
      customdata: some.map((candidate) => study.address(candidate.number)),
      error_y: { array: reach(1), arrayminus: reach(0), color },
      marker: { color, size: 10, symbol: "diamond" },
      hoverinfo: "y",
    };
  };
  const tickvals = candidates.map((_, place) => place);
  const ticktext = candidates.map((candidate) => finalistName(study, candidate.number));
  return {
    traces: [
      {
        name: "one seed",
        mode: "markers",
        x: runs.map((run) => run.x),
        y: runs.map((run) => run.value),
        hovertext: runs.map((run) => `seed ${run.seed}: ${label(run.value)}`),
        hoverinfo: "text",
        marker: { color: colour("faint"), size: 7, opacity: 0.7 },
      },
      means("mean and 95% interval", colour("accent"), (each) => !isToUse(study, each)),
      means(leadingName(study), colour("lead"), (each) => isToUse(study, each)),
    ],
    layout: {
      xaxis: axis("", { tickvals, ticktext, showgrid: false }),
      yaxis: axis(study.objectives[0].name),
    },
  };
}

function paretoFigure(study, x, y) {
  const title = (objective) => `${objective.name} (${objective.direction})`;
  return {
    ...marks(study, study.completed, (some) => resultDots(study, some, x.of, y.of)),
    layout: { xaxis: axis(title(x)), yaxis: axis(title(y)) },
    logValues: study.completed.map(y.of),
  };
}

function parallelAxis(column, lines) {
  const scale = scaleOf(column, lines);
  const { tickvals, ticktext } = ticksOf(scale, shortened); // These ticks alone take no HTML.
  const span = scale.high - scale.low || 1;
  const unset = scale.low - span / 6;
  const values = lines.map(column.of).map((value) => (value == null ? unset : scale.place(value)));
  if (values.includes(unset)) {
    tickvals.unshift(unset);
    ticktext.unshift("not set");
  }
  const range = [least(values) - span / 50, scale.high + span / 50];
  return { label: label(column.name, 22), values, tickvals, ticktext, range };
}

// How far apart the axes must be for their names and ticks not to overlap, and the margins for them.
function roomFor(axes) {
  const PIXELS_A_LETTER = 7.5;
  const halfName = (axis) => (axis.label.replace(/&#\d+;/g, " ").length * PIXELS_A_LETTER) / 2;
  const ticks = (axis) => most(axis.ticktext.map((text) => text.length)) * PIXELS_A_LETTER + 10;
  const gaps = axes
    .slice(1)
    .map((axis, i) => Math.max(halfName(axes[i]) + halfName(axis) + 8, ticks(axis) + 8));
  const [l, r] = [Math.max(halfName(axes[0]), ticks(axes[0])), halfName(axes.at(-1)) + 12];
  const leastWidth = Math.ceil(l + r + gaps.length * most([0, ...gaps]));
  return { leastWidth, layout: { margin: { l, r, t: 48, b: 12 } } };
}

let hasWebGl = null;

function parallelFigure(study, objective) {
  hasWebGl ??= Boolean(document.createElement("canvas").getContext("webgl"));
  if (!hasWebGl) return "This plot needs WebGL.";
  if (!study.completed.length) return "No trial has completed.";
  const ranked = [...study.completed].sort(
    (a, b) =>
      (study.answer ? b.leads - a.leads : 0) ||
      objective.sign * (objective.of(a) - objective.of(b)),
  );
  const stride = Math.ceil(ranked.length / MOST_LINES);
  const lines = ranked.filter((_, index) => index % stride === 0).reverse(); // The best on top.
  const used = study.params.filter((param) => valuesOf(param, lines).length);
  const kept = mostImportantFirst(study, used, objective).slice(0, MOST_AXES);
  const columns = [...used.filter((param) => kept.includes(param)), ...study.objectives];
  const dimensions = columns.map((column) => parallelAxis(column, lines));
  const colorscale = [
    [0, colour("worst")],
    [0.9, colour("accent")],
    [1, colour("lead")],
  ];
  const color = lines.map((trial, rank) => (trial.leads ? 1 : (0.9 * (rank + 1)) / lines.length));
  const leading = study.isConfirmation ? "" : `; green: ${leadingName(study)}`;
  return {
    traces: [
      {
        type: "parcoords",
        dimensions,
        line: { color, cmin: 0, cmax: 1, colorscale },
        labelfont: { color: colour("ink"), size: 12 },
        tickfont: { color: colour("ink"), size: 11, shadow: `0 0 3px ${colour("card")}` },
        rangefont: { color: "transparent" },
      },
    ],
    ...roomFor(dimensions),
    note: [
      `Completed trials, from grey (worse) to blue (better)${leading}. Drag along an axis to filter.`,
      lines.length < ranked.length ? `An even sample of ${counted(lines.length)}.` : "",
      kept.length < used.length ? `The ${kept.length} most important parameters.` : "",
    ].join(" "),
  };
}

const MEMORIES = [
  { name: "GPU", of: (trial) => trial.gpuMemory },
  { name: "host", of: (trial) => trial.hostMemory },
];

function memoryFigure(study, kind) {
  if (!kind) return "No memory use has been recorded.";
  const trials = study.trials.filter((trial) => kind.of(trial) != null);
  const [unit, bytes] = most(trials.map(kind.of)) < 2 ** 31 ? ["MiB", 2 ** 20] : ["GiB", 2 ** 30];
  const size = (trial) => kind.of(trial) / bytes;
  const trace = ([outcome, some]) => ({
    ...dots(study, outcome, some, numberOf, size, { color: outcomeColour(outcome) }),
    hovertext: some.map((trial) => `${shownSize(kind.of(trial))}<br>${hoverText(study, trial)}`),
  });
  return {
    ...marks(study, trials, (some) => byOutcome(some).map(trace)),
    layout: {
      xaxis: countingAxis("trial", study.trials.length),
      yaxis: axis(`${kind.name} memory (${unit})`, { rangemode: "tozero" }),
    },
  };
}

function timelineFigure(study) {
  const started = study.trials.filter((trial) => trial.started);
  if (!started.length) return "No trial has started.";
  const latest = most(started.map((trial) => trial.ended ?? trial.started));
  const end = (trial) => trial.ended ?? (trial.outcome === "running" ? study.data.now : latest);
  const length = (trial) => Math.max(1, end(trial) - trial.started);
  const time = (trial) => (trial.ended ? `${shownDuration(timeOf(study, trial))}<br>` : "");
  const trace = ([outcome, some]) => ({
    name: outcome,
    uid: outcome,
    type: "bar",
    orientation: "h",
    base: some.map((trial) => new Date(trial.started).toISOString()),
    x: some.map(length),
    y: some.map(numberOf),
    width: 0.7,
    customdata: some.map((trial) => study.address(trial.number)),
    hovertext: some.map((trial) => time(trial) + hoverText(study, trial)),
    hoverinfo: "text",
    // The outline keeps a bar in sight when it is thinner than a pixel.
    marker: { color: outcomeColour(outcome), line: { color: outcomeColour(outcome), width: 1 } },
  });
  return {
    ...marks(study, started, (some) => byOutcome(some).map(trace)),
    layout: {
      barmode: "overlay",
      xaxis: axis("", { type: "date" }),
      yaxis: countingAxis("trial", study.trials.length),
    },
    note: study.data.budget && "A bar includes the time for which its trial was paused.",
  };
}
