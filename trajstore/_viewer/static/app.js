// What is chosen, and the panels that follow it.
"use strict";

const $ = (selector) => document.querySelector(selector);
const POLL_MS = 1500;
const PLAY_MS = 100;
const state = { run: null, picked: {}, frame: 0, base: 0, tensor: null, row: 0, playing: false };
const shown = { curves: [] }; // and each slow panel's last answer
const plural = (count, noun) => `${count.toLocaleString()} ${noun}${count === 1 ? "" : "s"}`;
const about = () => ({ group: state.run.group, edition: state.run.edition });
const frameName = (index) => `frame ${state.run.labels[index]}`;

function frameAt(x) {
  const gaps = state.run.places.map((place) => Math.abs(place - x));
  return gaps.indexOf(gaps.reduce((a, b) => Math.min(a, b)));
}

const charts = {
  changes: new Chart($("#changes .chart"), "line", ({ x, y }) => {
    const size = (tensor) => tensor.shape.reduce((a, b) => a * b, 1);
    const own = state.run.tensors.filter((one) => one.layer === shown.survey.layers[Math.round(y)]);
    choose(frameAt(x), own.sort((a, b) => size(b) - size(a))[0]?.name);
  }),
  path: new Chart($("#path .chart"), "ring", ({ pointIndex }) => choose(shown.path.frames[pointIndex])),
  histogram: new Chart($("#histogram .chart"), "line", ({ x }) => choose(frameAt(x))),
};

function say(panel, text, tone = "") {
  const note = $(`#${panel} h2 .note`);
  if (note.textContent !== text) Object.assign(note, { textContent: text, className: `note ${tone}` });
}

const panels = {
  survey: {
    sections: ["doctor", "changes"],
    draw(survey) {
      const count = survey.findings.length + survey.more;
      say("doctor", count ? plural(count, "finding") : "Nothing wrong found.", count ? "bad" : "good");
      $("#findings").replaceChildren(...survey.findings.map((one) => element("li", {}, element(
        "button", { onclick: () => choose(one.index, one.tensor) },
        element("b", { className: "bad" }, one.kind), ` at ${frameName(one.index)}`,
        one.tensor === null ? "" : `, ${one.tensor}`, ":", element("span", { className: "note" }, ` ${one.message}`),
      ))));
      const binned = survey.starts.length <= survey.starts.at(-1) ? "; the largest in each column" : "";
      say("changes", `update / weights${binned}; grey: none, red: not finite`);
      drawChanges(charts.changes, state.run, survey);
    },
  },
  path: {
    sections: ["path"],
    draw(path) {
      const notes = ["principal components"];
      if (path.frames.length < state.run.labels.length) notes.push(plural(path.frames.length, "frame"));
      if (path.share < 1) notes.push(`${(100 * path.share).toPrecision(2)}% of the weights that move`);
      say("path", notes.join(", "));
      drawPath(charts.path, state.run, path);
    },
  },
  histogram: {
    sections: ["histogram"],
    draw(histogram) {
      say("histogram", state.tensor + (histogram.sampled ? ", a sample of its values" : ""));
      drawHistogram(charts.histogram, state.run, histogram);
    },
  },
  difference: {
    sections: ["difference"],
    draw({ rows, unmatched, b = state.frame }) {
      const odd = unmatched.length ? `; ${plural(unmatched.length, "tensor")} not comparable` : "";
      say("difference", `${frameName(state.base)} → ${frameName(b)}${odd}`);
      $("#difference tbody").replaceChildren(...rows.map((row) => element(
        "tr", { onclick: () => choose(state.frame, row[0]), className: row[0] === state.tensor ? "chosen" : "" },
        ...row.map((cell) => element("td", {}, cell)),
      )));
    },
  },
};

// A `quiet` one only brings a panel up to date, so what it shows meanwhile is still true.
function load(question, query = {}, { quiet = false, delay = 0 } = {}) {
  const { sections, draw } = panels[question];
  if (quiet && slow.wanted.has(question)) return;
  const body = $(`#${sections.at(-1)} > div`);
  const count = state.run.labels.length;
  const onProgress = (share) => quiet || sections.forEach((one) => say(one, `working… ${Math.round(100 * share)}%`));
  body.classList.toggle("stale", !quiet);
  if (!quiet) shown[question] = null;
  onProgress(0);
  askSlowly(question, { ...about(), ...query, count }, onProgress, (answer) => {
    const problem = answer.error ?? answer.notice;
    body.classList.toggle("stale", Boolean(problem));
    shown[question] = problem ? null : answer;
    if (problem) sections.forEach((one) => say(one, problem, answer.error ? "bad" : ""));
    else draw(answer);
    moveCursors();
    if (question !== "difference" && count < state.run.labels.length) followUp(question, query);
  }, delay);
}

