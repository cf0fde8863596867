// From the address and the answers to what every panel shows; and the controls at the top.

const POLL_MS = 1500;
const PLAY_MS = 100;
const [FIRST_RUNS, MOST_RUNS] = [10, 200];
const app = { overview: null, trouble: "", queued: false, playing: null, tensors: [], linked: view.tensor };
let current = null;

function update() {
  if (app.queued) return;
  app.queued = true;
  queueMicrotask(() => {
    app.queued = false;
    asking.round++;
    if (app.overview) draw();
    $("#trouble").textContent = app.trouble;
    takeTurns();
  });
}

const curvesOf = (run) =>
  need("curves", { run: run.name }, { slot: `curves ${run.name}`, version: run.version, lead: 2000 });
const positionOf = ({ labels, tags }, label) =>
  labels.includes(label) ? labels.indexOf(label) : (tags.find(([name]) => name === label)?.[1] ?? -1);

function draw() {
  const now = chosen();
  current = now.frame === undefined ? null : now;
  document.title = [now.runs.length > 1 && now.run.name, app.overview.title, "trajstore"]
    .filter(Boolean)
    .join(" · ");
  $("#title").textContent = app.overview.title;
  $("#transport").hidden = $("#panels").hidden = !current;
  $("#empty").textContent = current
    ? ""
    : (now.problem ??
      (now.run?.count
        ? "Loading…"
        : STORED
          ? "This run has no frames."
          : "No frames yet. They will show here as they are written."));
  updateHeading(now);
  updateRuns(now);
  if (current) {
    for (const panel of [updateCurves, updateSurvey, updatePaths, updateTransport, updateBase, updateTree])
      panel(now);
    $("#values").hidden = $("#timeline").hidden = !now.tensor;
    if (now.b && now.a)
      [...(now.tensor ? [updatePictures, updateTimeline] : []), updateDifference].forEach((panel) =>
        panel(now),
      );
  }
  $("#missing").textContent = now.missing.join(" ");
  if (app.linked && now.tensor?.name === app.linked && picture.whole) {
    app.linked = null;
    $("#values").scrollIntoView({ block: "nearest" });
  }
}

// What the address asks for, as far as it is there. The rest stays in the address, in case it comes.
function chosen() {
  const { runs } = app.overview;
  const [named, asked, missing] = [
    new Map(runs.map((one) => [one.name, one])),
    runs.filter((one) => one.asked),
    [],
  ];
  const version = app.overview.written;
  const table =
    runs.length > 1
      ? need("table", { metric: view.metric, mode: view.mode }, { version, rest: 2000, share: 2 })
      : {};
  // A sweep too large to draw opens on its best run, and stays there.
  if (asked.length > FIRST_RUNS && table.answer?.rows) app.opening ??= bestFirst(asked, table.answer)[0].name;
  const run =
    named.get(view.run) ??
    named.get(app.opening) ??
    asked.find((one) => one.count) ??
    asked[0] ??
    runs.find((one) => one.count) ??
    runs[0];
  const gone = view.run ?? app.watched;
  if (run && gone !== undefined && !named.has(gone))
    missing.push(`The run “${gone}” is not there now, so this is “${run.name}”.`);
  if (run && (app.watched === undefined || named.has(app.watched))) app.watched = run.name;
  const wanted = new Set(
    view.show?.map((name) => named.get(name)) ?? [
      ...bestFirst(asked, table.answer).slice(0, FIRST_RUNS),
      named.get(run?.parent?.run),
    ],
  );
  const shownRuns = runs.filter((one) => one === run || wanted.has(one));
  const now = { runs, run, shownRuns, table, missing };
  if (!run?.count) return now;
  const { answer, problem } = curvesOf(run);
  if (!answer?.labels.length) return { ...now, problem };
  const known = shownRuns
    .filter((one) => one.count)
    .map((one) => ({ run: one, curves: curvesOf(one).answer }))
    .filter((one) => one.curves?.labels.length);
  const axes = AXES.filter((name) => known.every((one) => name in one.curves.axes));
  const axis = axes.includes(view.axis) ? view.axis : usualAxis(axes, known.length);
  const [curves, shown] = [
    onAxis(answer, axis),
    known.map((one) => ({ run: one.run, curves: onAxis(one.curves, axis) })),
  ];
  let frame = view.frame === undefined ? -1 : positionOf(curves, view.frame);
  if (frame < 0 && view.frame !== undefined)
    missing.push(`There is no frame “${view.frame}”, so this is the last.`);
  if (frame < 0) frame = curves.labels.length - 1;
  const metric = view.metric ?? table.answer?.metric ?? curves.usual;
  const mode =
    view.mode ?? shown.flatMap((one) => one.curves.metrics).find((one) => one.name === metric)?.better;
  Object.assign(now, { curves, shown, axes, axis, frame, metric, mode, b: [run.name, frame] });
  return Object.assign(now, chosenBase(now, named), chosenTensor(now));
}

