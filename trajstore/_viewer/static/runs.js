// The table of runs: what differs in their setup, and the best of each.

const madeUpColor = ({ number }) =>
  `hsl(${(number * 137.5) % 360} ${[75, 45][number % 2]}% ${[42, 62, 52][number % 3]}%)`;
const runColor = (run) => (run.number < 10 ? color(`run-${run.number}`) : madeUpColor(run));
const swatch = (run) =>
  element("i", {
    className: "dot",
    style: `background: ${run.number < 10 ? `var(--run-${run.number})` : madeUpColor(run)}`,
  });

// The earlier frame wins a tie, as in `Trajectory.best`.
function bestOf(curves, metric, mode) {
  const sign = mode === "max" ? -1 : 1;
  let best = null;
  curves.metrics
    .find((one) => one.name === metric)
    ?.values.forEach((value, frame) => {
      const rank = sign * (typeof value === "number" ? value : { inf: Infinity, "-inf": -Infinity }[value]);
      if (!Number.isNaN(rank) && !(best?.rank <= rank)) best = { frame, value, rank };
    });
  return best;
}

function bestFirst(runs, table) {
  const best = new Map(table?.rows?.map((row) => [row.name, row.best]));
  return sortedRows(runs, [{ key: "best", value: (run) => best.get(run.name) }], bestOrder(table));
}

const bestOrder = (table) => (table?.mode === "max" ? "-best" : "best");

const shortRunNames = (runs, most) =>
  shortNames(
    runs.map((run) => run.name),
    most,
    "./_",
  );

function chooseRun(run, frame = null, more = {}) {
  go({ run: run.name, frame, ...more });
}

function updateRuns(now) {
  const { runs, table } = now;
  $("#runs").hidden = runs.length < 2;
  if ($("#runs").hidden) return;
  const shown = new Set(now.shownRuns);
  const { answer } = table;
  const judged = answer?.metric != null && table.isCurrent;
  const status =
    table.problem ??
    (table.isCurrent
      ? `${shown.size} of ${runs.length} drawn`
      : `working… ${Math.round(100 * table.progress)}%`);
  say("runs", status, table.failed ? "bad" : "");
  if (
    !changed(
      "runs",
      runs,
      answer,
      judged,
      now.run,
      view.order,
      JSON.stringify([...shown].map((one) => one.name)),
    )
  )
    return;
  const summaries = new Map(answer?.rows.map((row) => [row.name, row]));
  const of = (run) => summaries.get(run.name) ?? {};
  const settings = (answer?.differing ?? []).map((title, i) => ({
    key: `metadata/${title}`,
    title,
    ascends: true,
    className: "setting",
    value: (run) => of(run).values?.[i],
  }));
  const leader = judged && bestFirst(runs, answer)[0];
  const order = view.order ?? (judged ? bestOrder(answer) : null);
  const ranked = runs.filter((run) => of(run).best != null);
  const count = ["step", "epoch"].find(
    (name) => ranked.length && ranked.every((run) => of(run)[name] != null),
  );
  const names = shortRunNames(runs, 48);
  const columns = [
    {
      key: "run",
      title: "run",
      ascends: true,
      className: "name",
      value: (run) => run.name,
      text: (_, run) => names[run.number],
    },
    runs.some((run) => run.parent) && {
      key: "parent",
      title: "branched from",
      ascends: true,
      className: "name",
      value: ({ parent }) => parent && `${parent.name}, frame ${parent.label}`,
    },
    judged && {
      key: "best",
      title: `${answer.mode === "max" ? "highest" : "lowest"} ${answer.metric}`,
      ascends: answer.mode !== "max",
      value: (run) => of(run).best,
      text: (best, run) => (run === leader ? element("b", {}, `★ ${number(best, 5)}`) : number(best, 5)),
    },
    judged && {
      key: "frame",
      title: "at frame",
      ascends: true,
      value: (run) => of(run).frame,
      text: (label, run) => link(label, () => chooseRun(run, label)),
    },
    judged &&
      count && {
        key: count,
        title: `at ${count}`,
        ascends: true,
        value: (run) => of(run)[count],
        text: grouped,
      },
    ...settings,
    { key: "frames", title: "frames", value: (run) => run.count, text: grouped },
    { key: "size", title: "size", value: (run) => of(run).bytes, text: byteText },
  ].filter(Boolean);
  const toggle = (run, isOn) =>
    go({ show: runs.filter((one) => (one === run ? isOn : shown.has(one))).map((one) => one.name) });
  const every = element("input", {
    type: "checkbox",
    ariaLabel: "Draw all runs",
    checked: shown.size === runs.length,
    onchange: ({ target }) =>
      go({ show: target.checked ? runs.slice(0, MOST_RUNS).map((one) => one.name) : [] }),
  });
  const header = sortingHeader(columns, order, (order) => go({ order }));
  header.prepend(element("th", { className: "tick" }, every));
  patchChildren($("#runs thead"), [header]);
  patchChildren(
    $("#runs tbody"),
    sortedRows(runs, columns, order).map((run) =>
      element(
        "tr",
        {
          key: run.name,
          className: run === now.run ? "chosen" : "",
          onclick: ({ target }) => target.closest("input, button") || chooseRun(run),
        },
        element(
          "td",
          { className: "tick" },
          element("input", {
            type: "checkbox",
            ariaLabel: `Draw ${run.name}`,
            checked: shown.has(run),
            disabled: run === now.run,
            onchange: ({ target }) => toggle(run, target.checked),
          }),
          swatch(run),
        ),
        ...columns.map(({ value, text = String, className = "" }) => {
          const own = value(run);
          return element(
            "td",
            { className, title: className && (own ?? "") },
            own == null ? "" : text(own, run),
          );
        }),
      ),
    ),
  );
}

const link = (text, onclick) => element("button", { className: "link", onclick }, text);

function byteText(count) {
  const unit = clamp(Math.floor(Math.log10(count + 0.5) / 3), 0, 4);
  return `${Number((count / 1000 ** unit).toPrecision(3))} ${["B", "kB", "MB", "GB", "TB"][unit]}`;
}
