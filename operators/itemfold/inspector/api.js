// The cache's routes. The token stays in this tab, and travels only in a header.
// No request stays open, so any number of tabs share the browser's few connections.

const TOKEN = "itemfold-token";
const TIMEOUT_MS = 6000;
const HIDDEN_MS = 3000;
const REST_FACTOR = 3;
let answeringMs = 0;

export class Problem extends Error {
  constructor(response, body) {
    super(body.detail ?? `the server answered ${response.status}`);
    this.status = response.status;
    this.code = body.error;
    this.isExpired = /expired/.test(response.headers.get("WWW-Authenticate"));
  }
}

export const hasToken = () => sessionStorage.getItem(TOKEN) !== null;
export const setToken = (token) => sessionStorage.setItem(TOKEN, token);
export const forgetToken = () => sessionStorage.removeItem(TOKEN);

export function sessionPath(session, route, query) {
  const given = new URLSearchParams(Object.entries(query).filter(([, value]) => value));
  return `v1/sessions/${encodeURIComponent(session)}/${route}?${given}`;
}

export async function getOnce(path, signal, timeout = TIMEOUT_MS) {
  const headers = hasToken() ? { Authorization: `Bearer ${sessionStorage.getItem(TOKEN)}` } : {};
  const response = await fetch(path, { headers, signal: AbortSignal.any([signal, AbortSignal.timeout(timeout)]), cache: "no-store" });
  if (!response.ok) throw new Problem(response, await response.json().catch(() => ({})));
  return response.json();
}

// Tries until it has an answer or a refusal. After a timeout it allows more time, if other requests do get through.
export async function get(path, signal, onOutcome, isReachable) {
  for (let failures = 0, timeout = TIMEOUT_MS; ; failures++) {
    try {
      const began = performance.now();
      const answer = await getOnce(path, signal, timeout);
      answeringMs += performance.now() - began;
      signal.throwIfAborted();
      onOutcome(null);
      return answer;
    } catch (error) {
      signal.throwIfAborted();
      if (error.status < 500 && ![408, 429].includes(error.status)) throw (onOutcome(null), error);
      if (error.name === "TimeoutError") timeout = isReachable() ? Math.min(timeout * 2, 120_000) : TIMEOUT_MS;
      onOutcome(error);
    }
    await pause(Math.min(250 * 2 ** failures, 2000), signal);
  }
}

// A hidden tab waits longer, and goes on as soon as it is shown.
export async function pause(ms, signal) {
  const done = new AbortController();
  await new Promise((resolve) => {
    setTimeout(resolve, document.hidden ? Math.max(ms, HIDDEN_MS) : ms);
    document.addEventListener("visibilitychange", resolve, { signal: done.signal });
  });
  done.abort();
  signal.throwIfAborted();
}

// Repeats a step, which says how long to wait. A step whose answers were slow waits longer, to spare the server.
export async function repeat(step, signal) {
  for (;;) {
    const before = answeringMs;
    const ms = await step();
    await pause(Math.max(ms, REST_FACTOR * (answeringMs - before)), signal);
  }
}