function chosenBase({ run, curves, frame, missing }, named) {
  const baseRun = named.get(view.arun)?.count ? named.get(view.arun) : run;
  if (view.arun !== undefined && baseRun.name !== view.arun)
    missing.push(`The run “${view.arun}” has no frames to compare with.`);
  const baseCurves = curvesOf(baseRun).answer;
  if (!baseCurves?.labels.length) return { baseRun };
  let base = view.a === undefined ? -1 : positionOf(baseCurves, view.a);
  if (base < 0 && view.a !== undefined) missing.push(`There is no frame “${view.a}” to compare with.`);
  // Another run is met at the frame of the same label.
  if (base < 0)
    base =
      baseRun === run
        ? 0
        : (positionOf(baseCurves, curves.labels[frame]) + 1 || baseCurves.labels.length) - 1;
  if (view.lag && baseRun === run) base = Math.max(0, frame - 1);
  return {
    baseRun,
    baseCurves,
    a: [baseRun.name, base],
    amendments: `${[run, baseRun].map((one) => one.version.split(" ")[1])}`,
  };
}

const NO_TENSORS = [];

function chosenTensor({ run, missing }) {
  const asked = need(
    "tensors",
    { run: run.name },
    { slot: `tensors ${run.name}`, version: `${run.version} ${run.tensors}`, lead: 1000 },
  );
  const tensors = asked.answer?.tensors ?? NO_TENSORS;
  const held = STORED && storedTensors(run.name);
  const usable = held ? tensors.filter((one) => held.has(one.name)) : tensors;
  const own = tensors.find((one) => one.name === view.tensor) ?? namesake(tensors);
  if (own) app.tensors = tensors;
  if (asked.problem) missing.push(asked.problem);
  else if (!own && asked.answer && view.tensor !== undefined)
    missing.push(`This run has no tensor “${view.tensor}”.`);
  const still = new Set(asked.answer?.still);
  const matrices = usable.filter((one) => one.shape.length > 1);
  const first = matrices.find((one) => !still.has(one.name)) ?? matrices[0] ?? usable[0];
  return { tensors, tensor: own ?? first };
}

// Keras numbers the layers of each fold anew. Among runs of one architecture, the place counts.
function namesake(tensors) {
  const shapes = (list) => JSON.stringify(list.map((one) => one.shape));
  const at = app.tensors.findIndex((one) => one.name === view.tensor);
  if (at < 0 || shapes(app.tensors) !== shapes(tensors)) return undefined;
  go({ tensor: tensors[at].name }, { replace: true });
  return tensors[at];
}

// `wanted` is what was asked for, which a report may not have.
function frameText(now, [name, position], wanted) {
  const { labels } =
    name === now.run.name ? now.curves : name === now.baseRun.name ? now.baseCurves : { labels: [] };
  const run = now.baseRun === now.run ? "" : `${name}, `;
  return `${run}frame ${labels[position] ?? "…"}${STORED && wanted[1] !== position ? " (the nearest in this report)" : ""}`;
}

function runOptions(select, runs, run) {
  select.hidden = runs.length < 2;
  if (changed(select, JSON.stringify(runs.map((one) => one.name)), run?.name))
    select.replaceChildren(
      ...shortRunNames(runs, 24).map((text, at) => new Option(text, runs[at].name, false, runs[at] === run)),
    );
}

