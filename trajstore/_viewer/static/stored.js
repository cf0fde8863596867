// In a report: looking an answer up, or the nearest that it has.

const storedAnswers = new Map(STORED?.answers.map(([key, answer]) => [JSON.stringify(key), answer]));
const LEFT_OUT = { notice: "This report leaves that tensor out." };

function lookUp(question, query) {
  const find = (...key) => storedAnswers.get(JSON.stringify([question, ...key]));
  if (question === "table") return storedTable(query);
  if (question === "paths") return storedPaths(query.runs) ?? find(query.runs.slice(0, 1));
  if (question === "histogram" || question === "scalar") return find(query.run, query.tensor) ?? LEFT_OUT;
  if (!query.b) return find(query.run);
  const pairs = STORED.pairs.filter(({ a, b }) => a[0] === query.a[0] && b[0] === query.b[0]);
  if (!pairs.length) return { notice: "This report has no frames of these two runs side by side." };
  if (question === "difference") {
    const { a, b, difference } = nearestPair(pairs, query);
    return { ...difference, a, b };
  }
  const having = pairs.filter(({ pictures }) => pictures.some(([name]) => name === query.tensor));
  if (!having.length) return LEFT_OUT;
  const [whole, near] = nearestPair(having, query).pictures.find(([name]) => name === query.tensor)[1];
  return question === "close-up" && near?.window && contains(near.window, query.window) ? near : whole;
}

function nearestPair(pairs, { a, b }) {
  const gap = (pair) => 1e9 * Math.abs(pair.b[1] - b[1]) + Math.abs(pair.a[1] - a[1]);
  return pairs.reduce((best, one) => (gap(one) < gap(best) ? one : best));
}

function storedPaths(runs) {
  const paths = runs.length > 1 && STORED.together?.paths?.filter((one) => runs.includes(one.run));
  if (!paths || !paths.some((one) => one.run === runs[0])) return null;
  return { ...STORED.together, paths, leftOut: STORED.together.leftOut.filter((one) => runs.includes(one)) };
}

function storedTable({ metric, mode }) {
  if (!metric || !STORED.table.rows) return STORED.table;
  const rows = STORED.table.rows.map((row) => {
    const curves = storedAnswers.get(JSON.stringify(["curves", row.name]));
    const { frame, value } = (curves?.metrics && bestOf(curves, metric, mode)) ?? {};
    return { ...row, best: value, frame: curves?.labels?.[frame], step: null, epoch: null };
  });
  return { ...STORED.table, metric, mode, rows };
}

function storedFrames(run) {
  return [...new Set(STORED.pairs.filter(({ b }) => b[0] === run).map(({ b }) => b[1]))];
}

function storedTensors(run) {
  return new Set(
    STORED.pairs.filter(({ b }) => b[0] === run).flatMap(({ pictures }) => pictures.map(([name]) => name)),
  );
}
