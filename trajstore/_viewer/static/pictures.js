// One tensor in the frames A and B, and its change: zooming, hovering, and the figures.

const SIDES = ["a", "b", "delta"];
// `source` is the answer that is drawn, `window` the part of the matrix that is seen.
const picture = { whole: null, source: null, window: null, hover: null };
const imageCharts = Object.fromEntries(
  SIDES.map((side) => [
    side,
    new Chart($(`#image-${side} .chart`), {
      boxes: true,
      onHover: (at, event) => hoverText(side, cellAt(side, at), event),
      onClick: (at) => zoomIn(side, cellAt(side, at)),
      onZoom(start, end, event) {
        if (!start) return zoomTo(null);
        const [[r0, c0], [r1, c1]] = [start, end].map((at) => cellAt(side, at));
        const [top, left, ...size] = picture.window;
        if (event.shiftKey) zoomTo([top + r0 - r1, left + c0 - c1, ...size]);
        else zoomTo([Math.min(r0, r1), Math.min(c0, c1), Math.abs(r1 - r0) + 1, Math.abs(c1 - c0) + 1]);
      },
    }),
  ]),
);

function cellAt(side, { px, py }) {
  const [{ left, right, top, bottom }, window] = [imageCharts[side], picture.window];
  return [
    window[0] + Math.floor(((py - top) / (bottom - top)) * window[2]),
    window[1] + Math.floor(((px - left) / (right - left)) * window[3]),
  ];
}

function zoomTo(window, more = {}, how = {}) {
  const { layout } = picture.whole;
  const zoom = window && inside(layout, window);
  go({ tensor: picture.whole.tensor, zoom: `${zoom}` === `${wholeOf(layout)}` ? null : zoom, ...more }, how);
}

const zoomToValue = (place, more, how) =>
  zoomTo(around(picture.whole.layout, place, 11, 7), { mark: place, ...more }, how);

async function zoomIn(side, place) {
  const [layout, [, , height, width], pixel] = [picture.whole.layout, picture.window, pixelAt(place)];
  const found = product(pixel.window.slice(2)) > 1 && (await askCell(side, pixel.window));
  const size = [Math.max(Math.min(11, height), height >> 3), Math.max(Math.min(7, width), width >> 3)];
  zoomTo(around(layout, found?.place ?? place, ...size), {
    mark: found === false ? place : (found?.place ?? null),
  });
}

function showItem(number, place = null) {
  const { layout } = picture.whole;
  const [top, left, height, width] = itemWindow(layout, number);
  if (layout.noun === "value") return zoomToValue([top, left]);
  const rows = layout.noun === "row" ? 11 : 3 * height;
  zoomTo([top - (rows - height) / 2, left, rows, width], { mark: place ?? [top, -1 - left] });
}

// An item's number, or an element's index.
function goToTyped(input) {
  const { layout } = picture.whole;
  const typed = input.value.normalize("NFKC").replace(/^\s*(row|filter)?[\s[(]*|[\s\]):,]*$/gi, "");
  let numbers = typed
    .split(/\s*[,;\s]\s*/)
    .map((one) => (/^-?\d[\d_]*$/.test(one) ? Number(one.replaceAll("_", "")) : NaN));
  const fits = (sizes) =>
    numbers.length === sizes.length && numbers.every((one, i) => one >= -sizes[i] && one < sizes[i]);
  if (!fits(layout.shape) && /^\d{1,3}([,\s]\d{3})+$/.test(typed))
    numbers = [Number(typed.replace(/\D/g, ""))];
  const count = itemCount(layout);
  const leading = layout.shape.slice(
    0,
    layout.shape.findLastIndex((size) => size > 1),
  ); // as in [9, 0, :]
  input.setCustomValidity("");
  if (fits([count])) showItem((numbers[0] + count) % count);
  else if (fits(layout.shape))
    zoomToValue(
      placeOf(
        layout,
        layout.shape.reduce((flat, size, i) => flat * size + ((numbers[i] + size) % size), 0),
      ),
    );
  else if (layout.noun === "row" && fits(leading))
    showItem(leading.reduce((row, size, i) => row * size + ((numbers[i] + size) % size), 0));
  else if (typed)
    input.setCustomValidity(
      `Expected a ${layout.noun} from 0 to ${count - 1}, or an index within ${shapeText(layout.shape)}.`,
    );
  input.reportValidity();
}

