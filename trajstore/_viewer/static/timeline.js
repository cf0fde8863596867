// The chosen tensor over time: its histogram, or a scalar's curve.

const timeline = { describe: null };
const timelineChart = new Chart($("#timeline .chart"), {
  onZoom: zoomFrames,
  onHover: (at) => timeline.describe(at),
  onClick: ({ x }) => chooseFrame(nearest(current.curves.places, x)),
});

function updateTimeline(now) {
  const isScalar = product(now.tensor.shape) === 1;
  const query = { run: now.run.name, tensor: now.tensor.name };
  const rest = Math.min(20 * now.run.count, 20000);
  const asked = need(isScalar ? "scalar" : "histogram", query, {
    slot: "timeline",
    version: now.run.version,
    delay: 150,
    rest,
  });
  $("#timeline h2 b").textContent = isScalar ? "Value over time" : "Histogram over time";
  timelineChart.point(now.curves.places[now.frame]);
  if (!isReady("timeline", asked)) return;
  const { answer } = asked;
  say("timeline", query.tensor + (answer.sampled ? ", from a sample of its values" : ""));
  $("#timeline p").textContent = isScalar ? "" : outsideText(answer, now);
  if (changed("timeline", answer, now.curves, `${view.x}`))
    (isScalar ? drawScalar : drawHistogram)(answer, now.curves);
}

function drawScalar({ values, texts }, curves) {
  const places = curves.places.slice(0, values.length);
  timeline.describe = ({ x }) => [
    `frame ${curves.labels[nearest(places, x)]}`,
    element("b", {}, texts[nearest(places, x)] ?? "absent"),
  ];
  timelineChart.show((chart) => {
    const x = frameAxis([curves]);
    chart.axes(x, { range: valueRange([{ values, curves }], x.range, false) });
    drawLine(chart, places, values, { hue: color("accent") });
  });
}

function outsideText({ frames, edges, shares, ranges, sampled }, { curves }) {
  const worst = (rank) =>
    [...frames.keys()]
      .filter((i) => ranges[i])
      .reduce((best, i) => (best < 0 || rank(i) > rank(best) ? i : best), -1);
  const about = (i, share) =>
    share
      ? `${sampled ? "about " : ""}${percent(share)} of frame ${curves.labels[frames[i]]}`
      : `a few values of frame ${curves.labels[frames[i]]}`;
  const [lowest, highest, broken] = [
    worst((i) => -(ranges[i].min ?? Infinity)),
    worst((i) => ranges[i].max ?? -Infinity),
    worst((i) => ranges[i].odd),
  ];
  if (broken < 0) return "";
  const isBelow = shares[lowest][0] > 0 || (ranges[lowest].min ?? Infinity) < edges[0];
  const isAbove = shares[highest].at(-1) > 0 || (ranges[highest].max ?? -Infinity) > edges.at(-1);
  const found = [
    isBelow && `${about(lowest, shares[lowest][0])}, down to ${number(ranges[lowest].min)}`,
    isAbove && `${about(highest, shares[highest].at(-1))}, up to ${number(ranges[highest].max)}`,
    ranges[broken].odd > 0 &&
      `${plural(ranges[broken].odd, "value")} of frame ${curves.labels[frames[broken]]} that ${ranges[broken].odd > 1 ? "are" : "is"} not finite`,
  ].filter(Boolean);
  const some = frames.length < curves.labels.length ? ` It shows ${frames.length} of the frames.` : "";
  return (
    (found.length
      ? `Outside it, at the worst: ${found.join("; ")}. Orange and magenta mark such frames.`
      : "No value falls outside it.") + some
  );
}

function drawHistogram({ frames, edges, shares, ranges }, curves) {
  const places = frames.map((frame) => curves.places[frame]).filter((place) => place !== undefined);
  const borders = [
    places[0] - 0.5,
    ...places.slice(1).map((place, i) => (place + places[i]) / 2),
    places.at(-1) + 0.5,
  ];
  const room = (edges.at(-1) - edges[0]) / 20;
  const rows = [edges[0] - room, ...edges, edges.at(-1) + room];
  const isOutside = (row, i) =>
    shares[i][row] > 0 ||
    (row ? (ranges[i]?.max ?? -Infinity) > edges.at(-1) : (ranges[i]?.min ?? Infinity) < edges[0]);
  const top = Math.max(...shares.map((own) => Math.max(...own)));
  timeline.describe = ({ x, y }) => {
    const [i, row] = [
      nearest(places, x),
      clamp(
        rows.findLastIndex((edge) => edge <= y),
        0,
        edges.length,
      ),
    ];
    const where = !row
      ? `below ${number(edges[0])}`
      : row === edges.length
        ? `above ${number(edges.at(-1))}`
        : `from ${number(rows[row])} to ${number(rows[row + 1])}`;
    const { min, max, odd } = ranges[i] ?? {};
    const whole = `all values: ${number(min)} to ${number(max)}${odd ? `, and ${grouped(odd)} not finite` : ""}`;
    return [
      `frame ${curves.labels[frames[i]]}`,
      ...(ranges[i] ? [`${percent(shares[i][row] ?? 0)} ${where}`, span("note", whole)] : ["absent"]),
    ];
  };
  timelineChart.show((chart) => {
    chart.axes(
      { ...frameAxis([curves]), ...(view.x ? {} : { range: [borders[0], borders.at(-1)] }) },
      { range: [rows[0], rows.at(-1)] },
      { grid: false },
    );
    const [outside, broken] = ["second", "odd"].map((name) => pixel(channels(color(name))));
    // Above 1 are the marks. The root lets thin tails show.
    chart.cells(
      borders,
      rows,
      (row, i) => {
        if (row && row < edges.length) return shares[i][row] ? Math.sqrt(shares[i][row] / top) : NaN;
        return row && ranges[i]?.odd ? 3 : isOutside(row, i) ? 2 : NaN;
      },
      (value) => (value > 2 ? broken : value > 1.5 ? outside : heat(value)),
    );
  });
}