function updateHeading({ runs, run, tensors }) {
  runOptions($("#run"), runs, run);
  const own = runs.length === 1 && run.name !== "(unnamed)" && run.name;
  $("#summary").textContent = [
    own,
    run && plural(run.count, "frame"),
    tensors && plural(tensors.length, "tensor"),
    STORED && "report",
  ]
    .filter(Boolean)
    .join(" · ");
  if (!changed("parent", JSON.stringify(run?.parent))) return;
  const parent = run?.parent && runs.find((one) => one.name === run.parent.run);
  const words = run?.parent && `${run.parent.name}, frame ${run.parent.label}`;
  $("#parent").replaceChildren(
    ...(words
      ? ["branched from ", parent ? link(words, () => chooseRun(parent, run.parent.label)) : words]
      : []),
  );
}

// Nothing is said of a run whose frames are all there and exact, and that has no quota.
function howStored({ curves: { tolerances, dropped }, frame, run }) {
  if (!tolerances.length && !dropped && !run.quota) return "";
  return [
    tolerances[frame] ? `within a tolerance of ${number(tolerances[frame], 2)}` : "exact",
    dropped && `${plural(dropped, "frame")} dropped`,
    run.quota && `quota: ${run.quota}`,
  ]
    .filter(Boolean)
    .join(" · ");
}

function updateTransport(now) {
  const { curves, frame, metric, mode } = now;
  const last = curves.labels.length - 1;
  Object.assign($("#slider"), { max: last, value: frame, ariaValueText: `frame ${curves.labels[frame]}` });
  fill($("#frame"), curves.labels[frame]);
  $("#stored").textContent = howStored(now);
  $("#live").hidden = Boolean(STORED);
  $("#live").style.visibility = view.frame === undefined ? "hidden" : ""; // or the slider would jump
  if (changed("best", curves, metric, mode)) app.best = mode ? bestOf(curves, metric, mode) : null;
  if (changed("judging", metric, mode, ...now.shown.map((one) => one.curves))) {
    const known = new Map(
      now.shown
        .flatMap((one) => one.curves.metrics)
        .filter((one) => one.split !== "batches")
        .map((one) => [one.name, one.better]),
    );
    const ways = [...known].flatMap(([name, better]) =>
      (better && !(name === metric && mode !== better) ? [better] : ["min", "max"]).map((way) => [name, way]),
    );
    const options = ways.map(
      ([name, way]) =>
        new Option(
          `${way === "min" ? "lowest" : "highest"} ${name}`,
          JSON.stringify([name, way]),
          false,
          name === metric && way === mode,
        ),
    );
    $("#judge").replaceChildren(
      ...(options.some((one) => one.selected) ? [] : [new Option("by…", "[]")]),
      ...options,
    );
    $("#judging").hidden = !options.length;
  }
  $("#best").disabled = !app.best;
  if (!changed("marks", app.best, now.findings.length && now.findings, last, now.runs, now.run)) return;
  const forks = now.runs
    .filter((one) => one.parent?.run === now.run.name)
    .map((one) => ["fork", curves.labels.indexOf(one.parent.label), `${one.name} branches off here`]);
  const marks = [
    ...(STORED ? storedFrames(now.run.name).map((at) => ["held", at, "this report has its weights"]) : []),
    ...forks,
    ...now.findings.map((one) => ["finding", one.index, one.kind]),
    ...(app.best ? [["best", app.best.frame, `the best ${metric}`]] : []),
  ];
  patchChildren(
    $("#marks"),
    marks
      .filter(([, at]) => at >= 0 && at <= last)
      .map(([className, at, why]) =>
        element("button", {
          className,
          title: `frame ${curves.labels[at]}: ${why}`,
          tabIndex: -1,
          style: `left: ${(100 * at) / (last || 1)}%`,
          onclick: () => chooseFrame(at),
        }),
      ),
  );
}

function updateBase({ runs, run, baseRun, baseCurves, a }) {
  runOptions($("#base-run"), runs, baseRun);
  fill($("#base"), a ? baseCurves.labels[a[1]] : "");
  $("#lag").checked = Boolean(view.lag) && baseRun === run;
}

