// The table of trials. Only one page of it is in the document at a time.
"use strict";

(function showTable() {
  const PAGE_LENGTH = 50;
  const section = document.getElementById("trials");
  const find = (selector) => section.querySelector(selector);

  const outcomeOf = (trial) => trial.outcome + (trial.infeasible ? " (infeasible)" : "");
  const logLink = (text, trial) =>
    trial.log ? element("a", { href: trial.log, title: "Its log" }, text) : text;
  const outcomeDot = (text, trial) => element("span", { className: `dot ${trial.outcome}` }, text);
  const columns = [
    { name: "trial", of: (trial) => trial.number, wrap: logLink },
    { name: "outcome", of: outcomeOf, wrap: outcomeDot },
    ...objectives,
    ...params,
    { name: "last report", of: (trial) => trial.report },
    { name: "step", of: (trial) => trial.step },
    {
      name: "time",
      of: (trial) => trial.ended && trial.ended - trial.started,
      show: shownDuration,
    },
    { name: "host memory", of: (trial) => trial.hostMemory, show: shownSize },
    { name: "GPU memory", of: (trial) => trial.gpuMemory, show: shownSize },
    { name: "attempts", of: (trial) => (trial.attempts > 1 ? trial.attempts : null) },
    ...attributes,
    { name: "reason", of: (trial) => trial.reason },
  ]
    .filter((column) => valuesOf(column).length)
    .map((column) => ({ ...column, className: valuesOf(column).every(isNumber) ? "number" : "" }));

  const ranking = columns.find((column) => column.sign);
  const view = { column: ranking ?? columns[0], sign: ranking?.sign ?? 1, page: 0 };

  function textOf(column, trial) {
    const value = column.of(trial);
    return value == null ? "" : (column.show ?? shown)(value);
  }

  function matching() {
    const words = find("input").value.toLowerCase().split(/\s+/).filter(Boolean);
    return trials.filter((trial) =>
      words.every((word) => {
        trial.text ??= columns
          .map((column) => textOf(column, trial))
          .join(" ")
          .toLowerCase();
        return trial.text.includes(word);
      }),
    );
  }

  function inOrder(one, other) {
    const [a, b] = [view.column.of(one), view.column.of(other)];
    return a == null || b == null ? (a == null) - (b == null) : view.sign * compare(a, b);
  }

  function cell(column, trial) {
    const text = textOf(column, trial);
    const title = column.show ? "" : (column.of(trial) ?? "");
    return element(
      "td",
      { className: column.className, title },
      column.wrap?.(text, trial) ?? text,
    );
  }

  function heading(column) {
    const sort = () => update({ column, sign: column === view.column ? -view.sign : 1, page: 0 });
    const button = element("button", { onclick: sort }, column.name);
    return element("th", { className: column.className }, button);
  }

  function update(changes) {
    Object.assign(view, changes);
    const found = matching().sort(inOrder);
    const first = view.page * PAGE_LENGTH;
    const page = found.slice(first, first + PAGE_LENGTH);
    const row = (trial) =>
      element(
        "tr",
        { className: trial.leads ? "leads" : "" },
        ...columns.map((c) => cell(c, trial)),
      );
    find("tbody").replaceChildren(...page.map(row));
    section.querySelectorAll("th").forEach((th, index) => {
      th.ariaSort =
        columns[index] !== view.column ? null : view.sign > 0 ? "ascending" : "descending";
    });
    find("footer span").textContent = page.length
      ? `${counted(first + 1)}–${counted(first + page.length)} of ${counted(found.length)}`
      : "No trials.";
    find("#previous").disabled = view.page === 0;
    find("#next").disabled = first + page.length >= found.length;
    find("#previous").hidden = find("#next").hidden = found.length <= PAGE_LENGTH;
  }

  find("thead tr").append(...columns.map(heading));
  find("input").oninput = () => update({ page: 0 });
  find("#previous").onclick = () => update({ page: view.page - 1 });
  find("#next").onclick = () => update({ page: view.page + 1 });
  update({});
})();
