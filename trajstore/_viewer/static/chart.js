// A canvas with two axes. The cursor is an element of its own over it, so moving that draws nothing.

const DOUBLE_CLICK_MS = 300;
const charts = new Set();
const theme = new Map();

function color(name) {
  if (!theme.has(name)) theme.set(name, getComputedStyle(document.body).getPropertyValue(`--${name}`).trim());
  return theme.get(name);
}

const channels = (hex) => [1, 3, 5].map((at) => parseInt(hex.slice(at, at + 2), 16));
const pixel = (rgb) => new Uint32Array(Uint8Array.of(...rgb, 255).buffer)[0];
const mix = (from, to, share) => from.map((one, i) => one + share * (to[i] - one));
const HEAT = ["#440154", "#3b528b", "#21918c", "#5ec962", "#fde725"];
const HEAT_PIXELS = Uint32Array.from({ length: 256 }, (_, level) => {
  const at = Math.min(3.999, (4 * level) / 255);
  return pixel(mix(channels(HEAT[at | 0]), channels(HEAT[(at | 0) + 1]), at % 1));
});
const heat = (share) => HEAT_PIXELS[Math.round(255 * clamp(share, 0, 1))];

function tip(event, ...lines) {
  const box = $("#tip");
  box.hidden = !lines.length;
  if (box.hidden) return;
  box.replaceChildren(...lines.filter(Boolean).map((line) => element("div", {}, line)));
  const { clientWidth, clientHeight } = document.documentElement;
  const beside = (at, size, room) => (at + 16 + size < room ? at + 14 : Math.max(0, at - 10 - size));
  box.style.left = `${beside(event.clientX, box.offsetWidth, clientWidth)}px`;
  box.style.top = `${beside(event.clientY, box.offsetHeight, clientHeight)}px`;
}

function ticks({ range, log, whole }, most) {
  const [low, high] = range.toSorted((a, b) => a - b);
  if (log && high / low > 20) {
    const powers = ticks({ range: [Math.log10(low), Math.log10(high)], whole: true }, most);
    return powers.map((power) => Number(`1e${power}`));
  }
  const rough = Math.max(high / most - low / most, whole ? 1 : 0);
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const first = Math.ceil(low / step);
  return Array.from(
    { length: clamp(Math.floor(high / step) - first + 1, 0, 50) || 0 },
    (_, i) => (first + i) * step,
  );
}

// Some room around these values, even if they are all the same.
function padded(low, high, log = false) {
  if (!(low <= high)) return log ? [0.1, 1] : [0, 1];
  if (log) return padded(Math.log(low), Math.log(high)).map(Math.exp);
  const room = high - low > 1e-12 * Math.abs(high) ? high / 16 - low / 16 : Math.abs(high) / 10 || 1;
  return [low - room, high + room].map((end) => clamp(end, -1.7e308, 1.7e308));
}

function scale({ range, log }, from, to) {
  const [there, back] = log ? [Math.log, Math.exp] : [(x) => x / 2, (x) => x * 2];
  const [low, high] = range.map(there);
  const place = (value) => from + ((there(value) - low) / (high - low)) * (to - from);
  return Object.assign(place, { back: (at) => back(low + ((at - from) / (to - from)) * (high - low)) });
}

// Only what is on the screen is drawn, so a page can have hundreds.
const watcher = new IntersectionObserver(
  (entries) =>
    entries.forEach(({ target, isIntersecting }) => {
      target.chart.isVisible = isIntersecting;
      if (target.chart.isBehind) target.chart.redraw();
    }),
  { rootMargin: "600px" },
);
const resizer = new ResizeObserver((entries) => entries.forEach(({ target }) => target.chart.redraw()));

