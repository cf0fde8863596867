// What changed from A to B, with a row a tensor.

const MOST_ROWS = 300;
const DIFF_COLUMNS = [
  { key: "name", title: "tensor", ascends: true, className: "name" },
  { key: "l2", title: "l2", hint: "the norm of B − A" },
  { key: "relative", title: "relative", hint: "that over the norm of A" },
  { key: "largest", title: "max abs", hint: "the largest change of one value" },
  { key: "changed", title: "changed", hint: "the share of its values that differ" },
].map((column) => ({ ...column, value: (row) => row[column.key] }));

function updateDifference(now) {
  const isEffective = Boolean(view.effective) && !STORED; // a report has only what is stored
  const query = { a: now.a, b: now.b, ...(isEffective && { effective: true }) };
  $("#effective").checked = isEffective;
  $("#effective").disabled = Boolean(STORED);
  const asked = need("difference", query, { version: now.amendments, delay: 300 });
  fill($("#diff-search"), view.diff ?? "");
  $("#only-changed").checked = Boolean(view.changed);
  if (!isReady("difference", asked)) return;
  const { rows, counts, a = now.a, b = now.b } = asked.answer;
  const moved = rows.filter((row) => row.fate || row.count);
  const some = counts ? `; this report lists the ${rows.length} that changed most` : "";
  say(
    "difference",
    `${frameText(now, a, now.a)} → ${frameText(now, b, now.b)}; ${grouped(counts?.moved ?? moved.length)} of ${plural(counts?.all ?? rows.length, "tensor")} changed${some}`,
  );
  if (!changed("difference", asked.answer, view.sort, view.diff, view.changed, now.tensor?.name)) return;
  const fits = matcher(view.diff);
  const found = sortedRows(
    (view.changed ? moved : rows).filter((row) => fits(row.name)),
    DIFF_COLUMNS,
    view.sort,
  );
  $("#difference thead").replaceChildren(sortingHeader(DIFF_COLUMNS, view.sort, (sort) => go({ sort })));
  $("#difference tbody").replaceChildren(
    ...found.slice(0, MOST_ROWS).map((row) => {
      const cell = (value, text, title = "") =>
        element("td", { className: typeof value === "string" ? "bad" : "", title }, text);
      const figures = row.fate
        ? [element("td", { colSpan: 4, className: "note" }, row.fate)]
        : [
            ...[row.l2, row.relative, row.largest].map((value) => cell(value, number(value, 3))),
            cell(row.changed, percent(row.changed), plural(row.count, "value")),
          ];
      const name = element("td", { className: "name", title: row.name }, element("button", {}, row.name));
      if (row.rank != null) name.append(element("span", { className: "note" }, ` rank ${row.rank}`));
      return element(
        "tr",
        { onclick: () => isEffective || showTensor(row.name), className: row.name === now.tensor?.name ? "chosen" : "" },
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
$("#effective").onchange = ({ target }) => go({ effective: target.checked ? "1" : null });
$("#only-changed").onchange = ({ target }) => go({ changed: target.checked ? "1" : null });
