// The charts. A cursor is an element of its own over each, since redrawing one is slow.
"use strict";

const color = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();
// Plotly reads tags in its labels, and these come from the archive.
const plain = (text) => text.replace(/[&<>%]/g, (c) => `&#${c.charCodeAt(0)};`);
const shortened = (text, most) => (text.length > most ? `…${text.slice(1 - most)}` : text);

function number(x) {
  if (typeof x !== "number") return x ?? "–";
  return Math.abs(x) < 1e6 ? String(Number(x.toPrecision(4))) : x.toExponential(2);
}

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// Running the library takes a second or so, which the first paint need not wait for.
const NONCE = document.currentScript.nonce;
let library = STORED ? Promise.resolve() : null;

function loadLibrary() {
  library ??= new Promise((onload) => document.head.append(element("script", { src: "plotly.js", nonce: NONCE, onload })));
  return library;
}

class Chart {
  constructor(box, cursor, onClick) {
    this.plot = element("div", { style: "height: 100%" });
    this.cursor = element("div", { className: `cursor ${cursor}`, hidden: true });
    this.onClick = onClick;
    box.replaceChildren(this.plot, this.cursor);
  }

  async draw(traces, { margin, xaxis, yaxis, ...rest }) {
    const axis = { gridcolor: color("line"), linecolor: color("line"), zeroline: false, exponentformat: "e" };
    await loadLibrary();
    const isNew = !this.plot.layout;
    await Plotly.react(this.plot, traces, {
      paper_bgcolor: "transparent",
      plot_bgcolor: "transparent",
      font: { color: color("faint"), size: 11, family: "system-ui, sans-serif" },
      showlegend: false,
      margin: { l: 48, r: 8, t: 6, b: 34, autoexpand: false, ...margin },
      xaxis: { ...axis, ...xaxis },
      yaxis: { ...axis, ...yaxis },
      ...rest,
    }, { displayModeBar: false, responsive: true });
    if (isNew) {
      this.plot.on("plotly_click", (event) => this.onClick(event.points[0]));
      this.plot.on("plotly_afterplot", () => this.point(...(this.at ?? [])));
    }
    this.point(...(this.at ?? []));
  }

  clear() {
    if (this.plot.layout) Plotly.purge(this.plot);
    this.cursor.hidden = true;
  }

  point(x, y) {
    this.at = [x, y];
    const { margin, xaxis, yaxis } = this.plot.layout ?? {};
    const share = (value, { range }) => (range ? (value - range[0]) / (range[1] - range[0]) : NaN);
    const across = margin && x != null ? share(x, xaxis) : NaN;
    this.cursor.hidden = !(across >= 0 && across <= 1);
    if (this.cursor.hidden) return;
    // In calc(), so that nothing has to be measured.
    const style = this.cursor.style;
    style.left = `calc(${margin.l}px + ${across} * (100% - ${margin.l + margin.r}px))`;
    style.top = `calc(${margin.t}px + ${y === undefined ? 0 : 1 - share(y, yaxis)} * (100% - ${margin.t + margin.b}px))`;
    if (y === undefined) style.bottom = `${margin.b}px`;
  }
}

function frameAxis(run) {
  const [first, last] = [run.places[0], run.places.at(-1)];
  const room = Math.max(0.5, (last - first) / 100);
  const ticks = last - first < 8 ? { dtick: 1 } : {};
  return { title: { text: run.axis, standoff: 4 }, range: [first - room, last + room], exponentformat: "none", ...ticks };
}

// A metric and its validation twin share a chart.
function curveFamilies(run) {
  const families = new Map();
  for (const [name, values] of run.metrics) {
    const key = name.replace(/^val_/, "");
    if (!families.has(key)) families.set(key, []);
    families.get(key).push({ name, values, hue: key === name ? "accent" : "second" });
  }
  if (run.losses) families.get("loss").unshift({ name: "own batches", values: run.losses, hue: "faint" });
  return [...families].sort(([a], [b]) => (b === "loss") - (a === "loss"));
}

