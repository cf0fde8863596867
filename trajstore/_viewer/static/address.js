// All that is chosen, kept in the address so that a link, a reload and Back show the same.

const LISTS = ["show", "zoom", "mark", "x", "y"];
let view = readAddress();
let lastStep = { keys: "", time: -Infinity, timer: 0, written: -Infinity };

function readAddress() {
  const found = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  for (const key of LISTS) {
    const text = found[key];
    delete found[key];
    try {
      const list = JSON.parse(`[${text}]`);
      const length = { show: list.length, zoom: 4 }[key] ?? 2;
      const fits =
        { show: (one) => typeof one === "string", x: Number.isFinite, y: Number.isFinite }[key] ??
        Number.isSafeInteger;
      if (list.length === length && list.every(fits)) found[key] = list;
    } catch {
      // It is absent, or was cut short.
    }
  }
  return found;
}

function address() {
  const pairs = Object.entries(view).map(([key, value]) => [
    key,
    LISTS.includes(key) ? JSON.stringify(value).slice(1, -1) : value,
  ]);
  return `#${String(new URLSearchParams(pairs)).replace(/%2C/g, ",").replace(/%2F/g, "/")}`;
}

// null removes a choice. The steps of one gesture, such as a drag or typing, are one step for Back.
function go(changes, { gesture = false, replace = false } = {}) {
  const [before, keys, time] = [address(), Object.keys(changes).join(), performance.now()];
  const next = Object.fromEntries(
    Object.entries({ ...view, ...changes }).filter(([, value]) => value != null),
  );
  const isNew = !replace && !(gesture && keys === lastStep.keys && time - lastStep.time < 800);
  if (isNew && lastStep.timer) writeAddress();
  view = next;
  if (address() === before) return;
  if (isNew) history.pushState(null, "", address());
  // Browsers refuse a page that changes its address too often.
  else if (time - lastStep.written > 100) writeAddress();
  else lastStep.timer ||= setTimeout(writeAddress, 100);
  if (!replace) Object.assign(lastStep, { keys: gesture ? keys : "", time });
  update();
}

function writeAddress() {
  clearTimeout(lastStep.timer);
  Object.assign(lastStep, { timer: 0, written: performance.now() });
  history.replaceState(null, "", address());
}

onpopstate = () => {
  clearTimeout(lastStep.timer);
  Object.assign(lastStep, { keys: "", timer: 0 });
  view = readAddress();
  if (document.activeElement?.matches("input")) document.activeElement.blur();
  update();
};
