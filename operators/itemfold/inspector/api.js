// The cache's routes. The token stays in this tab, and travels only in a header.

import { chosenEpoch } from "./dom.js";

const TOKEN = "itemfold-token";
const SILENCE_MS = 40_000;

export class Problem extends Error {
  constructor(status, body) {
    super(body.detail ?? `the server answered ${status}`);
    this.status = status;
    this.code = body.error;
  }
}

export const hasToken = () => sessionStorage.getItem(TOKEN) !== null;
export const setToken = (token) => sessionStorage.setItem(TOKEN, token);

export function sessionPath(session, route, query = {}) {
  const given = new URLSearchParams(chosenEpoch() ? { ...query, epoch: chosenEpoch() } : query);
  return `v1/sessions/${encodeURIComponent(session)}/${route}${given.size ? `?${given}` : ""}`;
}

async function request(path, signal, headers = {}) {
  if (hasToken()) headers.Authorization = `Bearer ${sessionStorage.getItem(TOKEN)}`;
  const response = await fetch(path, { headers, signal, cache: "no-store" });
  if (!response.ok) throw new Problem(response.status, await response.json().catch(() => ({})));
  return response;
}

export const get = async (path, signal) => (await request(path, signal)).json();
export const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

// EventSource cannot send a token, so the stream is read by hand.
async function* messages(response, onData) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    onData();
    const parts = (rest + read.value).split("\n\n");
    rest = parts.pop();
    for (const part of parts) yield Object.fromEntries(part.split("\n").map((line) => line.split(/: (.*)/s, 2)));
  }
}

// Goes on through any lost connection, and returns the name of the event that ends the feed.
export async function follow(session, cursor, signal, { onEvent, onState }) {
  for (let failures = 0; ; failures++) {
    const silent = new AbortController();
    let timer;
    function expectMore() {
      clearTimeout(timer);
      timer = setTimeout(() => silent.abort(), SILENCE_MS);
    }
    try {
      expectMore();
      const either = AbortSignal.any([signal, silent.signal]);
      const response = await request(sessionPath(session, "activity"), either, { "Last-Event-ID": cursor });
      onState("live");
      failures = 0;
      for await (const message of messages(response, expectMore)) {
        if (message.event) return message.event;
        cursor = message.id ?? cursor;
        if (message.data) onEvent(JSON.parse(message.data));
      }
    } catch (error) {
      if (error.code === "unknown_session") return "closed";
      if (signal.aborted || error.status < 500) throw error;
    } finally {
      clearTimeout(timer);
    }
    onState("reconnecting");
    await pause(Math.min(300 * 2 ** failures, 10_000));
  }
}