class Chart {
  // The handlers get places in the axes' own units. `onZoom` gets the two corners of a drag, or none.
  constructor(box, { cursor = "line", onClick, onHover, onZoom, boxes = false }) {
    Object.assign(this, { box, canvas: element("canvas"), at: [] });
    this.cursor = element("div", { className: `cursor ${cursor}`, hidden: true });
    const brush = element("div", { className: "brush", hidden: true });
    box.replaceChildren(this.canvas, this.cursor, brush);
    box.chart = this;
    charts.add(this);
    watcher.observe(box);
    resizer.observe(box);
    let start = null;
    const where = (event) => {
      const { left, top } = box.getBoundingClientRect();
      const [x, y] = [event.clientX - left, event.clientY - top];
      const [px, py] = [clamp(x, this.left, this.right - 0.01), clamp(y, this.top, this.bottom - 0.01)];
      return { px, py, x: this.x.back(px), y: this.y.back(py), isInside: px === x && py === y };
    };
    const isDrag = (end) =>
      onZoom && Math.max(Math.abs(end.px - start.px), boxes * Math.abs(end.py - start.py)) > 5;
    box.onpointerdown = (event) => {
      if (!this.x || event.button) return;
      start = where(event);
      box.setPointerCapture(event.pointerId);
    };
    box.onpointermove = (event) => {
      if (!this.x) return;
      this.hovering = event;
      const end = where(event);
      brush.hidden = !(start && isDrag(end) && !event.shiftKey);
      if (brush.hidden) return tip(event, ...((end.isInside && onHover?.(end, event)) || []));
      const [xs, ys] = [[start.px, end.px], boxes ? [start.py, end.py] : [this.top, this.bottom]];
      const sides = [Math.min(...xs), Math.min(...ys), Math.abs(xs[1] - xs[0]), Math.abs(ys[1] - ys[0])];
      ["left", "top", "width", "height"].forEach((side, i) => (brush.style[side] = `${sides[i]}px`));
      tip(event);
    };
    box.onpointerup = (event) => {
      const end = start && this.x && where(event);
      if (end && isDrag(end)) onZoom(start, end, event);
      else if (end && !onZoom) onClick?.(end);
      else if (end) {
        // A click must wait to see that it is not the first half of a double-click, which zooms out.
        clearTimeout(this.click);
        this.click = setTimeout(() => onClick?.(end), DOUBLE_CLICK_MS);
      }
      box.onpointercancel(event);
    };
    box.onpointercancel = box.onpointerleave = (event) => {
      [start, brush.hidden, this.hovering] = [null, true, null];
      tip(event);
    };
    box.ondblclick = () => {
      clearTimeout(this.click);
      onZoom?.();
    };
  }

  remove() {
    charts.delete(this);
    watcher.unobserve(this.box);
    resizer.unobserve(this.box);
  }

  show(draw) {
    this.draw = draw;
    this.redraw();
  }

  redraw() {
    this.isBehind = !this.isVisible;
    if (this.isBehind) return;
    const [width, height, ratio] = [this.box.clientWidth, this.box.clientHeight, devicePixelRatio];
    if (this.size !== `${[width, height, ratio]}`)
      Object.assign(this.canvas, { width: width * ratio, height: height * ratio });
    Object.assign(this, {
      width,
      height,
      size: `${[width, height, ratio]}`,
      x: null,
      pen: this.canvas.getContext("2d"),
    });
    this.pen.reset();
    this.pen.scale(ratio, ratio);
    this.pen.font = "11px system-ui, sans-serif";
    if (width > 100) this.draw?.(this);
    this.point(...this.at);
    if (this.hovering) this.x ? this.box.onpointermove(this.hovering) : tip(this.hovering);
  }