function drawCurves(chart, run, curves, logarithmic) {
  const traces = curves.flatMap(({ name, values, hue }) => {
    const rows = [...values.keys()].filter((i) => values[i] !== null);
    const odd = rows.filter((i) => typeof values[i] === "string");
    const line = {
      x: rows.map((i) => run.places[i]),
      y: rows.map((i) => (typeof values[i] === "number" ? values[i] : null)),
      mode: rows.length - odd.length < 40 ? "lines+markers" : "lines",
      marker: { size: 4 },
      line: { color: color(hue), width: hue === "faint" ? 0.7 : 1.6 },
      hovertemplate: `%{y:.4~g}<extra>${plain(name)}</extra>`,
    };
    const some = odd.filter((_, i) => i % Math.ceil(odd.length / 60) === 0);
    const crosses = {
      x: some.map((i) => run.places[i]), y: some.map(() => 0.95), yaxis: "y2", mode: "markers",
      marker: { symbol: "x", size: 6, color: color("bad") }, hovertemplate: "not finite<extra></extra>",
    };
    return odd.length ? [line, crosses] : [line];
  });
  const isFlat = new Set(curves.flatMap(({ values }) => values.filter((x) => typeof x === "number"))).size === 1;
  const flat = traces[0].y.find((y) => y !== null);
  const range = isFlat && flat && !logarithmic ? { range: [Math.min(0, 2 * flat), Math.max(0, 2 * flat)] } : {};
  return chart.draw(traces, {
    xaxis: frameAxis(run),
    yaxis: { type: logarithmic ? "log" : "linear", uirevision: logarithmic + "", nticks: 6, minorloglabels: "none", ...range },
    yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true },
    hovermode: "x",
    uirevision: run.edition,
  });
}

function drawChanges(chart, run, survey) {
  const narrow = chart.plot.clientWidth < 520;
  const rows = [...survey.layers.keys()];
  const ticks = rows.filter((i) => i % Math.ceil(rows.length / 16) === 0);
  const names = ticks.map((i) => shortened(survey.layers[i], narrow ? 13 : 26));
  const levels = survey.levels.flat().filter((level) => level !== null);
  const zmax = levels.reduce((a, b) => Math.max(a, b), -40);
  // A layer that dies away must not take the whole scale.
  const zmin = Math.max(zmax - 6, levels.reduce((a, b) => Math.min(a, b), zmax - 1));
  const ends = [zmin, (zmin + zmax) / 2, zmax];
  const words = (level, mark) => (level === null ? ["no change", "not finite"][mark] : number(10 ** level));
  const text = rows.map((i) => survey.levels[i].map((level, j) => `${plain(survey.layers[i])}: ${words(level, survey.marks[i][j]) ?? "–"}`));
  const cells = { type: "heatmap", x: survey.borders, y: [...rows, rows.length].map((i) => i - 0.5) };
  return chart.draw([
    { ...cells, z: survey.marks, zmin: 0, zmax: 1, showscale: false, hoverinfo: "skip", colorscale: [[0, color("still")], [1, color("bad")]] },
    {
      ...cells, z: survey.levels, zmin, zmax, text, hoverinfo: "text", colorscale: "Viridis", showscale: levels.length > 0,
      colorbar: { thickness: 8, outlinewidth: 0, tickvals: ends, ticktext: ends.map((level) => (10 ** level).toExponential(0)) },
    },
  ], {
    margin: { l: 12 + 6.6 * Math.max(...names.map((name) => name.length), 3), r: 66 },
    xaxis: { ...frameAxis(run), range: [survey.borders[0], survey.borders.at(-1)], showgrid: false },
    yaxis: { tickvals: ticks, ticktext: names.map(plain), range: [rows.length - 0.5, -0.5], showgrid: false },
    uirevision: run.edition,
  });
}

function drawPath(chart, run, path) {
  const title = (i) => ({ title: { text: `component ${i + 1} (${(100 * path.explained[i]).toFixed(1)}%)`, standoff: 4 } });
  return chart.draw([{
    x: path.coordinates[0], y: path.coordinates[1], mode: "lines+markers",
    text: path.frames.map((i) => `frame ${plain(run.labels[i])}`), hoverinfo: "text",
    line: { color: color("still"), width: 1.5 },
    marker: { size: 6, color: path.frames, colorscale: [[0, color("second")], [1, color("accent")]] },
  }], { margin: { l: 56 }, xaxis: title(0), yaxis: title(1), hovermode: "closest" });
}

function drawHistogram(chart, run, histogram) {
  return chart.draw([{
    type: "heatmap", x: histogram.frames.map((i) => run.places[i]), y: histogram.edges,
    // The root lets thin tails show.
    z: histogram.shares.map((row) => row.map((share) => (share ? Math.sqrt(share) : null))),
    customdata: histogram.shares, hoverongaps: false, colorscale: "Viridis", showscale: false,
    hovertemplate: "%{customdata:.2%} near %{y:.3~g}<extra></extra>",
  }], { xaxis: { ...frameAxis(run), showgrid: false }, yaxis: { showgrid: false } });
}
