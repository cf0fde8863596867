// A window of a tensor, a pixel a value: blue below zero, orange above, red where it is not finite.
"use strict";

function decode(answer) {
  if (answer.values === undefined) return answer;
  const text = atob(answer.values);
  const bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  return summarized({ ...answer, values: new Float32Array(bytes.buffer) });
}

function summarized(picture) {
  const { values } = picture;
  let [low, high, squares, odd] = [Infinity, -Infinity, 0, 0];
  for (let i = 0; i < values.length; i++) {
    const value = values[i];
    if (!Number.isFinite(value)) {
      odd++;
      continue;
    }
    if (value < low) low = value;
    if (value > high) high = value;
    squares += value * value;
  }
  const rms = Math.sqrt(squares / (values.length - odd || 1));
  // A few outliers must not wash out the rest.
  return { ...picture, low, high, rms, odd, reach: Math.min(Math.max(-low, high, 0), 3 * rms) };
}

function subtracted(a, b) {
  if (!a.values || !b.values || `${a.shape}` !== `${b.shape}`) return { notice: "Nothing to compare." };
  const values = new Float32Array(b.values.length);
  for (let i = 0; i < values.length; i++) values[i] = Object.is(a.values[i], b.values[i]) ? 0 : b.values[i] - a.values[i];
  return summarized({ ...b, values });
}

function palette() {
  const parts = (name) => [1, 3, 5].map((at) => parseInt(color(name).slice(at, at + 2), 16));
  const [middle, below, above] = ["card", "accent", "second"].map(parts);
  const bytes = new Uint8Array(4 * 256).fill(255);
  for (let level = 0; level < 255; level++) {
    const share = level / 127 - 1;
    bytes.set(middle.map((one, i) => one + Math.abs(share) * ((share < 0 ? below : above)[i] - one)), 4 * level);
  }
  bytes.set(parts("bad"), 4 * 255);
  return new Uint32Array(bytes.buffer);
}

function drawImage(figure, caption, picture, reach) {
  const [title, canvas, note] = figure.children;
  const { values, width, rows } = picture;
  title.textContent = caption;
  note.classList.toggle("bad", Boolean(picture.error || picture.odd));
  if (!values?.length) {
    canvas.width = 1;
    canvas.onmousemove = null;
    note.textContent = picture.error ?? picture.notice ?? (values ? "It is empty." : "This frame has no such tensor.");
    return;
  }
  Object.assign(canvas, { width, height: rows });
  canvas.style.imageRendering = width < 450 && rows < 450 ? "pixelated" : "auto";
  const image = new ImageData(width, rows);
  const [pixels, colors, scale] = [new Uint32Array(image.data.buffer), palette(), 127 / (reach || 1)];
  for (let i = 0; i < values.length; i++) {
    const level = Math.round(Math.max(-127, Math.min(127, values[i] * scale))) + 127;
    pixels[i] = colors[Number.isFinite(values[i]) ? level : 255];
  }
  canvas.getContext("2d").putImageData(image, 0, 0);
  const facts = picture.odd ? [`${picture.odd.toLocaleString()} not finite`] : [];
  if (picture.odd < values.length) facts.push(`${number(picture.low)} to ${number(picture.high)}`, `RMS ${number(picture.rms)}`);
  note.textContent = facts.join(" · ");
  canvas.onmousemove = ({ offsetX, offsetY }) => {
    const [row, column] = [Math.floor((offsetY / canvas.clientHeight) * rows), Math.floor((offsetX / canvas.clientWidth) * width)];
    canvas.title = `row ${picture.first + row}, column ${column}: ${number(values[row * width + column])}`;
  };
}
