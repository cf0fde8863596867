// The whole run at a glance: the doctor's findings, the map of change, and the path.

const [MOST_PATHS, MOST_EXAMINED, MOST_STILL_ROWS, LARGEST_UPDATE] = [16, 32, 8, 1000];
const overview = { map: null, paths: null };

const mapChart = new Chart($("#changes .chart"), {
  onZoom: zoomFrames,
  onHover(at) {
    const { layer, value, first, last } = mapCell(at) ?? {};
    if (layer === undefined) return [];
    const { labels } = current.curves;
    const words = Number.isNaN(value)
      ? "nothing to compare"
      : value === Infinity
        ? "NaN or infinite"
        : value
          ? number(value, 3)
          : "no change";
    return [
      layer,
      `${first === last ? `frame ${labels[first]}` : `the largest of frames ${labels[first]} to ${labels[last]}`}: ${words}`,
    ];
  },
  onClick(at) {
    const { layer, value, first, last } = mapCell(at) ?? {};
    const broken = new Set(value === Infinity ? overview.map.broken : []);
    const own = current.tensors
      .filter((one) => one.layer === layer)
      .sort((a, b) => broken.has(b.name) - broken.has(a.name) || product(b.shape) - product(a.shape));
    if (layer !== undefined)
      showTensor(own[0]?.name, {
        frame: current.curves.labels[clamp(nearest(current.curves.places, at.x), first, last)],
      });
  },
});

// Of the layers that share the pixel, the one whose value it shows.
function mapCell({ x, py }) {
  const { rows, layers, borders, starts, valueAt } = overview.map;
  const column = borders.findLastIndex((edge) => edge <= x);
  if (!rows.length || column < 0 || column >= starts.length - 1) return null;
  const [from, to] = [-0.5, 0.5].map((side) =>
    clamp(Math.round(mapChart.y.back(py + side)), 0, rows.length - 1),
  );
  let row = clamp(Math.round(mapChart.y.back(py)), 0, rows.length - 1);
  for (let other = from; other <= to && to - from > 1; other++)
    if (valueAt(other, column) > (valueAt(row, column) || 0)) row = other;
  return {
    layer: layers[rows[row]],
    value: valueAt(row, column),
    first: starts[column],
    last: starts[column + 1] - 1,
  };
}

function updateSurvey(now) {
  const query = { run: now.run.name, x: view.x, axis: view.x && now.axis };
  const asked = need("survey", query, {
    slot: `survey ${now.run.name}`,
    version: now.run.version,
    share: 12,
  });
  const survey = asked.answer;
  mapChart.point(now.curves.places[now.frame]);
  now.findings = survey?.findings ?? [];
  if (!["doctor", "changes"].map((panel) => isReady(panel, asked))[0]) return;
  const count = survey.findings.length + survey.more;
  const listed = survey.more ? `; the first ${survey.findings.length} are listed` : "";
  const others = otherFindings(now);
  const whose = now.runs.length > 1 ? ` in “${now.run.name}”` : "";
  const own = count ? plural(count, "finding") + whose + listed : `Nothing wrong found${whose}.`;
  say("doctor", own, count || others.length ? "bad" : "good");
  if (
    changed("findings", survey, now.curves, JSON.stringify(others.map(({ run, first }) => [run.name, first])))
  )
    patchChildren($("#findings"), [...survey.findings.map(findingItem), ...others.map(otherFindingItem)]);
  if (changed("map", survey, now.curves, view.find, view.unfolded, now.tensors, `${view.x}`))
    drawMap(survey, now);
  say("changes", overview.map.note);
}

// The first finding of each other run, drawn or not: one that has diverged ranks last.
function otherFindings({ runs, shownRuns, run: chosen }) {
  return [...new Set([...shownRuns, ...runs.filter((run) => run.asked)])]
    .filter((run) => run.count && run.name !== chosen.name)
    .slice(0, MOST_EXAMINED)
    .map((run) => {
      const options = { slot: `findings ${run.name}`, version: run.version, delay: 500, rest: 5000 };
      return { run, first: need("survey", { run: run.name, brief: true }, options).answer?.findings?.[0] };
    })
    .filter(({ first }) => first);
}