function chooseFrame(frame, how) {
  const { labels } = current.curves;
  go({ frame: labels[clamp(frame, 0, labels.length - 1)] }, how);
}

function typedFrame(input, curves, key, more = {}) {
  const label = [input.value, input.value.trim()].find((one) => positionOf(curves, one) >= 0);
  input.setCustomValidity(
    label === undefined
      ? `No frame has this label. They run from ${curves.labels[0]} to ${curves.labels.at(-1)}.`
      : "",
  );
  if (!input.reportValidity()) return;
  input.blur();
  go({ [key]: label, ...more });
}

async function play() {
  const turn = (app.playing = app.playing ? null : {});
  $("#play").textContent = turn ? "Pause" : "Play";
  const last = () => current.curves.labels.length - 1;
  if (turn) chooseFrame(current.frame === last() ? 0 : current.frame + 1);
  while (turn && app.playing === turn) {
    await pause(PLAY_MS);
    if (app.playing !== turn || waiting().some((one) => ["picture", "close-up"].includes(one.question)))
      continue;
    if (!current || current.frame >= last()) return play();
    chooseFrame(current.frame + Math.ceil(last() / 600), { replace: true }); // a minute at most
  }
}

const pin = () =>
  go({
    a: current.curves.labels[current.frame],
    arun: current.runs.length > 1 ? current.run.name : null,
    lag: null,
  });
const goToBest = () => app.best && chooseFrame(app.best.frame);

$("#play").onclick = play;
$("#best").onclick = goToBest;
$("#pin").onclick = pin;
$("#live").onclick = () => go({ frame: null });
$("#slider").oninput = ({ target }) => chooseFrame(target.valueAsNumber, { gesture: true });
$("#run").onchange = ({ target }) => chooseRun(app.overview.runs[target.selectedIndex]);
$("#base-run").onchange = ({ target }) =>
  go({ arun: app.overview.runs[target.selectedIndex].name, a: null, lag: null });
$("#lag").onchange = ({ target }) => go({ lag: target.checked ? "1" : null, arun: null, a: null });
$("#frame").onchange = ({ target }) => typedFrame(target, current.curves, "frame");
$("#base").onchange = ({ target }) => typedFrame(target, current.baseCurves, "a", { lag: null });
for (const input of [$("#frame"), $("#base")]) input.oninput = () => input.setCustomValidity("");
$("#judge").onchange = ({ target }) => {
  const [metric = null, mode = null] = JSON.parse(target.value);
  go({ metric, mode });
};
document.onkeydown = (event) => {
  if (!current || event.altKey || event.ctrlKey || event.metaKey) return;
  if (event.key === "Escape") return event.target.blur?.();
  if (event.target.matches("input:not([type=range], [type=checkbox])")) return;
  const page = Math.ceil(current.curves.labels.length / 10);
  const step = {
    ArrowLeft: -1,
    ArrowRight: 1,
    PageUp: -page,
    PageDown: page,
    Home: -Infinity,
    End: Infinity,
  }[event.key];
  const action = { a: pin, b: goToBest, "/": () => $("#tensor-search").focus() }[event.key.toLowerCase()];
  if (step && !event.target.matches("select")) chooseFrame(current.frame + step, { gesture: true });
  else if (action) action();
  else if (event.key === " " && !event.target.matches("button, summary, select, [type=checkbox]")) play();
  else return;
  event.preventDefault();
};
matchMedia("(prefers-color-scheme: dark)").onchange = () => {
  theme.clear();
  charts.forEach((chart) => chart.redraw());
  update();
};

async function refresh() {
  const found = STORED?.runs ?? (await ask("runs", { known: app.overview?.version }));
  if (found.runs) {
    if (found.edition !== asking.edition) slots.clear();
    asking.edition = found.edition;
    app.overview = { ...found, runs: found.runs.map((run, number) => ({ ...run, number })) };
  }
  const trouble = found.error ?? app.overview.trouble;
  if (found.runs || trouble !== app.trouble) update();
  app.trouble = trouble;
}

(async () => {
  await refresh();
  while (!STORED) {
    await pause(POLL_MS);
    if (!document.hidden) await refresh();
  }
})();
