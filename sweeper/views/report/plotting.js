// How a plot is put on the page: its controls, its colours, and users' text in it.
"use strict";

function shortened(text, longest) {
  return text.length > longest ? `${text.slice(0, longest - 1)}…` : text;
}

// Plotly reads a subset of HTML, and `%{...}`, in labels and hover texts.
function label(value, longest = 40) {
  return shortened(shown(value), longest).replace(/[&<>%]/g, (sign) => `&#${sign.charCodeAt(0)};`);
}

function hoverText(trial) {
  const pairs = [...objectives, ...params].filter((column) => column.of(trial) != null);
  return (trial.hoverText ??= [
    `<b>trial ${trial.number}</b> ${trial.outcome}${trial.infeasible ? " (infeasible)" : ""}`,
    ...(trial.reason ? [label(trial.reason, 70)] : []),
    ...(trial.report == null ? [] : [`${label(trial.report)} at step ${trial.step}`]),
    ...pairs.slice(0, 16).map((column) => `${label(column.name)}: ${label(column.of(trial))}`),
  ].join("<br>"));
}

const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`);

function outcomeColour(outcome) {
  const sample = document.querySelector(`.shares .${outcome}`);
  return getComputedStyle(sample).getPropertyValue("--outcome");
}

function byOutcome(some) {
  const outcomes = [...new Set(some.map((trial) => trial.outcome))].sort();
  return outcomes.map((outcome) => [outcome, some.filter((trial) => trial.outcome === outcome)]);
}

// A marker for each trial.
function dots(name, some, x, y, marker) {
  return {
    name,
    type: "scatter",
    mode: "markers",
    x: some.map(x),
    y: some.map(y),
    hovertext: some.map(hoverText),
    hoverinfo: "text",
    marker: { size: trials.length > 500 ? 4 : 7, opacity: 0.75, ...marker },
  };
}

// `plot.figure` takes one option from each of `plot.choices`. It returns a sentence that says why
// there is nothing to draw, or { traces, layout, note, logValues }. With `logValues`, which are the
// values on the y axis, the reader may switch that axis to a log scale.
function showPlot(section, plot) {
  const choices = plot.choices ?? [];
  const selects = choices.map((options) =>
    element(
      "select",
      { hidden: options.length < 2, onchange: () => draw() },
      ...options.map((option) => element("option", {}, option.name)),
    ),
  );
  const log = element("input", { type: "checkbox", onchange: () => draw(log.checked) });
  const logSwitch = element("label", { hidden: true }, log, " log scale");
  const area = element("div", { className: "plot" });
  const note = element("p");
  section.append(element("div", { className: "controls" }, ...selects, logSwitch), area, note);

  async function draw(wantsLog) {
    const figure = plot.figure(...choices.map((options, i) => options[selects[i].selectedIndex]));
    area.hidden = typeof figure === "string";
    note.className = area.hidden ? "empty" : "note";
    note.textContent = area.hidden ? figure : (figure.note ?? "");
    logSwitch.hidden = !(figure.logValues && least(figure.logValues.filter(isNumber)) > 0);
    if (area.hidden) return;
    log.checked = !logSwitch.hidden && (wantsLog ?? suitsLog(figure.logValues));
    if (log.checked) Object.assign(figure.layout.yaxis, logScale(figure.logValues));
    await Plotly.newPlot(area, figure.traces, { ...commonLayout(), ...figure.layout }, PLOT_CONFIG);
  }
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => draw(log.checked));
  return draw();
}

function commonLayout() {
  return {
    font: { family: getComputedStyle(document.body).fontFamily, size: 12, color: colour("faint") },
    paper_bgcolor: colour("card"),
    plot_bgcolor: colour("card"),
    margin: { l: 50, r: 10, t: 28, b: 40 },
    hovermode: "closest",
    hoverlabel: { align: "left", bgcolor: colour("card"), font: { color: colour("ink") } },
    showlegend: true,
    legend: {
      orientation: "h",
      x: 0,
      y: 1,
      yanchor: "bottom",
      font: { size: 11 },
      traceorder: "normal",
    },
  };
}

const PLOT_CONFIG = {
  responsive: true,
  displaylogo: false,
  showTips: false,
  modeBarButtons: [["toImage", "zoom2d", "pan2d", "resetScale2d"]],
};