  // Each axis has a `range`, and may have a `title`, its own `ticks` and their `label`, or be `log` or `whole`.
  axes(x, y, { grid = true, margin = 0 } = {}) {
    const { pen } = this;
    const label = (axis, value) => axis.label?.(value) ?? number(Number(value.toPrecision(12)), 10);
    [this.top, this.bottom, this.right] = [6, this.height - (x.title ? 32 : 18), this.width - 8];
    const yTicks = y.ticks ?? ticks(y, Math.max(3, (this.bottom - this.top) / 30));
    const widest = Math.max(margin, ...yTicks.map((value) => pen.measureText(label(y, value)).width));
    this.left = Math.round(widest + (y.title ? 26 : 10));
    const xTicks = x.ticks ?? ticks(x, Math.max(2, (this.right - this.left) / 70));
    [this.x, this.y] = [scale(x, this.left, this.right), scale(y, this.bottom, this.top)];
    const write = (text, align, left, top) => {
      Object.assign(pen, { fillStyle: color("faint"), textAlign: align, textBaseline: "middle" });
      const half = align === "center" ? pen.measureText(text).width / 2 : 0;
      pen.fillText(text, Math.min(left, this.width - half), top);
      pen.fillStyle = color("line");
    };
    for (const value of yTicks) {
      write(label(y, value), "right", this.left - 6, this.y(value));
      if (grid) pen.fillRect(this.left, Math.round(this.y(value)), this.right - this.left, 1);
    }
    for (const value of xTicks) {
      write(label(x, value), "center", this.x(value), this.bottom + 11);
      if (grid) pen.fillRect(Math.round(this.x(value)), this.top, 1, this.bottom - this.top);
    }
    if (x.title) write(x.title, "center", (this.left + this.right) / 2, this.height - 7);
    if (y.title) {
      pen.rotate(-Math.PI / 2);
      write(y.title, "center", -(this.top + this.bottom) / 2, 7);
      pen.rotate(Math.PI / 2);
    }
    pen.beginPath();
    pen.rect(this.left, this.top, this.right - this.left, this.bottom - this.top);
    pen.clip();
  }

  // null is skipped, and text breaks the line. Of the points in one pixel's column, the extremes are drawn.
  line(xs, ys, { hue, width = 1.6, dash = [], dots = false, ordered = true }) {
    const { pen } = this;
    Object.assign(pen, { strokeStyle: hue, fillStyle: hue, lineWidth: width, lineJoin: "round" });
    const [path, points] = [new Path2D(), new Path2D()];
    let [column, isOpen] = [[], false];
    const flush = () => {
      const sorted = column.length > 4 && column.toSorted((a, b) => a[1] - b[1]);
      for (const [x, y] of sorted ? [column[0], sorted[0], sorted.at(-1), column.at(-1)] : column) {
        path[isOpen ? "lineTo" : "moveTo"](x, y);
        if (dots || !isOpen) (points.moveTo(x, y), points.arc(x, y, dots ? 2.4 : width, 0, 7));
        isOpen = true;
      }
      column = [];
    };
    for (let i = 0; i < xs.length; i++) {
      if (ys[i] === null) continue;
      const [x, y] = [this.x(xs[i]), typeof ys[i] === "number" ? this.y(ys[i]) : NaN];
      if (!ordered || Math.floor(x) !== Math.floor(column[0]?.[0]) || !Number.isFinite(y)) flush();
      if (Number.isFinite(y)) column.push([clamp(x, -1e6, 1e6), clamp(y, -1e6, 1e6)]);
      else isOpen = false;
    }
    flush();
    pen.setLineDash(dash);
    pen.stroke(path);
    pen.setLineDash([]);
    pen.fill(points);
  }

  mark(kind, x, y, hue) {
    const { pen } = this;
    const radii = {
      star: Array(5).fill([8, 3.5]).flat(),
      diamond: [6, 6, 6, 6],
      cross: Array(4).fill([1.2, 5]).flat(),
    }[kind];
    pen.beginPath();
    radii.forEach((radius, i) => {
      const angle = (2 * Math.PI * i) / radii.length;
      pen.lineTo(x + radius * Math.sin(angle), y - radius * Math.cos(angle));
    });
    pen.closePath();
    Object.assign(pen, { fillStyle: hue, strokeStyle: color("card"), lineWidth: 2 });
    pen.stroke();
    pen.fill();
  }

  pixels(values, width, ...place) {
    const source = element("canvas", { width, height: values.length / width });
    source.getContext("2d").putImageData(new ImageData(new Uint8ClampedArray(values.buffer), width), 0, 0);
    this.pen.imageSmoothingEnabled = false;
    this.pen.drawImage(source, ...place);
  }

