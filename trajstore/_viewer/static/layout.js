// Between a tensor's indices and the matrix that it is drawn as. A window is [top, left, height, width].

const lengthOf = (axes) => product(axes.map(([size]) => size));
const wholeOf = ({ rows, columns }) => [0, 0, lengthOf(rows), lengthOf(columns)];
const itemsAcross = (layout) => lengthOf(layout.columns) / layout.item[1];
const itemCount = (layout) => product(layout.shape) / product(layout.item);

function contains([top, left, height, width], other) {
  return (
    other[0] >= top &&
    other[1] >= left &&
    other[0] + other[2] <= top + height &&
    other[1] + other[3] <= left + width
  );
}

function inside(layout, [top, left, height, width]) {
  const whole = wholeOf(layout);
  [height, width] = [clamp(Math.round(height), 1, whole[2]), clamp(Math.round(width), 1, whole[3])];
  return [
    clamp(Math.round(top), 0, whole[2] - height),
    clamp(Math.round(left), 0, whole[3] - width),
    height,
    width,
  ];
}

const around = (layout, [row, column], height, width) =>
  inside(layout, [row - (height >> 1), column - (width >> 1), height, width]);

// Its place in the flattened tensor. The last row of a wrapped vector goes beyond the end.
function flatAt({ rows, columns }, row, column) {
  let flat = 0;
  for (let [place, axes] of [
    [row, rows],
    [column, columns],
  ]) {
    for (const [size, stride] of axes.toReversed()) {
      flat += (place % size) * stride;
      place = Math.floor(place / size);
    }
  }
  return flat;
}

function placeOf({ rows, columns }, flat) {
  return [rows, columns].map((axes) =>
    axes.reduce((place, [size, stride]) => place * size + (Math.floor(flat / stride) % size), 0),
  );
}

const indexAt = (shape, flat) =>
  shape.map((size, axis) => Math.floor(flat / product(shape.slice(axis + 1))) % size);
const indexText = (layout, row, column) =>
  `[${indexAt(layout.shape, flatAt(layout, row, column)).join(", ")}]`;

function itemWindow(layout, number) {
  const across = itemsAcross(layout);
  return [Math.floor(number / across) * layout.item[0], (number % across) * layout.item[1], ...layout.item];
}

function itemText(layout, number) {
  const { noun, shape, item } = layout;
  if (noun === "filter") return `filter ${number}`;
  const index = indexAt(shape, number * item[1]);
  const leading =
    noun === "row"
      ? index.slice(
          0,
          shape.findLastIndex((size) => size > 1),
        )
      : index;
  return noun === "row" && leading.length === 1
    ? `row ${number}`
    : `[${[...leading, ...(noun === "row" ? [":"] : [])].join(", ")}]`;
}

function layoutText({ noun, shape, axis }) {
  if (noun === "filter") return `a strip for each filter (axis ${axis}), with a tile for each channel`;
  return noun === "value" ? "wrapped into rows" : shape.length > 2 ? "the last axis runs across" : "";
}
