// The metrics. Training and validation share a chart, and so do the runs.

const FIRST_CHARTS = 6;
const SPLIT_HUES = { train: "accent", validation: "second", test: "good", batches: "faint" };
const DASHES = [[], [5, 3], [1.5, 3], [8, 3, 1.5, 3]];
const cards = new Map();

function families({ shown, metric }) {
  const found = new Map();
  for (const { run, curves } of shown) {
    for (const one of curves.metrics) {
      if (!found.has(one.family)) found.set(one.family, []);
      found.get(one.family).push({ ...one, run, curves });
    }
  }
  const rank = ([family, lines]) => 2 * lines.some((one) => one.name === metric) + (family === "loss");
  return [...found].sort((a, b) => rank(b) - rank(a));
}

// With several runs, colour tells the run and the kind of line tells the metric.
function styled(lines, several) {
  const order = ["validation", "train", "test", "batches"];
  const kinds = [...new Map(lines.map((one) => [one.name, one.split]))].sort(
    (a, b) => order.indexOf(a[1]) - order.indexOf(b[1]),
  );
  return lines
    .filter((one) => !(several && one.split === "batches"))
    .map((one) => {
      const alike = kinds.filter(([, split]) => several || split === one.split);
      const dash = DASHES[alike.findIndex(([name]) => name === one.name) % DASHES.length];
      return { ...one, dash, hue: () => (several ? runColor(one.run) : color(SPLIT_HUES[one.split])) };
    });
}

function updateCurves(now) {
  const drawn = now.shown.flatMap(({ run, curves }) => [run.name, curves]);
  const isNew = changed(
    "curves",
    view.metrics,
    view.all,
    view.log,
    `${view.x} ${view.y} ${view.ychart}`,
    now.metric,
    now.mode,
    now.run.name,
    ...drawn,
  );
  if (isNew) layOutCurves(now);
  if (!changed("legends", now.frame) && !isNew) return;
  for (const { legend, lines, chart } of cards.values()) {
    chart.point(now.curves.places[now.frame]);
    const own = new Map(
      [...lines, ...lines.filter((one) => one.run.name === now.run.name)].map((one) => [one.name, one]),
    );
    legend.replaceChildren(
      ...[...own.values()].map((one) => {
        const isOwn = one.run.name === now.run.name;
        const style = `border-top: 2px ${["solid", "dashed"][DASHES.indexOf(one.dash)] ?? "dotted"} ${isOwn ? one.hue() : "var(--faint)"}`;
        return span(
          "",
          element("i", { style }),
          `${one.name} `,
          element("b", {}, number(isOwn ? one.values[now.frame] : null)),
        );
      }),
    );
  }
}

function layOutCurves(now) {
  const [every, fits] = [families(now), matcher(view.metrics)];
  const wanted = every.filter(([, lines]) => lines.some((one) => fits(one.name)));
  const some = new Map(view.all ? wanted : wanted.slice(0, FIRST_CHARTS));
  say("metrics", !every.length ? "No frame has any." : !wanted.length ? "None has such a name." : "");
  fill($("#metric-search"), view.metrics ?? "");
  $("#metrics h2 .tools").hidden = !every.length;
  $("#logarithmic").checked = Boolean(view.log);
  $("#all-frames").hidden = !view.x && !view.y;
  if (changed("axes", `${now.axes}`, now.axis))
    $("#axis").replaceChildren(...now.axes.map((name) => new Option(name, name, false, name === now.axis)));
  $("#more-metrics").hidden = wanted.length <= FIRST_CHARTS;
  $("#more-metrics").textContent = view.all ? "Show fewer" : `Show all ${wanted.length} charts`;
  for (const [family, { chart }] of cards) if (!some.has(family) && cards.delete(family)) chart.remove();
  for (const [family, lines] of some) {
    if (!cards.has(family)) cards.set(family, newCard(family));
    const card = cards.get(family);
    card.lines = styled(lines, now.shown.length > 1);
    card.chart.show((chart) => drawCurves(chart, card.lines, now, family));
  }
  $("#curves").replaceChildren(...[...some.keys()].map((family) => cards.get(family).box));
}

function newCard(family) {
  const [legend, box] = [element("div", { className: "legend" }), element("div", { className: "chart" })];
  const card = { legend, box: element("div", {}, legend, box) };
  card.chart = new Chart(box, {
    boxes: true,
    onZoom(start, end) {
      if (!start || Math.abs(end.px - start.px) > 5) zoomFrames(start, end);
      if (!start || Math.abs(end.py - start.py) < 20) return;
      const y = [start.y, end.y].sort((a, b) => a - b).map((one) => Number(one.toPrecision(6)));
      go({ y, ychart: family }, { replace: Math.abs(end.px - start.px) > 5 });
    },
    onClick(at) {
      const [{ line, frame } = {}] = pointsNear(card, at);
      if (line) chooseRun(line.run, line.curves.labels[frame]);
    },
    onHover(at) {
      const points = pointsNear(card, at).slice(0, 8);
      const several = card.lines.some((one) => one.run !== card.lines[0].run);
      return points.map(({ line, frame }) =>
        span(
          "",
          element("i", { className: "dot", style: `background: ${line.hue()}` }),
          several ? `${line.run.name} · ` : "",
          `frame ${line.curves.labels[frame]} · ${line.name} `,
          element("b", {}, number(line.values[frame], 6)),
        ),
      );
    },
  });
  return card;
}

