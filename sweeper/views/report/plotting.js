// How a plot is put on the page: its card and controls, its axes, and users' text in it.
"use strict";

const DARK = matchMedia("(prefers-color-scheme: dark)");
const PLOT_CONFIG = { displayModeBar: false, showTips: false };

// A card with a plot. `choices()` gives lists of named options, and the reader picks one from each.
// `figure(...picked)` returns a sentence that says why there is nothing to draw, or
//   traces, layout  for Plotly
//   note            a sentence below the plot
//   leastWidth      in pixels; in a narrower card the plot scrolls sideways
//   logValues       the values on the y axis, if the reader may switch that to a log scale
//   isMany          true if there are too many trials to draw; see `marks`, which also makes
//                   `traces` a function of whether the reader wants them all the same
// The card is hidden while `isShown()` is false. The reader's choices are kept in the address.
class Plot {
  static #stale = new Set();
  static #isDrawing = false;
  static #isPointerDown = false;

  #pinned = [];
  #isLog = false;
  #resets = 0;
  #drawn = "";
  #controls = element("div", { class: "controls" });
  #area = element("div", { class: "plot", role: "img" });
  #scroller = element("div", { class: "scroller" }, this.#area);
  #note = note();

  constructor(id, title, { figure, choices = () => [], wide = false, isShown = () => true }) {
    Object.assign(this, { title, figure, choices, isShown });
    this.#area.ariaLabel = title;
    const parts = [heading(title), this.#controls, this.#scroller, this.#note];
    this.section = element("section", { id, class: wide && "wide" }, parts);
    new ResizeObserver(() => this.update()).observe(this.#scroller);
    DARK.addEventListener("change", () => this.update());
  }

  static {
    addEventListener("scroll", () => Plot.drawStale(), { passive: true });
    addEventListener("resize", () => Plot.drawStale());
    addEventListener("pointerdown", () => (Plot.#isPointerDown = true));
    for (const name of ["pointerup", "pointercancel", "blur"]) {
      addEventListener(name, () => {
        Plot.#isPointerDown = false;
        setTimeout(Plot.drawStale, 100); // Plotly first has to take in the zoom that was dragged.
      });
    }
  }

  update() {
    this.section.hidden = !this.isShown();
    Plot.#stale.add(this);
    queueMicrotask(Plot.drawStale);
  }

  // Plots are drawn one at a time, those in sight first. The live page leaves the others until they
  // come into sight. None is drawn during a drag, which that would break off.
  static async drawStale() {
    if (Plot.#isDrawing) return;
    Plot.#isDrawing = true;
    while (!Plot.#isPointerDown) {
      for (const plot of Plot.#stale) if (!plot.section.offsetParent) Plot.#stale.delete(plot);
      const waiting = [...Plot.#stale];
      const plot = waiting.find((each) => each.#isInSight()) ?? (!site.isLive && waiting[0]);
      if (!plot) break;
      document.body.ariaBusy = "true";
      await new Promise((resume) => setTimeout(resume)); // The page stays usable in between.
      Plot.#stale.delete(plot);
      await plot.#draw().catch(console.error);
    }
    Plot.#isDrawing = false;
    document.body.ariaBusy = "false";
  }

  #isInSight() {
    const { top, bottom } = this.section.getBoundingClientRect();
    return bottom > 0 && top < innerHeight;
  }

  async #draw() {
    await site.plotlyLoaded;
    const area = this.#area;
    const choices = this.choices();
    const keyOf = (choice) => `${this.section.id}.${choice}`;
    const chosen = (choice) => currentAddress().get(keyOf(choice));
    const picked = choices.map((options, i) => {
      const name = chosen(i) ?? this.#pinned[i];
      return options.find((option) => option.name === name) ?? options[0];
    });
    const figure = this.figure(...picked);
    area.hidden = typeof figure === "string";
    area.style.minWidth = figure.leastWidth ? `${figure.leastWidth}px` : "";
    const allowsLog = !!figure.logValues && least(figure.logValues.filter(isNumber)) > 0;
    // While the reader has zoomed in, new data changes neither the scale nor what is plotted.
    const isZoomed = [area.layout?.xaxis, area.layout?.yaxis].some((a) => a?.autorange === false);
    this.#pinned = isZoomed ? picked.map((option) => option?.name) : [];
    const wantsLog = chosen("log") && chosen("log") === "true";
    const wantsAll = chosen("all") === "true";
    this.#isLog = allowsLog && (wantsLog ?? (isZoomed ? this.#isLog : suitsLog(figure.logValues)));
    const traces = "isMany" in Object(figure) ? figure.traces(wantsAll) : figure.traces;

    const choose = (choice, value) => {
      keepInAddress({ [keyOf(choice)]: `${value}` });
      this.update();
    };
    const select = (options, i) =>
      element(
        "select",
        {
          "aria-label": `What to plot in ${this.title}`,
          hidden: options.length < 2,
          onchange: (event) => choose(i, event.target.value),
        },
        options.map(({ name }) =>
          element("option", { value: name, selected: name === picked[i].name }, name),
        ),
      );
    const toggle = (text, choice, checked) => {
      const onchange = (event) => choose(choice, event.target.checked);
      const box = element("input", { type: "checkbox", checked, onchange });
      return element("label", { "data-key": text }, box, ` ${text}`);
    };
    const save = () => Plotly.downloadImage(area, { filename: this.section.id, scale: 2 });
    const reset = () => (this.#resets++, this.update());
    patch(
      this.#controls,
      isZoomed && button("Reset zoom", reset, { class: "quiet", "data-key": "reset" }),
      choices.map(select),
      figure.isMany && toggle("all trials", "all", wantsAll),
      allowsLog && toggle("log scale", "log", this.#isLog),
      !area.hidden && button("PNG", save, { class: "quiet", title: "Save as a picture" }),
    );
    this.#note.className = area.hidden ? "empty" : "note";
    const notes = [
      figure.note,
      figure.isMany && !wantsAll && "Shown: the best, the latest, and a sample of the others.",
      figure.leastWidth > this.#scroller.clientWidth && "Scroll sideways for the rest.",
    ];
    patch(this.#note, area.hidden ? figure : notes.filter(Boolean).join(" "));
    if (area.hidden) return;

    if (this.#isLog) Object.assign(figure.layout.yaxis, logScale(figure.logValues));
    const layout = {
      ...commonLayout(),
      ...figure.layout,
      width: area.clientWidth,
      height: area.clientHeight,
      // Plotly keeps the reader's zoom and hidden traces for as long as this stays the same.
      uirevision: JSON.stringify([picked.map((each) => each?.name), this.#isLog, this.#resets]),
    };
    const drawn = JSON.stringify([traces, layout]);
    if (drawn === this.#drawn) return;
    const isFirst = !this.#drawn;
    this.#drawn = drawn;
    await Plotly.react(area, traces, layout, PLOT_CONFIG);
    if (isZoomed) this.update(); // The zoom may have ended, and its button must then go.
    if (!isFirst) return;
    area.on("plotly_relayout", () => this.update());
    area.on("plotly_click", ({ points: [point] }) => {
      const address = point.customdata ?? point.data.meta?.address;
      if (address) location.hash = address;
    });
  }
}

const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`);
const outcomeColour = (outcome) => colour(outcome) || colour("pruned");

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

function shortened(text, longest) {
  return text.length > longest ? `${text.slice(0, longest - 1)}…` : text;
}

// Plotly reads a subset of HTML, and `%{...}`, in labels and hover texts.
function label(value, longest = 40) {
  return shortened(shown(value), longest).replace(/[&<>%]/g, (sign) => `&#${sign.charCodeAt(0)};`);
}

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

function countingAxis(title, highest) {
  return axis(title, { tickformat: ",d", dtick: highest < 8 ? 1 : undefined });
}

const FEW_NUMBERS = 8;

// Where the values of a column lie along an axis: numbers by their value, and words below them,
// evenly spaced. `ticks` are the values to name on the axis.
function scaleOf(column, some) {
  const values = distinct(valuesOf(column, some)).sort(compare);
  const words = values.filter((value) => !isNumber(value));
  const numbers = values.filter(isNumber).sort(compare);
  const isFew = numbers.length <= FEW_NUMBERS;
  const isLog =
    numbers[0] > 0 && (column.log || (isFew ? spreadsBetterAsLog(numbers) : suitsLog(numbers)));
  const scaled = isLog ? Math.log10 : (value) => value;
  const [first, high] = numbers.length ? [scaled(numbers[0]), scaled(numbers.at(-1))] : [0, -1];
  const gap = high > first ? (high - first) / Math.max(4, words.length) : 1;
  const places = new Map(words.map((word, index) => [word, first - gap * (words.length - index)]));
  const place = (value) => (isNumber(value) ? scaled(value) : places.get(value));
  const low = first - gap * words.length;

  const isWhole = numbers.every(Number.isInteger);
  const quarters = [0, 0.25, 0.5, 0.75, 1]
    .map((share) => first + share * (high - first))
    .map((position) => (isLog ? 10 ** position : position))
    .map((value) => (isWhole ? Math.round(value) : value));
  const ticks = [];
  for (const value of [...words, ...(isFew ? numbers : quarters)]) {
    const hasRoom = !ticks.length || place(value) - place(ticks.at(-1)) >= (high - low) / 22;
    if (hasRoom) ticks.push(value);
    else if (value === numbers.at(-1)) ticks.splice(-1, 1, value);
  }
  const closeness = Math.abs(numbers.at(-1)) / (numbers.at(-1) - numbers[0]);
  const digits = high > first ? 3 + Math.max(0, Math.floor(Math.log10(closeness))) : 5;
  const isContinuous = !isFew && !words.length;
  return { place, low, high, ticks, digits: Math.min(digits, 15), isLog, isContinuous };
}

// Whether a few sorted numbers, such as 0.001, 0.01 and 0.1, lie far more evenly on a log scale.
function spreadsBetterAsLog(numbers) {
  const widestGap = (places) =>
    most(places.slice(1).map((place, i) => place - places[i])) / (places.at(-1) - places[0]);
  const isWide = numbers.at(-1) > 20 * numbers[0];
  return isWide && widestGap(numbers.map(Math.log10)) < 0.8 * widestGap(numbers);
}

function ticksOf(scale, asText) {
  return {
    tickvals: scale.ticks.map((value) => scale.place(value)),
    ticktext: scale.ticks.map((value) => asText(shown(value, scale.digits), 20)),
  };
}
