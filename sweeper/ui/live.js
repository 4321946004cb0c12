// What the live page adds to the report's: data from the server, the list of studies, and controls.
"use strict";

// The token leaves the address, so that a bookmark or a screenshot does not give it away.
// Behind a proxy, several servers may share an origin, each under its own path.
const TOKEN_KEY = `token ${location.pathname}`;
const givenToken = new URLSearchParams(location.search).get("token");
if (givenToken) {
  localStorage.setItem(TOKEN_KEY, givenToken);
  history.replaceState(null, "", location.pathname + location.hash);
}

// Asks the server. With a `body`, it is a command. An error's message is for the reader.
async function ask(path, query = {}, body = null) {
  const headers = { "X-Sweeper-Token": localStorage.getItem(TOKEN_KEY) };
  const options = body ? { method: "POST", body: JSON.stringify(body) } : {};
  let response, text;
  try {
    const signal = AbortSignal.timeout(60_000);
    response = await fetch(`api/${path}?${new URLSearchParams(query)}`, {
      headers,
      signal,
      ...options,
    });
    text = await response.text();
  } catch {
    response = null;
  }
  // This server gives its refusals as plain text. Anything else comes from a proxy before it.
  const type = response?.headers.get("Content-Type") ?? "";
  const expected = response?.ok ? "application/json" : "text/plain";
  if (!type.startsWith(expected) || response.status > 500) {
    throw new Error(
      path === "command"
        ? "No answer came. It is safe to send this again: it will not be done twice."
        : "The server is gone, so this page is out of date. Sweeps do not depend on it. " +
            "Check the ssh tunnel, or run “sweep ui” again and open the address that it prints.",
    );
  }
  if (!response.ok) throw new Error(text);
  return JSON.parse(text);
}

const studies = new Map();

// A study has one request at a time, so that its updates are taken in their order.
function updatedStudy(key) {
  if (!studies.has(key)) studies.set(key, { study: new Study(key), asking: null });
  const entry = studies.get(key);
  const { study } = entry;
  entry.asking ??= ask("study", { study: key, since: study.version ?? "" })
    .then((changes) => (study.update(changes), study))
    .finally(() => (entry.asking = null));
  return entry.asking;
}

// The details of a trial that has ended are asked for once. A changed row is a new object.
const knownDetails = new WeakMap();

async function trialDetails(study, trial, { withLog }) {
  const known = knownDetails.get(trial);
  if (known && trial.ended && (known.withLog || !withLog)) return known;
  const query = { study: study.key, trial: trial.number, ...(withLog && { log: 1 }) };
  const details = { ...(await ask("trial", query)), withLog };
  knownDetails.set(trial, details);
  return details;
}

class ListView {
  #header = element("header");
  #list = card("studies", true);
  #chosen = new Set();
  root = element("div");

