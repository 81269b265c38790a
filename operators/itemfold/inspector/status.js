// Says in the header whether the page is up to date.

import { get, getOnce, pause, Problem } from "./api.js";
import { badge, fill } from "./dom.js";

const CHECK_MS = 1500;
const NO_ANSWER = "The cache does not answer.";
const [state, banner] = [document.querySelector("#state"), document.querySelector("#stale")];
let [troubles, shown, staleSince] = [{}, null, null];

// The latest answer of /v1/status.
export const server = { source: null, operator: null, stale: null, unreadable: [] };

function draw() {
  const why = troubles.status ?? server.stale ?? troubles.view;
  const word = why ? "stale" : { files: "files", kafka: server.operator === "running" ? "live" : "connected" }[server.source];
  if (shown === (shown = `${word} ${why}`)) return;
  staleSince = why ? (staleSince ?? new Date()) : null;
  fill(state, badge(word, word === "files" ? "from files" : word));
  state.title = word === "connected" ? "The cache is up to date with Kafka. Whether the operator runs is not known." : "";
  banner.hidden = !why;
  fill(banner, why && `Stale since ${staleSince.toLocaleTimeString()}. ${why} This page catches up by itself.`);
}

function note(kind, error) {
  const isExpected = server.source === "files" && error?.code === "cache_behind";
  troubles[kind] = !error || isExpected ? null : error instanceof Problem && error.code ? `The cache says: ${error.message}.` : NO_ANSWER;
  draw();
}

// Gets what a view shows. While that fails, the page is stale.
export function load(path, signal, onTrouble = () => {}) {
  function onOutcome(error) {
    note("view", error);
    if (error) onTrouble(error);
  }
  return get(path, signal, onOutcome, () => !troubles.status);
}

export function forgetStatus() {
  troubles = {};
  Object.assign(server, { source: null, operator: null, stale: null, unreadable: [] });
  draw();
}

// Returns after the first answer, and goes on asking.
export async function watchStatus(signal) {
  async function check() {
    try {
      Object.assign(server, await getOnce("v1/status", signal));
      note("status", null);
    } catch (error) {
      if (signal.aborted || error.status === 401) throw error;
      note("status", error);
    }
  }
  note("view", null);
  if (!server.source) await check();
  (async () => {
    for (;;) await pause(CHECK_MS, signal).then(check);
  })();
}