function otherFindingItem({ run, first: { kind, frame } }) {
  const words = [element("b", { className: "bad" }, kind), ` in the run “${run.name}”, at frame ${frame}`];
  return element("li", {}, element("button", { onclick: () => chooseRun(run, frame) }, ...words));
}

function findingItem({ kind, frame, index, tensor, message }) {
  const onclick = () => {
    const before = current.curves.labels[Math.max(0, index - 1)];
    showTensor(tensor, { frame, a: before, arun: null, lag: null, seek: "1" });
  };
  return element(
    "li",
    {},
    element(
      "button",
      { onclick },
      element("b", { className: "bad" }, kind),
      ` at frame ${frame}`,
      tensor === null ? "" : `, ${tensor}`,
      ":",
      span("note", ` ${message}`),
    ),
  );
}

function drawMap(survey, now) {
  const { layers, starts } = survey;
  const edges = bordersOf(now.curves.places);
  const borders = starts.map((start) => edges[Math.min(start, edges.length - 1)]);
  const [cells, width, fits] = [floats(survey, "cells"), starts.length - 1, matcher(view.find)];
  const found = new Set(now.tensors.filter((one) => fits(one.name)).map((one) => one.layer));
  const fitting = [...layers.keys()].filter((i) => !view.find || found.has(layers[i]));
  const moving = fitting.filter((i) => cells.subarray(i * width, (i + 1) * width).some((value) => value > 0));
  // A frozen base would crowd out the adapters.
  const canFold = !view.find && moving.length > 0 && fitting.length - moving.length > MOST_STILL_ROWS;
  const rows = canFold && !view.unfolded ? moving : fitting;
  $("#folding").hidden = !canFold;
  $("#unfolded").checked = Boolean(view.unfolded);
  const valueAt = (row, column) => cells[rows[row] * width + column];
  let [low, high] = [Infinity, 0];
  for (const row of rows) {
    for (const value of cells.subarray(row * width, (row + 1) * width)) {
      if (value > 0 && value < Infinity) [low, high] = [Math.min(low, value), Math.max(high, value)];
    }
  }
  // Neither a blow-up nor a layer that dies away may take the whole scale.
  const isCut = high > LARGEST_UPDATE;
  high = Math.min(high, LARGEST_UPDATE);
  low = clamp(low, Math.min(high, 1) / 1e6, high / 10);
  const notes = [
    "update / weights",
    width < starts.at(-1) - starts[0] && "the largest in each column",
    rows.length < fitting.length && `${plural(fitting.length - rows.length, "unchanged layer")} folded away`,
    survey.rounded && "updates below the tolerance may be largely rounding",
    view.find && `${rows.length} of ${plural(layers.length, "layer")} fit the search`,
  ];
  overview.map = { ...survey, borders, rows, valueAt, note: notes.filter(Boolean).join("; ") };
  const scale = high ? colorBar(number(low, 1), (isCut ? "≥ " : "") + number(high, 1), ...HEAT) : "";
  $("#changes .legend").replaceChildren(scale, key("still", "no change"), key("odd", "NaN or infinite"));
  mapChart.box.style.height = `${clamp(50 + 13 * rows.length, 250, rows.length > 64 ? 440 : 900)}px`;
  mapChart.show((chart) => {
    if (!rows.length) return;
    const [most, every] = [Math.floor(chart.width / 26), Math.ceil((13 * rows.length) / (chart.height - 38))];
    const names = shortNames(
      rows.map((row) => layers[row]),
      most,
    );
    const label = (row) => names[row];
    const x = { ...frameAxis([now.curves]), ...(view.x ? {} : { range: [borders[0], borders.at(-1)] }) };
    chart.axes(
      x,
      { range: [rows.length - 0.5, -0.5], ticks: [...rows.keys()].filter((row) => row % every === 0), label },
      { grid: false },
    );
    const [still, bad] = ["still", "odd"].map((name) => pixel(channels(color(name))));
    const colorOf = (value) =>
      value === 0 ? still : value === Infinity ? bad : heat(Math.log(value / low) / Math.log(high / low));
    chart.cells(
      borders,
      [...rows.keys(), rows.length].map((row) => row - 0.5),
      valueAt,
      colorOf,
    );
  });
}