// The map is carried on, but these two start from nothing: a long run can wait for them.
function followUp(question, query) {
  load(question, query, { quiet: true, delay: question === "survey" ? 0 : Math.min(20 * state.run.labels.length, 20000) });
}

function drawMetrics() {
  const families = curveFamilies(state.run);
  const most = 24;
  const kept = new Map(shown.curves.map((one) => [one.key, one]));
  say("metrics", families.length ? (families.length > most ? `the first ${most} of ${families.length}` : "") : "No frame has any.");
  shown.curves = families.slice(0, most).map(([key, curves]) => {
    const [legend, box] = [element("div", { className: "legend" }), element("div", { className: "chart" })];
    const old = kept.get(key);
    kept.delete(key);
    const chart = () => new Chart(box, "line", ({ x }) => choose(frameAt(x)));
    return { ...(old ?? { key, legend, card: element("div", {}, legend, box), chart: chart() }), curves };
  });
  kept.forEach((gone) => gone.chart.clear());
  $("#curves").replaceChildren(...shown.curves.map((one) => one.card));
  moveCursors();
  return Promise.all(shown.curves.map((one) => drawCurves(one.chart, state.run, one.curves, $("#logarithmic").checked)));
}

function moveCursors() {
  const x = state.run.places[state.frame];
  for (const { chart, legend, curves } of shown.curves) {
    chart.point(x);
    legend.replaceChildren(...curves.map(({ name, values, hue }) => element(
      "span", { style: `color: var(--${hue})` }, `${name} `, element("b", {}, number(values[state.frame])),
    )));
  }
  charts.changes.point(x);
  charts.histogram.point(x);
  const near = shown.path?.frames.findLastIndex((one) => one <= state.frame);
  charts.path.point(shown.path?.coordinates[0][near], shown.path?.coordinates[1][near] ?? 0);
}

// One request at a time: a dragged slider skips the frames that it passes meanwhile.
const pictures = { busy: false, wanted: false, baseKey: null, base: null };

async function showValues() {
  pictures.wanted = state.tensor !== null;
  if (pictures.busy) return;
  pictures.busy = true;
  slow.urgent++;
  try {
    while (pictures.wanted) {
      pictures.wanted = false;
      const query = { ...about(), tensor: state.tensor, row: state.row };
      const [base, frame, edition] = [state.base, state.frame, state.run.edition];
      const key = JSON.stringify([query, base]);
      if (key !== pictures.baseKey) {
        pictures.base = decode(await ask("values", { ...query, frame: base }));
        pictures.baseKey = pictures.base.error ? null : key;
      }
      const current = decode(await ask("values", { ...query, frame }));
      if (edition === state.run.edition) drawValues({ index: base, ...pictures.base }, { index: frame, ...current });
    }
  } finally {
    pictures.busy = false;
    slow.urgent--;
  }
}

function drawValues(a, b) {
  // One scale for both, unless that would leave one of them blank.
  const shared = Math.max(a.reach ?? 0, b.reach ?? 0);
  const reach = (one) => (one.reach < shared / 4 ? one.reach : shared);
  const delta = subtracted(a, b);
  drawImage($("#image-a"), `A: ${frameName(a.index)}`, a, reach(a));
  drawImage($("#image-b"), `B: ${frameName(b.index)}${STORED && b.index !== state.frame ? ", the nearest in this report" : ""}`, b, reach(b));
  drawImage($("#image-delta"), "B − A", delta, delta.reach);
  const { shape, first, rows, total } = b.values ? b : a;
  say("values", shape ? `${shape.join(" × ") || "scalar"}; blue: below zero, orange: above` : "");
  $("#rows").hidden = !(rows < total);
  Object.assign($("#row"), { max: total - rows, value: state.row, hidden: Boolean(STORED) });
  $("#rows output").textContent = `${first} to ${first + rows - 1} of ${total}`;
}

function choose(frame, tensor) {
  const { labels, tensors } = state.run;
  state.frame = Math.max(0, Math.min(labels.length - 1, frame));
  $("#slider").value = state.frame;
  $("#current").textContent = frameName(state.frame);
  if (tensor !== state.tensor && tensors.some((one) => one.name === tensor)) {
    Object.assign(state, { tensor, row: 0 });
    $("#tensor").value = tensor;
    load("histogram", { tensor });
  }
  moveCursors();
  showValues();
  load("difference", { a: state.base, b: state.frame }, { delay: STORED ? 0 : 400 });
}

function compareWith(frame) {
  $("#base").setCustomValidity(frame < 0 ? "No frame has this label." : "");
  if (!$("#base").reportValidity()) return;
  state.base = frame;
  $("#base").value = state.run.labels[frame];
  choose(state.frame);
}

