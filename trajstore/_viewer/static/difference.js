// What changed from A to B, with a row a tensor.

const MOST_ROWS = 300;
const notMerged = new Set(); // the runs whose effective weights cannot be had
const DIFF_COLUMNS = [
  { key: "name", title: "tensor", ascends: true, className: "name" },
  { key: "l2", title: "l2", hint: "the norm of B − A" },
  { key: "relative", title: "relative", hint: "that over the norm of A" },
  { key: "largest", title: "max abs", hint: "the largest change of one value" },
  { key: "changed", title: "changed", hint: "the share of its values that differ" },
].map((column) => ({ ...column, value: (row) => row[column.key] }));

function updateDifference(now) {
  // An adapter's two factors say little by themselves. A report has only what is stored.
  const hasAdapters = now.tensors.some((one) => /\.lora_[AB]\./.test(one.name));
  const isTicked = (key, usual) => (view[key] === undefined ? usual : view[key] !== "0");
  const isEffective = !STORED && isTicked("effective", hasAdapters && !notMerged.has(now.run.name));
  const onlyChanged = isTicked("changed", hasAdapters);
  const query = { a: now.a, b: now.b, ...(isEffective && { effective: true }) };
  $("#effective").checked = isEffective;
  $("#effective").disabled = Boolean(STORED);
  const asked = need("difference", query, { version: now.amendments, delay: 300 });
  if (asked.failed && isEffective && view.effective === undefined) {
    notMerged.add(now.run.name);
    return update();
  }
  fill($("#diff-search"), view.diff ?? "");
  $("#only-changed").checked = onlyChanged;
  if (!isReady("difference", asked)) return;
  const { rows, counts, a = now.a, b = now.b } = asked.answer;
  const moved = rows.filter((row) => row.fate || row.count);
  const some = counts ? `; this report lists the ${rows.length} that changed most` : "";
  say(
    "difference",
    `${frameText(now, a, now.a)} → ${frameText(now, b, now.b)}; ${grouped(counts?.moved ?? moved.length)} of ${plural(counts?.all ?? rows.length, "tensor")} changed${some}`,
  );
  if (!changed("difference", asked.answer, view.sort, view.diff, onlyChanged, now.tensor?.name)) return;
  const fits = matcher(view.diff);
  const found = sortedRows(
    (onlyChanged ? moved : rows).filter((row) => fits(row.name)),
    DIFF_COLUMNS,
    view.sort,
  );
  const listed = found.slice(0, MOST_ROWS);
  const names = shortNames(
    listed.map((row) => row.name),
    40,
  );
  patchChildren($("#difference thead"), [sortingHeader(DIFF_COLUMNS, view.sort, (sort) => go({ sort }))]);
  patchChildren(
    $("#difference tbody"),
    listed.map((row, at) => {
      const cell = (value, text, title = "") =>
        element("td", { className: typeof value === "string" ? "bad" : "", title }, text);
      const figures = row.fate
        ? [element("td", { colSpan: 4, className: "note" }, row.fate)]
        : [
            cell(row.l2, number(row.l2, 3)),
            row.fromZero ? cell(0, "from 0") : cell(row.relative, number(row.relative, 3)),
            cell(row.largest, number(row.largest, 3)),
            cell(row.changed, percent(row.changed), plural(row.count, "value")),
          ];
      const name = element("td", { className: "name", title: row.name }, element("button", {}, names[at]));
      if (row.rank != null) name.append(element("span", { className: "note" }, ` rank ${row.rank}`));
      return element(
        "tr",
        {
          key: row.name,
          onclick: () => isEffective || showTensor(row.name),
          className: row.name === now.tensor?.name ? "chosen" : "",
        },
        name,
        ...figures,
      );
    }),
  );
  $("#difference p").textContent =
    found.length > MOST_ROWS
      ? `The first ${MOST_ROWS} of ${grouped(found.length)}; sort or filter for the others.`
      : "";
}

$("#diff-search").oninput = ({ target }) => go({ diff: target.value || null }, { gesture: true });
$("#effective").onchange = ({ target }) => go({ effective: target.checked ? "1" : "0" });
$("#only-changed").onchange = ({ target }) => go({ changed: target.checked ? "1" : "0" });