function pixelAt([row, column]) {
  const {
    window: [top, left, height, width],
    factors: [down, across],
  } = picture.source;
  const [y, x] = [Math.floor((row - top) / down), Math.floor((column - left) / across)];
  const window = [
    top + y * down,
    left + x * across,
    Math.min(down, height - y * down),
    Math.min(across, width - x * across),
  ];
  return { at: y * Math.ceil(width / across) + x, window };
}

async function askCell(side, window) {
  if (STORED) return null;
  const { a, b, tensor } = picture.source;
  let answer;
  do
    answer = await ask("cell", {
      a,
      b,
      tensor,
      window,
      side,
      edition: asking.edition,
      version: picture.version,
    });
  while ("progress" in answer);
  return answer.place ? answer : null;
}

function valueText(image, at) {
  const value = floats(image, "values")[at];
  return image.texts[at] ?? (image.exact ? float32Text(value) : `≈ ${number(value * image.unit, 6)}`);
}

function hoverText(side, place, event) {
  const { layout, images } = picture.source;
  const { at, window } = pixelAt(place);
  if (flatAt(layout, ...window) >= product(layout.shape)) return [];
  const line = (one, text) =>
    span("", `${{ a: "A", b: "B", delta: "B − A" }[one]}: `, element("b", {}, text));
  const isOne = product(window.slice(2)) === 1;
  const hover = (picture.hover = {});
  if (!(isOne && Object.values(images).every((one) => one.exact || one.texts.length))) {
    pause(60)
      .then(() => picture.hover === hover && askCell(side, window))
      .then((found) => {
        if (!found || picture.hover !== hover || $("#tip").hidden) return;
        const among = isOne
          ? ""
          : span("note", `the largest of ${grouped(product(window.slice(2)))} values in this pixel`);
        tip(
          event,
          indexText(layout, ...found.place),
          ...Object.entries(found.texts).map((one) => line(...one)),
          among,
        );
      });
  }
  if (isOne)
    return [
      indexText(layout, ...place),
      ...Object.entries(images).map(([one, image]) => line(one, valueText(image, at))),
    ];
  const last = placeOf(
    layout,
    Math.min(product(layout.shape) - 1, flatAt(layout, window[0] + window[2] - 1, window[1] + window[3] - 1)),
  );
  return [
    `${indexText(layout, ...window)} to ${indexText(layout, ...last)}`,
    span("", "the largest: ", element("b", {}, valueText(images[side], at))),
  ];
}

function updatePictures(now) {
  const query = { a: now.a, b: now.b, tensor: now.tensor.name };
  const options = { version: now.amendments, lead: 600 };
  const asked = need("picture", query, options);
  const whole = asked.answer?.tensor === query.tensor ? asked.answer : undefined;
  $("#tensor").textContent = query.tensor;
  isReady("values", { ...asked, answer: whole });
  if (!whole) return Object.assign(picture, { whole, source: null });
  Object.assign(picture, { whole, version: now.amendments });
  const { layout } = whole;
  if (view.seek && asked.isCurrent) {
    const [first] = product(layout.shape) > 1 ? whole.whole.items : [];
    return first
      ? zoomToValue(first.place, { seek: null }, { replace: true })
      : go({ seek: null }, { replace: true });
  }
  const window = view.zoom && product(layout.shape) ? inside(layout, view.zoom) : whole.window;
  const closer = window !== whole.window && need("close-up", { ...query, window }, options);
  const isOfTheSame = (one) =>
    one &&
    `${[one.a, one.b, one.tensor]}` === `${[whole.a, whole.b, whole.tensor]}` &&
    contains(one.window, window);
  // While the close-up of another frame is on its way, the last one stays.
  const isWaiting =
    closer &&
    !closer.isCurrent &&
    picture.source?.tensor === whole.tensor &&
    `${picture.window}` === `${window}`;
  const source = isOfTheSame(closer.answer) ? closer.answer : isWaiting ? picture.source : whole;
  if (closer.isLate) $("#values").classList.add("stale");
  if (asked.isCurrent || !asked.isLate)
    say("values", closer.problem ?? pictureNote(source, window), closer.failed ? "bad" : "");
  if (
    !changed(
      "pictures",
      whole,
      source,
      `${window}`,
      `${view.mark}`,
      now.curves,
      now.baseCurves,
      STORED && `${now.a} ${now.b}`,
    )
  )
    return;
  Object.assign(picture, { source, window });
  drawPictures(now);
}