  // Cells between these edges. Where several fall on one pixel, it shows the largest.
  cells(xEdges, yEdges, valueAt, colorOf) {
    const [width, height] = [this.right - this.left, this.bottom - this.top];
    const spans = (edges, place, start, size) =>
      edges.slice(1).map((edge, i) => {
        const [from, to] = [place(edges[i]) - start, place(edge) - start].sort((a, b) => a - b);
        const first = clamp(Math.round(from), 0, size - 1);
        return to <= 0 || from >= size ? [0, 0] : [first, clamp(Math.round(to), first + 1, size)];
      });
    const columns = spans(xEdges, this.x, this.left, width);
    const grid = new Float32Array(width * height).fill(NaN);
    spans(yEdges, this.y, this.top, height).forEach(([top, bottom], row) =>
      columns.forEach(([left, right], column) => {
        const value = valueAt(row, column);
        if (Number.isNaN(value)) return;
        for (let y = top; y < bottom; y++) {
          for (let at = y * width + left; at < y * width + right; at++)
            if (!(grid[at] >= value)) grid[at] = value;
        }
      }),
    );
    const colors = new Uint32Array(grid.length);
    for (let at = 0; at < grid.length; at++) {
      if (!Number.isNaN(grid[at]))
        colors[at] = grid[at] === grid[at - 1] ? colors[at - 1] : colorOf(grid[at]);
    }
    this.pixels(colors, width, this.left, this.top, width, height);
  }

  point(x, y) {
    this.at = [x, y];
    const across = this.x && x != null ? this.x(x) : NaN;
    this.cursor.hidden = !(across >= this.left && across <= this.right) || y === null;
    if (this.cursor.hidden) return;
    const rest =
      y === undefined
        ? { top: `${this.top}px`, height: `${this.bottom - this.top}px` }
        : { top: `${this.y(y)}px` };
    Object.assign(this.cursor.style, { left: `${across}px`, ...rest });
  }
}

function colorBar(low, high, ...stops) {
  return span("scale", low, element("i", { style: `background: linear-gradient(90deg, ${stops})` }), high);
}

const key = (hue, text) =>
  span("scale", element("i", { className: "dot", style: `background: var(--${hue})` }), text);

const AXES = ["step", "epoch", "time", "frame"];
const placed = new WeakMap();

// Several runs need an axis that means the same for all.
const usualAxis = (axes, runs) => (runs > 1 && axes.find((name) => name !== "time")) || "frame";

// A run's curves with `places` for its frames, and `whole` for those and the moments between them.
function onAxis(curves, name) {
  if (!placed.has(curves)) placed.set(curves, {});
  const { title, places, whole = places } = curves.axes[name];
  return (placed.get(curves)[name] ??= { ...curves, axis: title, places, whole });
}

// The edges of the cells around these places.
function bordersOf(places) {
  if (places.length < 2) return [places[0] - 0.5, places[0] + 0.5];
  const middles = places.slice(1).map((place, i) => (place + places[i]) / 2);
  return [2 * places[0] - middles[0], ...middles, 2 * places.at(-1) - middles.at(-1)];
}

// For the charts over frames, which zoom together.
function frameAxis(curves, room = 0.01) {
  const [first, last] = [
    Math.min(...curves.map((one) => one.whole[0])),
    Math.max(...curves.map((one) => one.whole.at(-1))),
  ];
  const margin = Math.max(0.5, (last - first) * room);
  const title = [...new Set(curves.map((one) => one.axis))].join(" or ");
  return {
    range: view.x && view.x[0] < view.x[1] ? view.x : [first - margin, last + margin],
    title,
    whole: true,
  };
}

function zoomFrames(start, end) {
  go({
    x: start ? [start.x, end.x].sort((a, b) => a - b).map((x) => Math.round(x * 10) / 10) : null,
    ...(start ? {} : { y: null, ychart: null }),
  });
}
