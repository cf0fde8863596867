// Drawing one side of a picture: blue below zero, orange above, magenta where it is not finite.

// The first and the last pixel that the window sees, down and across.
function pixelsSeen({ window: own, factors }, window) {
  return [0, 1].map((i) =>
    [window[i], window[i] + window[2 + i] - 1].map((at) => Math.floor((at - own[i]) / factors[i])),
  );
}

function reachOf(image) {
  const [values, width] = [
    floats(image, "values"),
    Math.ceil(picture.source.window[3] / picture.source.factors[1]),
  ];
  const [[top, bottom], [left, right]] = pixelsSeen(picture.source, picture.window);
  let reach = 0;
  for (let row = top; row <= bottom; row++) {
    for (const value of values.subarray(row * width + left, row * width + right + 1)) {
      if (Math.abs(value) > reach && Number.isFinite(value)) reach = Math.abs(value);
    }
  }
  return reach * image.unit;
}

function drawImage(chart, source, window, image, reach) {
  const { layout, factors } = source;
  const [values, width] = [floats(image, "values"), Math.ceil(source.window[3] / factors[1])];
  imageAxes(chart, layout, window);
  const [tall, wide] = [(chart.bottom - chart.top) / window[2], (chart.right - chart.left) / window[3]];
  const box = ([top, left, height, length]) => [
    chart.left + (left - window[1]) * wide,
    chart.top + (top - window[0]) * tall,
    length * wide,
    height * tall,
  ];
  const [middle, below, above, bad] = ["card", "accent", "second", "odd"].map((name) =>
    channels(color(name)),
  );
  // The least that is not zero still has a tint.
  const shades = [below, above].map((end) =>
    Array.from({ length: 128 }, (_, level) => pixel(mix(middle, end, 0.1 + (0.9 * level) / 127))),
  );
  const [blank, broken, [[top, bottom], [left, right]]] = [
    pixel(middle),
    pixel(bad),
    pixelsSeen(source, window),
  ];
  const colors = new Uint32Array((bottom - top + 1) * (right - left + 1));
  for (let row = top, at = 0; row <= bottom; row++) {
    for (const value of values.subarray(row * width + left, row * width + right + 1)) {
      const level = Math.min(127, Math.round(127 * Math.abs(value) * (image.unit / reach)));
      colors[at++] = !Number.isFinite(value) ? broken : value ? shades[+(value > 0)][level] : blank;
    }
  }
  const seen = [
    source.window[0] + top * factors[0],
    source.window[1] + left * factors[1],
    (bottom - top + 1) * factors[0],
    (right - left + 1) * factors[1],
  ];
  // A last pixel that has fewer values than the others must not be cut down to nothing.
  const place = `${window}` === `${source.window}` ? window : seen;
  chart.pixels(colors, right - left + 1, ...box(place));
  const { pen } = chart;
  const [, , height, length] = wholeOf(layout);
  const unused = height * length - product(layout.shape);
  pen.fillStyle = color("page");
  if (unused && factors[0] === 1)
    pen.fillRect(...box([height - 1, Math.ceil((length - unused) / factors[1]) * factors[1], 1, unused]));
  if (layout.noun === "filter" && product(factors) === 1) {
    for (const [sizes, gap] of [
      [layout.tile, 1],
      [layout.item, 1.5],
    ]) {
      pen.fillStyle = color(gap > 1 ? "faint" : "card");
      if (sizes[0] * tall > 4 * gap)
        for (let row = window[0]; row < window[0] + window[2]; row++)
          row % sizes[0] || pen.fillRect(chart.left, box([row, 0])[1] - gap / 2, chart.width, gap);
      if (sizes[1] * wide > 4 * gap)
        for (let at = window[1]; at < window[1] + window[3]; at++)
          at % sizes[1] || pen.fillRect(box([0, at])[0] - gap / 2, chart.top, gap, chart.height);
    }
  }
  if (product(factors) === 1 && tall >= 13 && wide >= 26)
    writeValues(chart, source, window, image, box, reach);
  Object.assign(pen, { strokeStyle: color("line"), lineWidth: 2 });
  pen.strokeRect(...box(window));
  if (view.mark) {
    const [row, column] = view.mark;
    Object.assign(pen, { strokeStyle: color("ink"), lineWidth: 1.5 });
    const [x, y, across, down] = box(column < 0 ? [row, -1 - column, ...layout.item] : [row, column, 1, 1]);
    const [moreX, moreY] = [across, down].map((size) => Math.max(0, 8 - size));
    pen.strokeRect(x - moreX / 2, y - moreY / 2, across + moreX, down + moreY);
  }
}

function imageAxes(chart, layout, [top, left, height, width]) {
  const [{ noun, item, tile }, across] = [layout, itemsAcross(layout)];
  const range = (first, length, size) => [first / size - 0.5, (first + length) / size - 0.5];
  // Filters lie side by side, so a line's label is the first that is seen of it.
  const [first, last] = [left, left + width - 1].map((at) =>
    noun === "filter" ? Math.floor(at / item[1]) : 0,
  );
  const y = {
    range: range(top, height, item[0]).reverse(),
    whole: true,
    label: (line) => String(line * across + first),
  };
  const x = {
    range: range(left - first * item[1], width, tile[1]),
    whole: true,
    label: (at) => (noun === "value" ? `+${at}` : String(at)),
  };
  if (last > first)
    Object.assign(x, { range: range(left - first * item[1], width, item[1]), label: (at) => `+${at}` });
  chart.axes(x, y, { grid: false, margin: 14 });
}

function writeValues({ pen }, source, [top, left, height, width], image, box, reach) {
  Object.assign(pen, { textAlign: "center", font: "10px system-ui, sans-serif" });
  for (let row = top; row < top + height; row++) {
    for (let column = left; column < left + width; column++) {
      if (flatAt(source.layout, row, column) >= product(source.layout.shape)) continue;
      const [x, y, wide, tall] = box([row, column, 1, 1]);
      const at = (row - source.window[0]) * source.window[3] + column - source.window[1];
      const value = floats(image, "values")[at] * image.unit;
      const shorter = [4, 3, 2, 1].flatMap((digits) => [
        number(value, digits),
        value.toExponential(digits - 1),
      ]);
      const options = [valueText(image, at), ...(/^-?\d+$/.test(image.texts[at]) ? [] : shorter)];
      const text = options.find((one) => !one.startsWith("≈") && pen.measureText(one).width < wide - 3);
      pen.fillStyle = color(Math.abs(value) <= 0.65 * reach ? "ink" : "card");
      if (text) pen.fillText(text, x + wide / 2, y + tall / 2);
    }
  }
}
