// The whole run at a glance: the doctor's findings, the map of change, and the path.

const MOST_PATHS = 16;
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
    const { layer, first, last } = mapCell(at) ?? {};
    const own = current.tensors
      .filter((one) => one.layer === layer)
      .sort((a, b) => product(b.shape) - product(a.shape));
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
  const query = { run: now.run.name, x: view.x };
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
  say("doctor", count ? plural(count, "finding") + listed : "Nothing wrong found.", count ? "bad" : "good");
  if (changed("findings", survey, now.curves))
    $("#findings").replaceChildren(...survey.findings.map(findingItem));
  if (changed("map", survey, now.curves, view.find, now.tensors, `${view.x}`)) drawMap(survey, now);
  say("changes", overview.map.note);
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
  const { layers, borders, starts } = survey;
  const [cells, width, fits] = [floats(survey, "cells"), starts.length - 1, matcher(view.find)];
  const found = new Set(now.tensors.filter((one) => fits(one.name)).map((one) => one.layer));
  const rows = [...layers.keys()].filter((i) => !view.find || found.has(layers[i]));
  const valueAt = (row, column) => cells[rows[row] * width + column];
  let [low, high] = [Infinity, 0];
  for (const row of rows) {
    for (const value of cells.subarray(row * width, (row + 1) * width)) {
      if (value > 0 && value < Infinity) [low, high] = [Math.min(low, value), Math.max(high, value)];
    }
  }
  // A layer that dies away must not take the whole scale.
  low = clamp(low, high / 1e6, high / 10);
  const notes = [
    "update / weights",
    width < starts.at(-1) - starts[0] && "the largest in each column",
    view.find && `${rows.length} of ${plural(layers.length, "layer")} fit the search`,
  ];
  overview.map = { ...survey, rows, valueAt, note: notes.filter(Boolean).join("; ") };
  const scale = high ? colorBar(number(low, 1), number(high, 1), ...HEAT) : "";
  $("#changes .legend").replaceChildren(scale, key("still", "no change"), key("odd", "NaN or infinite"));
  mapChart.box.style.height = `${clamp(50 + 13 * rows.length, 250, 440)}px`;
  mapChart.show((chart) => {
    if (!rows.length) return;
    const [most, every] = [Math.floor(chart.width / 26), Math.ceil((13 * rows.length) / (chart.height - 38))];
    const label = (row) =>
      layers[rows[row]].length > most ? `…${layers[rows[row]].slice(1 - most)}` : layers[rows[row]];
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
