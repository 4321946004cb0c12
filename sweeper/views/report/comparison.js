// The card and the two plots of a study with `compare`.
"use strict";

function comparisonCard(study) {
  if (!study.data.compared) return null;
  const { by, sentence, notes, values } = study.data.compared;
  const [headings, ...lines] = study.data.compared.table;
  const row = (cells, place) => {
    const { number, settings } = values[place];
    const link = number != null && trialLink(study, number, number);
    const contents = [...cells.slice(0, -1), link, settings];
    const leads = number != null && number === study.answer?.number;
    return element(
      "tr",
      { class: leads && "leads" },
      contents.map((content) => element("td", {}, content)),
    );
  };
  return [
    heading(`Comparison of ${by}`),
    element("p", {}, sentence),
    table([...headings, "tuned settings"], lines.map(row)),
    notes.map(note),
  ];
}

// Green is left out, as it marks the trial to use.
const valueColour = (place) => overlayColour(place + (place >= 2));

const hasGains = (study) => study.data.compared?.values.some((each) => each.gain);

function gainsFigure(study) {
  const { baseline, values } = study.data.compared;
  const rows = values.filter((each) => each.gain).reverse();
  const trace = (each, place) => {
    const color = valueColour(values.indexOf(each));
    const reach = (end) => [Math.abs((each.gain.interval?.[end] ?? NaN) - each.gain.mean)];
    return {
      mode: "markers+text",
      x: [each.gain.mean],
      y: [place],
      text: [each.verdict + (each.undertuned ? ", undertuned" : "")],
      textposition: "top center",
      cliponaxis: false,
      customdata: [study.address(each.number)],
      error_x: { array: reach(1), arrayminus: reach(0), color },
      marker: { color, size: 12, symbol: each.verdict === "unclear" ? "diamond-open" : "diamond" },
      hoverinfo: "x",
      showlegend: false,
    };
  };
  const line = { color: colour("faint"), dash: "dot" };
  return {
    traces: rows.map(trace),
    layout: {
      xaxis: axis(`gain over ${baseline}`, { rangemode: "tozero" }),
      yaxis: axis("", {
        tickvals: rows.map((_, place) => place),
        ticktext: rows.map((each) => label(each.name)),
        range: [-0.6, rows.length - 0.4],
        showgrid: false,
      }),
      shapes: [{ type: "line", x0: 0, x1: 0, yref: "paper", y0: 0, y1: 1, line }],
    },
    note: "Right of the dotted line is better. The 95% intervals allow for imperfect tuning.",
  };
}

function tuningFigure(study) {
  const { unit, values } = study.data.compared;
  const trace = ({ name, spent, progress }, place) => {
    const points = progress.map(([x, [y], number]) => ({ x, y, number }));
    const last = points.at(-1);
    const all = last ? [...points, { ...last, x: Math.max(spent, last.x) }] : [];
    return {
      name: label(name),
      mode: "lines+markers",
      x: all.map((point) => point.x),
      y: all.map((point) => point.y),
      customdata: all.map((point) => study.address(point.number)),
      hovertext: all.map((point) => `trial ${point.number}: ${label(point.y)}`),
      hoverinfo: "text",
      line: { color: valueColour(place), shape: "hv" },
      marker: { size: all.map((_, i) => (i < points.length ? 7 : 0)) },
    };
  };
  const traces = values.map(trace).filter((each) => each.x.length);
  if (!traces.length) return "No trial has completed.";
  return {
    traces,
    layout: {
      xaxis: axis(`${unit} spent on each value`, { rangemode: "tozero" }),
      yaxis: axis(study.objectives[0].name),
      showlegend: true,
    },
    logValues: traces.flatMap((each) => each.y),
    note: "Each point is a single run. A line that moves near its end was still improving.",
  };
}

// What a finalist is called in a plot, or undefined without `compare`.
function comparedName({ data }, number) {
  const value = data.compared?.values.find((each) => each.number === number);
  return value ? label(value.name) : data.compared ? `trial ${number}` : undefined;
}