const pathChart = new Chart($("#path .chart"), {
  cursor: "ring",
  onHover: (at) =>
    pathPoint(at).map(
      ({ run, label }) => `${overview.paths.length > 1 ? `${run.name} · ` : ""}frame ${label}`,
    ),
  onClick: (at) => pathPoint(at).forEach(({ run, label }) => chooseRun(run, label)),
});

function pathPoint({ px, py }) {
  const points = overview.paths.flatMap(({ run, curves, frames, x, y }) =>
    frames.map((frame, i) => ({
      run,
      label: curves.labels[frame],
      gap: x[i] === null ? Infinity : Math.hypot(pathChart.x(x[i]) - px, pathChart.y(y[i]) - py),
    })),
  );
  return points
    .filter(({ gap, label }) => gap < 30 && label !== undefined)
    .sort((a, b) => a.gap - b.gap)
    .slice(0, 1);
}

function updatePaths(now) {
  const drawn = now.shownRuns.filter((run) => run.count);
  let some = [...new Set([...drawn.slice(0, MOST_PATHS - 1), now.run])];
  // The first says which architecture is drawn. Others keep their order, so that choosing one asks nothing anew.
  if (overview.odd?.has(now.run.name)) some = [...new Set([now.run, ...some])];
  const rest = Math.min(20 * now.run.count, 20000);
  const asked = need(
    "paths",
    { runs: some.map((run) => run.name) },
    { version: some.map((run) => run.version).join(), rest },
  );
  if (!isReady("path", asked)) return;
  const { paths, leftOut, explained, share } = asked.answer;
  if (!paths.some((one) => one.run === now.run.name) && !overview.odd?.has(now.run.name)) {
    overview.odd = new Set([...leftOut, now.run.name]);
    return update();
  }
  const known = new Map(now.shown.map((one) => [one.run.name, one]));
  overview.paths = paths
    .filter((one) => known.has(one.run))
    .map((one) => ({ ...one, ...known.get(one.run) }));
  const own = overview.paths.find((one) => one.run.name === now.run.name);
  const notes = [
    "principal components",
    own?.frames.length < now.run.count && plural(own.frames.length, "frame"),
    own?.frames[0] > 0 && `since the architecture changed at frame ${now.curves.labels[own.frames[0]]}`,
    own?.x.includes(null) && "without the frames that are not finite",
    share < 1 && `from ${number(100 * share, 2)}% of the weights that move`,
    paths.length < drawn.length &&
      `${paths.length} of ${drawn.length} runs${leftOut.length ? "; others have another architecture" : ""}`,
  ];
  say("path", notes.filter(Boolean).join(", "));
  const near = own?.frames.findLastIndex((frame) => frame <= now.frame);
  pathChart.point(own?.x[near], own?.y[near] ?? null);
  if (!changed("paths", asked.answer, overview.paths.length)) return;
  pathChart.show((chart) => {
    const axis = (name, i) => {
      const values = overview.paths.flatMap((one) => one[name]).filter((value) => value !== null);
      return {
        range: padded(Math.min(...values), Math.max(...values)),
        title: `component ${i + 1} (${percent(explained[i])})`,
      };
    };
    chart.axes(axis("x", 0), axis("y", 1));
    for (const { run, x, y } of overview.paths) {
      const hue = paths.length > 1 ? runColor(run) : color("accent");
      chart.line(x, y, { hue, width: 1.2, dots: true, ordered: false });
      const first = x.findIndex((value) => value !== null);
      if (first >= 0) chart.mark("diamond", chart.x(x[first]), chart.y(y[first]), hue);
    }
  });
}

$("#unfolded").onchange = ({ target }) => go({ unfolded: target.checked ? "1" : null });
