// The tensors, as a tree of their names' parts, or as what a search finds.

const MOST_ITEMS = 300;
const tree = { opened: new Set(), buttons: new Map(), held: null };

function showTensor(name, more = {}) {
  const isKnown = name != null && current.tensors.some((one) => one.name === name);
  const isSame = !isKnown || (name === current.tensor?.name && !more.seek);
  go({ ...(isSame ? {} : { tensor: name, zoom: null, mark: null }), ...more });
  if (more.seek) $("#values").scrollIntoView({ block: "nearest" });
}

function updateTree(now) {
  fill($("#tensor-search"), view.find ?? "");
  const name = now.tensor?.name;
  const isNew = changed("chosen tensor", name);
  if (
    changed("tree", now.tensors, view.find, now.run.name) ||
    (isNew && !view.find && !tree.buttons.has(name))
  ) {
    const fits = matcher(view.find);
    const found = now.tensors.filter((one) => fits(one.name));
    const [box, top] = [$("#tree"), $("#tree").scrollTop];
    tree.buttons.clear();
    tree.held = STORED && storedTensors(now.run.name);
    box.replaceChildren(
      ...(view.find ? cut(found, name).map((one) => leaf(one, 0)) : branch(found, 0, name)),
    );
    box.scrollTop = top;
    const more = view.find && found.length > MOST_ITEMS ? `; the first ${MOST_ITEMS} are listed` : "";
    const held = tree.held && now.tensors.filter((one) => tree.held.has(one.name)).length;
    const leftOut = held !== null && held < now.tensors.length ? `; ${grouped(held)} are in this report` : "";
    $("#tree-note").textContent =
      (view.find ? `${grouped(found.length)} of ` : "") +
      plural(now.tensors.length, "tensor") +
      more +
      leftOut;
  }
  const [button, marked] = [tree.buttons.get(name), $("#tree [aria-current]")];
  if (button === marked) return;
  marked?.removeAttribute("aria-current");
  if (!button) return;
  button.ariaCurrent = "true";
  for (let folder = button.closest("details"); folder; folder = folder.parentElement.closest("details"))
    folder.open = true;
  const [own, box] = [button.getBoundingClientRect(), $("#tree").getBoundingClientRect()];
  if (own.top < box.top || own.bottom > box.bottom)
    $("#tree").scrollTop += own.top - box.top - box.height / 2;
}

const cut = (tensors, chosen) => tensors.filter((one, i) => i < MOST_ITEMS || one.name === chosen);

function leaf({ name, shape }, skipped) {
  const isLeftOut = tree.held && !tree.held.has(name);
  const button = element(
    "button",
    {
      onclick: () => showTensor(name),
      title: name + (isLeftOut ? " (not in this report)" : ""),
      className: isLeftOut ? "left-out" : "",
    },
    span("", name.slice(skipped)),
    span("note", shapeText(shape)),
  );
  tree.buttons.set(name, button);
  return button;
}

// The first `skipped` characters of all these names are the same. A folder is filled when it is opened.
function branch(tensors, skipped, chosen) {
  const groups = [
    ...Map.groupBy(tensors, ({ name }) => name.slice(skipped).match(/^.[^./]*[./](?=.)/s)?.[0] ?? Symbol()),
  ];
  const listed = groups.filter(([, own], i) => i < MOST_ITEMS || own.some((one) => one.name === chosen));
  const items = listed.map(([step, own]) => {
    if (own.length === 1) return leaf(own[0], skipped);
    let end = skipped + step.length;
    for (let next; (next = own[0].name.slice(end).match(/^.[^./]*[./](?=.)/s)?.[0]); end += next.length) {
      if (!own.every(({ name }) => name.startsWith(next, end) && name.length > end + next.length)) break;
    }
    const path = own[0].name.slice(0, end);
    const folder = element(
      "details",
      {},
      element("summary", {}, span("", path.slice(skipped, -1)), span("note", grouped(own.length))),
    );
    const fillIn = () =>
      folder.children.length > 1 || folder.append(element("div", {}, ...branch(own, end, chosen)));
    folder.open =
      tree.opened.has(path) || own.some((one) => one.name === chosen) || (!skipped && tensors.length <= 12);
    if (folder.open) fillIn();
    folder.ontoggle = () => {
      tree.opened[folder.open ? "add" : "delete"](path);
      if (folder.open) fillIn();
    };
    return folder;
  });
  return listed.length < groups.length
    ? [...items, span("note", `${grouped(groups.length - listed.length)} more; search for them`)]
    : items;
}

$("#tensor-search").oninput = ({ target }) => go({ find: target.value || null }, { gesture: true });
$("#tensor-search").onkeydown = ({ key }) => {
  if (key === "Enter") $("#tree button")?.click();
};