function pictureNote({ layout, dtypes, factors, bounds }, window) {
  const bound = (bounds.a ?? 0) + (bounds.b ?? 0);
  const size = product(factors.map((factor, i) => Math.min(factor, window[2 + i])));
  return [
    `${[...new Set(Object.values(dtypes))].join(" and ")} ${shapeText(layout.shape)}`,
    product(layout.shape) > 1 && layoutText(layout),
    Object.values(dtypes).some((one) => one.startsWith("complex")) && "magnitudes are drawn",
    size > 1 && `each pixel keeps the largest of ${grouped(product(factors))} values`,
    bound > 0 && `stored with a tolerance, so a change is good to ±${number(bound, 2)}`,
  ]
    .filter(Boolean)
    .join(" · ");
}

function drawPictures(now) {
  const { whole, source, window } = picture;
  const { layout, images, notices } = source;
  const size = product(layout.shape);
  const reaches = Object.fromEntries(SIDES.map((side) => [side, images[side] ? reachOf(images[side]) : 0]));
  reaches.a = reaches.b = Math.max(reaches.a, reaches.b);
  $("#values").classList.toggle("scalar", size === 1);
  for (const side of SIDES) {
    const [caption, exact, , scale, note] = $(`#image-${side}`).children;
    const own = source.names[side] ?? source.tensor;
    caption.textContent =
      side === "delta"
        ? "B − A"
        : `${side.toUpperCase()}: ${frameText(now, source[side], now[side])}${own === source.tensor ? "" : `, ${own}`}`;
    exact.textContent = size === 1 ? (images[side]?.texts[0] ?? "") : "";
    const figures = whole.whole[side];
    note.textContent =
      notices[side] ?? (!size ? "It is empty." : size === 1 ? "" : figuresText(figures, size));
    note.classList.toggle("bad", figures?.odd > 0);
    const stops = ["accent", "card", "second"].map((name) => `var(--${name})`);
    scale.replaceChildren(
      figures?.odd > 0 ? key("odd", "not finite") : "",
      reaches[side] && images[side]
        ? colorBar(number(-reaches[side], 3), number(reaches[side], 3), ...stops)
        : "",
    );
    imageCharts[side].show(
      images[side] && size > 1
        ? (chart) => drawImage(chart, source, window, images[side], reaches[side])
        : null,
    );
  }
  $("#zoom-tools").hidden = size < 2;
  $("#zoom-out").disabled = $("#zoom-whole").disabled = window === whole.window;
  $("#go-to").placeholder = `${layout.noun === "value" ? "" : `${layout.noun} or `}index`;
  const items = size > 1 ? whole.whole.items : [];
  $("#items-title").textContent = items.length
    ? `${layout.noun[0].toUpperCase()}${layout.noun.slice(1)}s that changed most`
    : "";
  $("#items").replaceChildren(
    ...items.map(({ number: item, norm, largest, place }) =>
      element(
        "button",
        {
          onclick: () => showItem(item, place),
          title: `the norm of its change; the largest is ${number(largest)}, at ${indexText(layout, ...place)}`,
        },
        `${itemText(layout, item)}: `,
        element(
          "b",
          { className: typeof norm === "string" ? "bad" : "" },
          number(layout.noun === "value" ? largest : norm, 3),
        ),
      ),
    ),
  );
}

function figuresText({ min, max, mean, std, rms, odd, changed: count }, size) {
  if (count === 0 && !odd) return "No value changed.";
  return [
    odd > 0 && `${grouped(odd)} not finite`,
    odd < size &&
      `${number(min)} to ${number(max)} · RMS ${number(rms)} · mean ${number(mean, 3)} · std ${number(std, 3)}`,
    count !== undefined && `${grouped(count)} changed (${percent(count / size)})`,
  ]
    .filter(Boolean)
    .join(" · ");
}

$("#zoom-whole").onclick = () => zoomTo(null, { mark: null });
$("#zoom-out").onclick = () => {
  const [top, left, height, width] = picture.window;
  zoomTo([top - 1.5 * height, left - 1.5 * width, 4 * height, 4 * width]);
};
$("#go-to").onkeydown = ({ key, target }) => {
  if (key === "Enter" && picture.whole) goToTyped(target);
};
$("#go-to").oninput = ({ target }) => target.setCustomValidity("");
