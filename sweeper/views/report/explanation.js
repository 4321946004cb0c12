// What matters, and each parameter's effect. data.py says what the data holds.
"use strict";

const explanationOf = (study, objective) => study.data.explanations?.[objective.index];
const effectsOf = (study, objective) => explanationOf(study, objective)?.parameters ?? [];
const shownShare = (share) => `${Math.round(100 * share)}%`;

function mostImportantFirst(study, columns, objective) {
  const names = effectsOf(study, objective).map((effect) => effect.name);
  const place = ({ name }) => (names.includes(name) ? names.indexOf(name) : names.length);
  return [...columns].sort((a, b) => place(a) - place(b));
}

function explanationCard(study) {
  const found = study.objectives.length === 1 && explanationOf(study, study.objectives[0]);
  if (!found?.space) return null;
  const sentences = [found.whatMatters, found.tooNarrow, found.moreBudget].filter(Boolean);
  return [
    heading("Explanation"),
    sentences.map((text) => element("p", {}, text)),
    note("For the next sweep:"),
    element("pre", {}, found.space),
  ];
}

function importanceFigure(study, objective) {
  const found = explanationOf(study, objective);
  if (!found) return "This is being worked out.";
  if (!found.parameters.some((effect) => effect.importance)) return found.whatMatters;
  const effects = found.parameters.slice(0, MOST_AXES).reverse();
  const [low, middle, high] = [0, 1, 2].map((at) => effects.map((e) => e.importance?.[at] ?? 0));
  const places = effects.map((_, index) => index);
  return {
    traces: [
      {
        type: "bar",
        orientation: "h",
        x: middle,
        y: places,
        width: Math.min(0.7, effects.length / 8),
        error_x: {
          array: high.map((end, i) => end - middle[i]),
          arrayminus: low.map((end, i) => middle[i] - end),
          color: colour("ink"),
          thickness: 1,
          width: 0,
        },
        hoverinfo: "skip",
        marker: { color: colour("accent") },
      },
      {
        type: "scatter",
        mode: "text",
        x: high,
        y: places,
        text: effects.map((e) => ` ${e.importance ? shownShare(e.importance[1]) : "cannot tell"}`),
        textposition: "middle right",
        cliponaxis: false,
        hoverinfo: "skip",
      },
    ],
    layout: {
      showlegend: false,
      margin: { l: 50, r: 44, t: 28, b: 40 },
      xaxis: axis("share of the differences between results", { tickformat: ".0%", range: [0, 1] }),
      yaxis: axis("", {
        tickvals: places,
        ticktext: effects.map(({ name }) => label(name, 28)),
        showgrid: false,
        ticklabelstandoff: 6,
      }),
    },
    note: "Each line is a 90% interval.",
  };
}

// The trials along one parameter, over its effect if the trials are enough to show one.
function effectFigure(study, param, objective) {
  const effect = effectsOf(study, objective).find(({ name }) => name === param?.name);
  const curve = (effect?.curve ?? []).filter(([, ...results]) => results.every(isNumber));
  const y = scoreIn(objective);
  const trials = scored(study).filter((trial) => param?.of(trial) != null && y(trial) != null);
  if (!trials.length)
    return param ? "No completed trial has it." : "The trials have no parameters.";
  const values = [...trials.map(param.of), ...curve.map(([value]) => value)];
  const scale = scaleOf({ ...param, of: (value) => value }, values);
  const [place, options] = scale.isContinuous
    ? [(value) => value, scale.isLog ? logScale(values) : {}]
    : [scale.place, ticksOf(scale, label)];
  const x = (trial) => place(param.of(trial));
  const under = curve.length ? effectTraces(curve, place, effect.isRange) : [];
  const notes = [
    `The ${effect?.isRange ? "line" : "diamond"} is the result with the other parameters as in the best trial, with its 90% interval.`,
    cutShortNote(trials),
    effect?.good ? `Good: ${effect.good}.` : "No value is clearly better than another.",
  ];
  return {
    ...marks(study, trials, (some) => [...under, ...resultDots(study, some, x, y)]),
    layout: {
      xaxis: axis(param.name, options),
      yaxis: axis(objective.name),
      shapes: effect?.goodRange ? [goodStrip(effect.goodRange.map(place))] : [],
    },
    logValues: trials.map(y),
    note: curve.length ? notes.filter(Boolean).join(" ") : cutShortNote(trials),
  };
}

function effectTraces(curve, place, isRange) {
  const x = curve.map(([value]) => place(value));
  const [low, middle, high] = [1, 2, 3].map((at) => curve.map((point) => point[at]));
  const common = { type: "scatter", x, hoverinfo: "skip", showlegend: false };
  const ink = colour("ink");
  if (!isRange) {
    const array = high.map((end, i) => end - middle[i]);
    const arrayminus = low.map((end, i) => middle[i] - end);
    const error_y = { array, arrayminus, color: ink, thickness: 1, width: 8 };
    const marker = { color: ink, symbol: "diamond", size: 9 };
    return [{ ...common, uid: "effect", mode: "markers", y: middle, error_y, marker }];
  }
  const edge = { ...common, mode: "lines", line: { width: 0 } };
  return [
    { ...edge, uid: "low", y: low },
    { ...edge, uid: "high", y: high, fill: "tonexty", fillcolor: "rgba(128, 128, 128, 0.2)" },
    { ...common, uid: "effect", mode: "lines", y: middle, line: { color: ink, width: 1.5 } },
  ];
}

function goodStrip([x0, x1]) {
  const style = { fillcolor: colour("accent"), opacity: 0.1, line: { width: 0 }, layer: "below" };
  return { type: "rect", x0, x1, yref: "paper", y0: 0, y1: 1, ...style };
}
