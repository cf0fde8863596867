// Elements, and numbers as words. What comes from an archive is only ever set as text.

const $ = (selector) => document.querySelector(selector);
const clamp = (x, low, high) => Math.max(low, Math.min(high, x));
const grouped = (count) => count.toLocaleString("en-US");
const plural = (count, noun) => `${grouped(count)} ${noun}${count === 1 ? "" : "s"}`;
const product = (sizes) => sizes.reduce((a, b) => a * b, 1);
const shapeText = (shape) => shape.join(" × ") || "scalar";

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter((child) => child != null));
  return made;
}

const span = (className, ...children) => element("span", { className }, ...children);

function number(x, digits = 4) {
  if (typeof x !== "number") return x ?? "–";
  if (!Number.isFinite(x)) return Number.isNaN(x) ? "nan" : x > 0 ? "inf" : "-inf";
  const size = Math.abs(x);
  if (Number.isSafeInteger(x) && size < 1e12) return String(x);
  if (size >= 1e9 || size < 1e-4) return Number(x.toPrecision(digits)).toExponential();
  return size >= 10 ** digits ? x.toFixed(0) : String(Number(x.toPrecision(digits)));
}

// The fewest digits that tell it from its neighbours.
function float32Text(x) {
  let digits = 1;
  while (digits < 9 && Math.fround(Number(x.toPrecision(digits))) !== x) digits++;
  return number(x, digits);
}

// "0%" must mean none, and "100%" all.
function percent(share) {
  if (share === 0 || share === 1) return `${100 * share}%`;
  return share < 0.001 ? "<0.1%" : share > 0.999 ? ">99.9%" : `${(100 * share).toFixed(1)}%`;
}

// Each word must be in the name, and * stands for anything.
function matcher(typed = "") {
  const words = typed
    .toLowerCase()
    .split(/\s+/)
    .map((word) => word.split("*"));
  return (name) => {
    const lower = name.toLowerCase();
    return words.every(
      (parts) =>
        parts.reduce((at, part) => {
          const found = at < 0 ? -1 : lower.indexOf(part, at);
          return found < 0 ? -1 : found + part.length;
        }, 0) >= 0,
    );
  };
}

function say(panel, text, tone = "") {
  const note = $(`#${panel} h2 .note`);
  if (note.textContent !== text) note.textContent = text;
  note.className = `note ${tone}`;
}

function fill(input, value) {
  if (document.activeElement === input || input.value === value) return;
  input.value = value;
  input.setCustomValidity("");
}

// Makes a parent's children like the new ones, but keeps the old elements wherever they fit: a click
// or the focus would be lost with them. A child with a `key` is matched by it, and any other by its place.
function patchChildren(parent, children) {
  const [old, focused] = [[...parent.childNodes], document.activeElement];
  const keyed = new Map(old.map((one, at) => [one.key ?? at, one]));
  const kept = children.map((fresh, at) => {
    const own = keyed.get(fresh.key ?? at);
    if (own?.nodeName !== fresh.nodeName) return fresh;
    if (own.nodeType === Node.TEXT_NODE)
      return Object.assign(own, own.data === fresh.data ? {} : { data: fresh.data });
    for (const name of own.getAttributeNames()) if (!fresh.hasAttribute(name)) own.removeAttribute(name);
    for (const { name, value } of fresh.attributes)
      if (name === "style") own.style.cssText = fresh.style.cssText;
      else if (own.getAttribute(name) !== value) own.setAttribute(name, value);
    for (const name of ["onclick", "onchange", "checked"]) if (name in fresh) own[name] = fresh[name];
    patchChildren(own, [...fresh.childNodes]);
    return own;
  });
  const staying = new Set(kept);
  for (const one of old) if (!staying.has(one)) one.remove();
  let next = parent.firstChild;
  for (const one of kept)
    if (one === next) next = next.nextSibling;
    else parent.insertBefore(one, next);
  if (focused?.isConnected && document.activeElement !== focused) focused.focus({ preventScroll: true });
}

// Names of more than `most` characters lose the steps that most names share, never a number or one that
// tells two apart.
function shortNames(names, most, separators = "./") {
  if (names.length < 2 || names.every((name) => name.length <= most)) return names;
  let steps = names.map((name) => name.split(new RegExp(`(?<=[${separators}])`)));
  const [counts, word] = [new Map(), (step) => (separators.includes(step.at(-1)) ? step.slice(0, -1) : step)];
  for (const own of steps)
    for (const one of new Set(own.map(word))) counts.set(one, (counts.get(one) ?? 0) + 1);
  const joined = (all) => all.map((own) => word(own.join("")));
  for (const [shared, count] of [...counts].sort((a, b) => b[1] - a[1])) {
    if (count <= 0.7 * names.length || joined(steps).every((name) => name.length <= most)) break;
    const fewer = steps.map((own) => own.filter((step) => word(step) !== shared));
    const found = new Set(joined(fewer));
    if (!/\d/.test(shared) && found.size === names.length && !found.has("")) steps = fewer;
  }
  return joined(steps);
}

// Whether any of the values is another than at the last call with this key.
const seen = new Map();

function changed(key, ...values) {
  const old = seen.get(key);
  seen.set(key, values);
  return !old || old.length !== values.length || values.some((value, i) => !Object.is(value, old[i]));
}

const unpacked = new WeakMap();

function floats(owner, key) {
  if (!unpacked.has(owner)) {
    const text = atob(typeof owner[key] === "number" ? STORED.images[owner[key]] : owner[key]);
    const bytes = new Uint8Array(text.length);
    for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
    unpacked.set(owner, new Float32Array(bytes.buffer));
  }
  return unpacked.get(owner);
}

// The position of the value that is nearest to x, among values that ascend.
function nearest(values, x) {
  let [low, high] = [0, values.length - 1];
  while (high - low > 1) {
    const middle = (low + high) >> 1;
    if (values[middle] < x) low = middle;
    else high = middle;
  }
  return Math.abs(values[high] - x) < Math.abs(values[low] - x) ? high : low;
}

// `order` is a column's key, with "-" before it for the largest first. What is not finite is largest.
function sortedRows(rows, columns, order) {
  const sign = order?.[0] === "-" ? -1 : 1;
  const column = columns.find((one) => one.key === order?.slice(+(sign < 0)));
  if (!column) return rows;
  const collator = new Intl.Collator("en", { numeric: true });
  const rank = (value) => (/^-?(nan|inf)$/.test(value) ? Infinity : value === "" ? NaN : Number(value));
  return rows.toSorted((a, b) => {
    const [x, y] = [column.value(a), column.value(b)];
    if (x == null || y == null) return (x == null) - (y == null);
    const [p, q] = [rank(x), rank(y)];
    return sign * (Number.isNaN(p) || Number.isNaN(q) ? collator.compare(x, y) : (p > q) - (p < q));
  });
}

function sortingHeader(columns, order, onSort) {
  return element(
    "tr",
    {},
    ...columns.map(({ key, title, className = "", ascends, hint = "" }) => {
      const way = order === key ? "ascending" : order === `-${key}` ? "descending" : "none";
      const [first, second] = ascends ? [key, `-${key}`] : [`-${key}`, key];
      const onclick = () => onSort(order === first ? second : order === second ? null : first);
      return element("th", { className, ariaSort: way }, element("button", { onclick, title: hint }, title));
    }),
  );
}
