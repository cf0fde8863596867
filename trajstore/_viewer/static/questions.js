// Asking the server or, in a report, looking the answer up.
"use strict";

const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

function lookUp(question, query) {
  if (["overview", "survey", "path"].includes(question)) return STORED[question];
  const nearest = (at) => {
    const gaps = STORED.frames.map((one) => Math.abs(one - at));
    return gaps.indexOf(Math.min(...gaps));
  };
  if (question === "difference") {
    if (query.a) return { notice: "A report has this table only from the first frame." };
    return { ...STORED.difference[nearest(query.b)], b: STORED.frames[nearest(query.b)] };
  }
  const tensor = STORED.tensors.indexOf(query.tensor);
  if (tensor < 0) return { notice: "This report leaves that tensor out." };
  return question === "values" ? STORED.values[nearest(query.frame)][tensor] : STORED.histogram[tensor];
}

async function ask(question, query) {
  if (STORED) return lookUp(question, query);
  try {
    const response = await fetch(`api/${question}?q=${encodeURIComponent(JSON.stringify(query))}`);
    if (response.status >= 500) return { error: "The viewer failed; its terminal says why." };
    return await response.json();
  } catch {
    return { error: "The viewer has stopped. Run `trajstore view` again." };
  }
}

// Slow answers take turns on the server, and stand back while the slider is waiting for one.
const slow = { wanted: new Map(), running: false, urgent: 0 };

function askSlowly(question, query, onProgress, onAnswer, delay = 0) {
  slow.wanted.set(question, { query, onProgress, onAnswer, after: performance.now() + delay });
  if (!slow.running) takeTurns();
}

async function takeTurns() {
  slow.running = true;
  try {
    while (slow.wanted.size) {
      let asked = false;
      for (const [question, job] of [...slow.wanted]) {
        if (slow.urgent || performance.now() < job.after) continue;
        const answer = await ask(question, job.query);
        asked = true;
        if (slow.wanted.get(question) !== job) continue;
        if ("progress" in answer) {
          job.onProgress(answer.progress);
        } else {
          while (slow.urgent) await pause(20);
          if (slow.wanted.get(question) === job && slow.wanted.delete(question)) job.onAnswer(answer);
        }
      }
      if (!asked) await pause(20);
    }
  } finally {
    slow.running = false;
  }
}