// For each line its point that is nearest from side to side; the nearest of all first.
function pointsNear({ chart, lines }, { x, px, py }) {
  return lines
    .flatMap((line) => {
      line.having ??= [...line.values.keys()].filter((i) => line.values[i] !== null);
      line.xs ??= line.having.map((i) => line.curves.places[i]);
      if (!line.having.length) return [];
      const frame = line.having[nearest(line.xs, x)];
      const y = chart.y(line.values[frame]);
      return {
        line,
        frame,
        gap: Math.hypot(chart.x(line.curves.places[frame]) - px, (Number.isFinite(y) ? y : chart.top) - py),
      };
    })
    .sort((a, b) => a.gap - b.gap);
}

// A line also goes through what was logged without a frame.
const wholeLine = ({ whole, values, curves }) =>
  whole ? { places: curves.whole, values: whole } : { places: curves.places, values };

// Among several runs, one whose loss has run away must not flatten the others.
function withoutRunaways(lines, [low, high]) {
  if (!lines.every((one) => one.better === "min") || lines.every((one) => one.run === lines[0].run))
    return [low, high];
  const ranges = lines.map((line) => valueRange([line], [-Infinity, Infinity], false));
  const tops = ranges.map(([, top]) => top).sort((a, b) => a - b);
  const usual = tops[(tops.length - 1) >> 1];
  const top = tops.findLast((one) => one <= usual + 4 * Math.abs(usual));
  const values = lines.flatMap((line) => wholeLine(line).values.filter((one) => typeof one === "number"));
  return top < high / 2
    ? padded(
        values.reduce((a, b) => Math.min(a, b), top),
        top,
      )
    : [low, high];
}

function valueRange(lines, [from, to], log) {
  let [low, high] = [Infinity, -Infinity];
  for (const { values, places } of lines.map(wholeLine)) {
    values.forEach((value, i) => {
      if (typeof value !== "number" || (log && value <= 0) || places[i] < from || places[i] > to) return;
      [low, high] = [Math.min(low, value), Math.max(high, value)];
    });
  }
  return padded(low, high, log);
}

function drawLine(chart, places, values, { mostDots = 30, ...style }) {
  const count = values.reduce((sum, value) => sum + (value !== null), 0);
  const share = (chart.right - chart.left) / (chart.x(places.at(-1)) - chart.x(places[0]) || 1);
  chart.line(places, values, { dots: count * Math.min(1, share) < mostDots, ...style });
  let last = -Infinity;
  values.forEach((value, i) => {
    if (typeof value === "string" && chart.x(places[i]) > last + 7)
      chart.mark("cross", (last = chart.x(places[i])), chart.top + 6, color("bad"));
  });
}

function drawCurves(chart, lines, now, family) {
  const [x, log] = [frameAxis(now.shown.map((one) => one.curves)), Boolean(view.log)];
  const whole = valueRange(lines, x.range, log);
  const isZoomed = view.ychart === family && view.y?.[0] < view.y?.[1] && !(log && view.y[0] <= 0);
  const range = isZoomed ? view.y : log ? whole : withoutRunaways(lines, whole);
  chart.axes(x, { range, log }, { margin: 26 });
  if (!isZoomed && range[1] < whole[1]) {
    Object.assign(chart.pen, { fillStyle: color("bad"), textAlign: "right" });
    chart.pen.fillText("a run goes far above; see the log scale", chart.right - 4, chart.top + 20);
  }
  const isCurrent = (line) => line.run.name === now.run.name;
  for (const line of lines.toSorted((a, b) => isCurrent(a) - isCurrent(b))) {
    chart.pen.globalAlpha = isCurrent(line) ? 1 : 0.75;
    const width = line.split === "batches" ? 0.7 : isCurrent(line) ? 1.8 : 1.2;
    drawLine(chart, wholeLine(line).places, wholeLine(line).values, {
      hue: line.hue(),
      width,
      dash: line.dash,
      mostDots: isCurrent(line) ? 30 : 6,
    });
    drawFork(chart, line, lines);
  }
  chart.pen.globalAlpha = 1;
  for (const line of lines.filter((one) => one.name === now.metric)) {
    const best = bestOf(line.curves, now.metric, now.mode);
    if (best) chart.mark("star", chart.x(line.curves.places[best.frame]), chart.y(best.value), line.hue());
  }
  if (log && lines.some(({ values }) => values.some((value) => value !== null && value <= 0))) {
    Object.assign(chart.pen, { fillStyle: color("faint"), textAlign: "right" });
    chart.pen.fillText("0 and below are left out", chart.right - 4, chart.top + 8);
  }
}

function drawFork(chart, line, lines) {
  const parent = lines.find((one) => one.run.name === line.run.parent?.run && one.name === line.name);
  const [from, to] = [
    parent?.curves.labels.indexOf(line.run.parent.label),
    line.values.findIndex((value) => typeof value === "number"),
  ];
  if (typeof parent?.values[from] !== "number" || to < 0) return;
  const [xs, ys] = [
    [parent.curves.places[from], line.curves.places[to]],
    [parent.values[from], line.values[to]],
  ];
  chart.line(xs, ys, { hue: line.hue(), width: 1.2, dash: [2, 2], ordered: false });
  chart.mark("diamond", chart.x(xs[0]), chart.y(ys[0]), line.hue());
}

$("#metric-search").oninput = ({ target }) => go({ metrics: target.value || null }, { gesture: true });
$("#axis").onchange = ({ target }) => go({ axis: target.value, x: null });
$("#logarithmic").onchange = ({ target }) => go({ log: target.checked ? "1" : null });
$("#more-metrics").onclick = () => go({ all: view.all ? null : "1" });
$("#all-frames").onclick = () => zoomFrames();