async function show(run) {
  const before = state.run;
  const fresh = before?.edition !== run.edition || !before.labels.length;
  const atEnd = fresh || state.frame === before.labels.length - 1;
  const count = run.labels.length;
  state.run = run;
  $("#title").textContent = run.title;
  document.title = `${run.title} · trajstore`;
  $("#summary").textContent = `${plural(count, "frame")} · ${plural(run.tensors.length, "tensor")}${STORED ? " · report" : ""}`;
  if (fresh || `${before.groups}` !== `${run.groups}`) {
    $("#group").replaceChildren(...run.groups.map((name) => new Option(name ?? "(unnamed)", "", false, name === run.group)));
    $("#group").hidden = run.groups.length < 2 && run.group === null;
  }
  $("main").hidden = $("#transport").hidden = !count;
  $("#empty").hidden = count > 0;
  $("#empty").textContent = STORED ? "This run has no frames." : "No frames yet. They will show here as they are written.";
  if (fresh) {
    slow.wanted.clear();
    Object.values(charts).forEach((chart) => chart.clear());
    $("#findings").replaceChildren();
    shown.curves.splice(0).forEach((one) => one.chart.clear());
    Object.assign(state, { base: 0, frame: Math.max(0, count - 1), tensor: null });
    $("#base").value = run.labels[0] ?? "";
  }
  if (!count) return;
  $("#slider").max = count - 1;
  if (fresh || before.tensors.length !== run.tensors.length) {
    $("#tensor").replaceChildren(...run.tensors.map(({ name }) => new Option(name, name, false, name === state.tensor)));
  }
  $("#values").hidden = $("#histogram").hidden = !run.tensors.length;
  const first = run.tensors.find((one) => one.shape.length > 1) ?? run.tensors[0];
  for (const question of ["survey", "path"]) (fresh ? load : followUp)(question);
  if (!fresh && state.tensor !== null) followUp("histogram", { tensor: state.tensor });
  if (atEnd) choose(count - 1, state.tensor ?? first?.name);
  slow.urgent++;
  try {
    while (fresh && pictures.busy) await pause(10);
    if (state.run === run) await drawMetrics();
  } finally {
    slow.urgent--;
  }
}

async function refresh() {
  const picked = state.picked;
  const run = await ask("overview", { ...picked, known: state.run?.version });
  if (picked !== state.picked) return;
  $("#trouble").textContent = run.error ?? "";
  if (run.labels) await show(run);
}

async function play() {
  state.playing = !state.playing;
  $("#play").textContent = state.playing ? "Pause" : "Play";
  const turn = (play.turn = {});
  const last = () => state.run.labels.length - 1;
  if (state.playing && state.frame === last()) choose(0);
  while (state.playing && play.turn === turn) {
    await pause(PLAY_MS);
    if (pictures.busy || play.turn !== turn) continue;
    if (state.frame >= last()) return play();
    choose(state.frame + Math.ceil(last() / 600)); // a minute at most
  }
}

$("#play").onclick = play;
$("#slider").oninput = ({ target }) => choose(target.valueAsNumber);
$("#tensor").onchange = ({ target }) => choose(state.frame, target.value);
$("#base").onchange = ({ target }) => {
  const { labels } = state.run;
  compareWith(labels.indexOf(labels.includes(target.value) ? target.value : target.value.trim()));
};
$("#pin").onclick = () => compareWith(state.frame);
$("#logarithmic").onchange = drawMetrics;
$("#row").oninput = ({ target }) => {
  state.row = target.valueAsNumber;
  showValues();
};
$("#group").onchange = ({ target }) => {
  state.picked = { group: state.run.groups[target.selectedIndex] };
  refresh();
};
document.onkeydown = (event) => {
  if (!state.run?.labels.length || event.altKey || event.ctrlKey || event.metaKey) return;
  if (event.target.matches("select, #base, #row")) return;
  const page = Math.ceil(state.run.labels.length / 10);
  const step = { ArrowLeft: -1, ArrowRight: 1, PageUp: -page, PageDown: page, Home: -Infinity, End: Infinity }[event.key];
  if (step) choose(state.frame + step);
  else if (event.key === " " && !event.target.matches("button, #logarithmic")) play();
  else return;
  event.preventDefault();
};
matchMedia("(prefers-color-scheme: dark)").onchange = () => {
  if (!state.run?.labels.length) return;
  for (const [question, { draw }] of Object.entries(panels)) if (shown[question]) draw(shown[question]);
  drawMetrics();
  showValues();
};

(async () => {
  await refresh();
  while (!STORED) {
    await pause(POLL_MS);
    if (!document.hidden) await refresh();
  }
})();
