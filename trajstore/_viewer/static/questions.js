// Asking the server. Each panel says what it needs, and is drawn again when that has come.

const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
const token = new URLSearchParams(location.search).get("token");
const slots = new Map();
const asking = { round: 0, running: false, edition: null, painted: 0 };

async function ask(question, query) {
  try {
    const response = await fetch(`api/${question}?${new URLSearchParams({ token, q: JSON.stringify(query) })}`);
    if (response.status >= 500) return { error: "The viewer failed; its terminal says why." };
    return await response.json();
  } catch {
    return { error: "The viewer has stopped. Run `trajstore view`, and open its new address.", stopped: true };
  }
}

// A new `query` replaces the old one at once. A new `version` waits until that is answered, or a
// growing run would starve it. Until then the last answer stays, with `isCurrent` false for a new query.
function need(
  question,
  query,
  { slot = question, version = "", delay = 0, rest = 0, lead = 0, share = 1 } = {},
) {
  if (!slots.has(slot)) slots.set(slot, {});
  const own = slots.get(slot);
  const topic = JSON.stringify([question, query]);
  const start = (wait) =>
    Object.assign(own, {
      question,
      topic,
      version,
      share,
      pending: true,
      progress: 0,
      spent: -lead,
      after: performance.now() + wait,
      query: { ...query, edition: asking.edition, version },
    });
  own.round = asking.round;
  if (STORED) {
    if (own.topic !== topic) Object.assign(own, { topic, answered: topic, answer: lookUp(question, query) });
  } else if (own.topic !== topic) start(own.topic ? delay : 0);
  else if (!own.pending && own.version !== version) start(rest);
  const isCurrent = own.answered === topic;
  // Greying a panel is slow, and would flicker at each step.
  if (isCurrent) own.behind = null;
  else if (!own.behind) {
    const behind = (own.behind = { isLate: false });
    pause(250).then(() => own.behind === behind && Object.assign(behind, { isLate: true }) && update());
  }
  const problem = own.answer?.error ?? own.answer?.notice;
  return {
    answer: problem ? undefined : own.answer,
    isCurrent,
    problem: isCurrent ? problem : undefined,
    failed: isCurrent && Boolean(own.answer.error),
    progress: own.progress,
    isLate: Boolean(own.behind?.isLate),
  };
}

const waiting = () => [...slots.values()].filter((one) => one.pending && one.round === asking.round);

// The server works in short turns. What has had the least of them goes next, so quick answers come first.
async function takeTurns() {
  if (asking.running) return;
  asking.running = true;
  try {
    while (waiting().length) {
      const ready = waiting().filter((one) => one.after <= performance.now());
      if (!ready.length) {
        await pause(15);
        continue;
      }
      const own = ready.reduce((a, b) => (b.spent < a.spent ? b : a));
      const [{ topic, query }, start] = [own, performance.now()];
      const answer = await ask(own.question, query);
      const isWanted = own.query === query;
      if (isWanted) own.spent += (performance.now() - start) / own.share;
      if (!("progress" in answer))
        Object.assign(own, { answer, answered: topic }, isWanted && { pending: false });
      else if (isWanted) own.progress = answer.progress;
      if (answer.stopped) Object.assign(own, { pending: true, after: performance.now() + 2000 });
      // Painting the page for each turn would take a core from the server.
      if ("progress" in answer && performance.now() < asking.painted + 300) continue;
      asking.painted = performance.now();
      update();
      await null;
    }
  } finally {
    asking.running = false;
  }
}

// Says how far a panel is, and greys it meanwhile. True once it has what it asked for.
function isReady(panel, { answer, isCurrent, isLate, problem, failed, progress }) {
  $(`#${panel}`).classList.toggle("stale", isLate);
  $(`#${panel}`).classList.toggle("blank", !answer);
  if (problem) say(panel, problem, failed ? "bad" : "");
  else if (!isCurrent && (progress || !answer)) say(panel, `working… ${Math.round(100 * progress)}%`);
  return isCurrent && Boolean(answer);
}