  async refresh() {
    this.answer = await ask("studies");
    if (!this.root.firstChild) this.root.append(this.#header, element("main", {}, this.#list));
    this.#show();
  }

  #show() {
    const { folder, studies } = this.answer;
    const address = (...keys) => `#${new URLSearchParams(keys.map((key) => ["study", key]))}`;
    const running = studies.filter((study) => study.state === "running");
    const status = `${counted(studies.length)} in ${folder}, ${counted(running.length)} running`;
    const overlay = studies.length > 1 && overlayButton(this.#chosen, address(...this.#chosen));
    showHeader(this.#header, [], "Studies", status, overlay);
    const basisOf = ({ seeds, defaults }) =>
      (seeds ? `mean of ${plural(seeds, "seed")}` : "single run") +
      (defaults ? ", your defaults" : "");
    const row = ({ key, state, spent, best, problem }) => {
      const params = Object.entries(best?.params ?? {});
      const pair = ([name, value]) => `${name}=${shown(value ?? "None", 3)}`;
      const text = problem ?? params.map(pair).join("  ");
      const link =
        best && element("a", { href: `${address(key)}&trial=${best.number}` }, best.number);
      return element(
        "tr",
        { "data-key": key },
        chooser(this.#chosen, key, key, () => this.#show()),
        element("td", {}, element("a", { href: address(key) }, element("b", {}, key))),
        element("td", {}, dot(state, state)),
        element("td", { class: "number" }, spent != null && counted(spent)),
        element(
          "td",
          { class: "number" },
          best?.values.map((value) => shown(value, 6)),
        ),
        element("td", { class: "empty" }, best && basisOf(best)),
        element("td", { class: "number" }, link),
        element("td", { class: "empty", title: text }, text),
      );
    };
    const numbers = ["ended", "best", "", "in trial"].map((name) =>
      element("th", { class: "number" }, name),
    );
    const rows = distinct([...running, ...studies]).map(row);
    patch(
      this.#list,
      studies.length
        ? table([chooserHeading(), "study", "state", ...numbers, "its parameters"], rows)
        : sentence(
            "No study is here yet. Begin one with “sweep start CONFIG”, and it will appear.",
          ),
    );
  }
}

const randomId = () =>
  [...crypto.getRandomValues(new Uint8Array(16))]
    .map((byte) => byte.toString(16).padStart(2, "0"))
    .join("");

// Opens a form that sends one command. `about()` says what that does to the study as it is now.
// `command()` gives the request's body, or null while the fields ask for nothing. A form with
// fields can be sent only once it shows how the server reads them.
function openForm(study, { title, about, fields, action, isDangerous, path = "command", command }) {
  const [explanation, understood] = [sentence(), element("p", { class: "understood" })];
  const [refusal, failure] = [0, 1].map(() => element("p", { role: "alert" }));
  const style = isDangerous ? "danger" : "primary";
  const submit = element("button", { class: style, disabled: Boolean(fields) }, action);
  let isSending = false;

  // The same values keep their id, by which the sweep knows a command that is sent again.
  const ids = new Map();
  const body = () => {
    const made = command();
    const text = JSON.stringify(made);
    if (!ids.has(text)) ids.set(text, randomId());
    return made && { ...made, id: ids.get(text) };
  };
  const preview = async () => {
    patch(explanation, about());
    if (!fields || isSending) return;
    const asked = body();
    // If the server is gone, the page says so, and what was understood before stays.
    const read = asked ? await ask("preview", { study: study.key }, asked).catch(() => null) : {};
    if (!read || asked?.id !== body()?.id || isSending) return;
    const lines = read.said?.join("\n");
    patch(understood, lines && [element("b", {}, "Once you send this\n"), lines]);
    patch(refusal, read.refusal !== failure.textContent && read.refusal);
    submit.disabled = !read.said;
  };
  let typing;
  const oninput = () => {
    submit.disabled = true;
    patch(failure);
    clearTimeout(typing);
    typing = setTimeout(preview, 150);
  };
  const onsubmit = async (event) => {
    event.preventDefault();
    submit.disabled = isSending = true;
    try {
      const said = await ask(path, { study: study.key }, body());
      dialog.close();
      toast(said.join("\n"));
      refresh();
    } catch (error) {
      patch(failure, error.message);
      submit.disabled = isSending = false;
      submit.focus();
    }
  };
  const close = button("Close", () => dialog.close());
  const buttons = element("footer", {}, close, submit);
  const outcome = element("div", { class: "outcome" }, understood, refusal, failure, buttons);
  const form = element("form", { onsubmit, oninput }, heading(title), explanation, fields, outcome);
  const dialog = element("dialog", { "aria-label": title }, form);
  dialog.onclose = () => dialog.remove();
  document.body.append(dialog);
  dialog.showModal();
  (async () => {
    while (dialog.open) {
      await preview();
      await new Promise((resume) => setTimeout(resume, 1000));
    }
  })();
}

let toastTimer;

function toast(text) {
  const place = document.getElementById("toast");
  patch(place, text);
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => patch(place), 4000 + 50 * text.length);
}

const field = (name, ...inputs) =>
  element("div", { class: "field" }, element("span", {}, name), element("div", {}, inputs));
const textInput = (name, value, placeholder) =>
  element("input", {
    name,
    value,
    placeholder,
    "aria-label": name,
    spellcheck: "false",
    autocomplete: "off",
  });

// `start` has the parameters to begin with, as they would be typed.
function addTrial(study, start = {}) {
  const inputs = study.data.controls.params.map(({ name, choices, low, high }) => {
    const value = own(start, name) ?? "";
    if (!choices) return textInput(name, value, low ? `drawn from ${low} to ${high}` : "drawn");
    const option = (text) =>
      element("option", { value: text, selected: text === value }, text || "drawn");
    return element(
      "select",
      { name, "aria-label": name },
      distinct(["", ...choices, value]).map(option),
    );
  });
  openForm(study, {
    title: "Add a trial",
    about: () =>
      inputs.length
        ? `What you leave empty is drawn. ${study.data.outlook.add}`
        : "No parameter is known yet, because no trial has drawn one.",
    fields: inputs.map((input) => field(input.name, input)),
    action: "Add",
    command() {
      const given = inputs.filter((input) => input.value.trim());
      const assignments = given.map((input) => `${input.name}=${input.value}`);
      return given.length ? { kind: "add", assignments } : null;
    },
  });
}

const SETTING_GROUPS = {
  "Size of the sweep": ["n_jobs", "n_trials", "budget", "timeout", "target"],
  Limits: [
    "trial_timeout",
    "stall_timeout",
    "trial_memory",
    "grace_period",
    "retries",
    "max_failures",
  ],
};

// Choices are read as in a config, but their brackets may be left out.
const asChoices = (text) => (/^[[{]/.test(text) ? text : `[${text}]`);

function changeSettings(study) {
  const { fields, params } = study.data.controls;
  const edits = [];
  const edit = (key, spell = (text) => text || "null") => {
    const input = textInput(key, fields[key], "none");
    edits.push(() => input.value.trim() !== fields[key] && [key, spell(input.value.trim())]);
    return input;
  };
  const parameter = ({ name, choices }) => {
    const key = `space.${name}`;
    if (key in fields) return field(name, choices ? edit(key, asChoices) : edit(key));
    return field(name, edit(`${key}.low`), "to", edit(`${key}.high`));
  };
  const [size, limits] = Object.entries(SETTING_GROUPS).map(([title, keys]) => [
    title,
    keys.filter((key) => key !== "budget" || fields.budget).map((key) => field(key, edit(key))),
  ]);
  const space = params.filter((param) => param.isDeclared).map(parameter);
  openForm(study, {
    title: "Change settings",
    about: () => study.data.outlook.set,
    fields: [
      element("h3", {}, size[0]),
      size[1],
      element("h3", {}, "Space"),
      space.length
        ? space
        : sentence("The objective declares its parameters; change them in its code."),
      element("details", {}, element("summary", {}, limits[0]), limits[1]),
    ],
    action: "Apply",
    command() {
      const edited = edits.map((changed) => changed()).filter(Boolean);
      const assignments = edited.map(([key, text]) => `${key}=${text}`);
      const seen = Object.fromEntries(edited.map(([key]) => [key, fields[key]]));
      return edited.length ? { kind: "set", assignments, seen } : null;
    },
  });
}

function stopSweep(study) {
  openForm(study, {
    title: `Stop ${study.data.name}?`,
    about: () => study.data.outlook.stop,
    action: "Stop the sweep",
    isDangerous: true,
    path: "stop",
    command: () => ({}),
  });
}

function cancelTrial(study, { number }) {
  openForm(study, {
    title: `Cancel trial ${number}?`,
    about: () =>
      "It ends for good. What it has spent stays spent, and the search does not avoid its parameters.",
    action: "Cancel the trial",
    isDangerous: true,
    command: () => ({ kind: "cancel", trial: number }),
  });
}

function waitingTrials(study) {
  const waiting = study.data.controls?.waiting ?? [];
  const row = ([name, params]) => {
    const withdraw = () =>
      openForm(study, {
        title: `Withdraw ${name}?`,
        about: () => `The trial with ${params} will not run.`,
        action: "Withdraw the trial",
        isDangerous: true,
        command: () => ({ kind: "cancel", trial: name }),
      });
    const attributes = { class: "danger", "aria-label": `Withdraw ${name}` };
    return element(
      "tr",
      { "data-key": name },
      element("td", {}, name),
      element("td", { title: params }, params),
      element("td", { class: "actions" }, button("Withdraw", withdraw, attributes)),
    );
  };
  if (!waiting.length) return null;
  return [heading("Added and waiting"), table(["name", "parameters", ""], waiting.map(row))];
}

function studyActions(study) {
  const { controls, state, isConfirming, isStopping } = study.data;
  const showWaiting = () => document.getElementById("waiting").scrollIntoView();
  const action = (text, act, style) =>
    button(text, () => act(study), { class: style, "data-key": text });
  return [
    controls?.waiting.length > 0 &&
      action(`${plural(controls.waiting.length, "added trial")} waiting`, showWaiting, "quiet"),
    controls && [action("Add a trial", addTrial), action("Settings", changeSettings)],
    (state === "running" || isConfirming) && !isStopping && action("Stop", stopSweep, "danger"),
  ];
}

function trialActions(study, trial, { isBrief, details }) {
  const { controls } = study.data;
  if (!controls) return [];
  const isUnfinished = ["running", "paused", "interrupted"].includes(trial.outcome);
  const name = `Cancel trial ${trial.number}`;
  const cancel = controls.cancelled.includes(trial.number)
    ? element("span", { class: "empty" }, "being cancelled")
    : button("Cancel", () => cancelTrial(study, trial), {
        class: "danger",
        "aria-label": name,
        "data-key": name,
      });
  const copy = () => addTrial(study, details.typedParams);
  return [!isBrief && button("Add a trial like this", copy), isUnfinished && cancel];
}

// Plotly takes a second to load. Meanwhile the server reads the study, and the rest is shown.
const plotlyLoaded = new Promise((onload, onerror) => {
  const src = document.currentScript.dataset.plotly;
  document.head.append(Object.assign(element("script", { src }), { onload, onerror }));
});

Object.assign(site, {
  isLive: true,
  plotlyLoaded,
  study: updatedStudy,
  details: trialDetails,
  studyActions,
  waitingTrials,
  trialActions,
  home: () => new ListView(),
});

// A page that is slow to update does so less often, and one that is out of sight not at all.
(async function keepUpToDate() {
  for (;;) {
    const began = performance.now();
    if (!document.hidden || !currentView) await refresh();
    const pause = Math.min(2000, Math.max(500, performance.now() - began));
    await new Promise((resume) => setTimeout(resume, pause));
  }
})();
