// Axes: their scales, and their ticks.
"use strict";

// Whether a linear axis would squeeze most of the values against its end.
function suitsLog(values) {
  const sorted = values.filter(isNumber).sort((a, b) => a - b);
  const [low, middle, high] = [sorted[0], sorted[sorted.length >> 1], sorted.at(-1)];
  return low > 0 && high > 30 * low && high > 10 * middle;
}

function axis(title, options = {}) {
  const rule = colour("rule");
  return {
    title: { text: label(title, 50), standoff: 8, font: { size: 12 } },
    gridcolor: rule,
    linecolor: rule,
    zeroline: false,
    automargin: true,
    exponentformat: "e",
    ...options,
  };
}

function logScale(values) {
  const numbers = values.filter(isNumber);
  const decades = Math.log10(most(numbers) / least(numbers));
  const dtick = decades > 2.2 ? Math.ceil(decades / 8) : decades > 0.6 ? "D2" : undefined;
  return { type: "log", minorloglabels: "complete", dtick };
}

function countingAxis(title, highest, options = {}) {
  return axis(title, { tickformat: ",d", dtick: highest < 8 ? 1 : undefined, ...options });
}

// Where the values of a column lie along an axis. Words get a position each.
function scaleOf(column, some) {
  const values = valuesOf(column, some);
  const distinct = [...new Set(values)].sort(compare);
  const isNumeric = values.every(isNumber);
  if (!isNumeric || distinct.length === 1 || distinct.length < Math.min(7, values.length)) {
    const places = new Map(distinct.map((value, index) => [value, index]));
    const ticks = distinct.filter((_, index) => index % Math.ceil(distinct.length / 16) === 0);
    return { place: (value) => places.get(value), low: 0, high: distinct.length - 1, ticks };
  }
  const isLog = (column.log && distinct[0] > 0) || suitsLog(values);
  const place = isLog ? Math.log10 : (value) => value;
  const [low, high] = [place(distinct[0]), place(distinct.at(-1))];
  const digits = 3 + Math.max(0, Math.floor(Math.log10(Math.abs(high) / (high - low))));
  const isWhole = values.every(Number.isInteger);
  const ticks = [0, 0.25, 0.5, 0.75, 1]
    .map((share) => low + share * (high - low))
    .map((position) => (isLog ? 10 ** position : position))
    .map((value) => (isWhole ? Math.round(value) : value));
  return {
    place,
    low,
    high,
    ticks: [...new Set(ticks)],
    digits: Math.min(digits, 15),
    isLog,
    isContinuous: true,
  };
}

function ticksOf(scale, asText) {
  return {
    tickvals: scale.ticks.map((value) => scale.place(value)),
    ticktext: scale.ticks.map((value) => asText(shown(value, scale.digits), 20)),
  };
}
