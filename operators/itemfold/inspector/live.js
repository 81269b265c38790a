// Bringing a transcript up to date with the feed, as cache/transcript/shown.py does with what is stored.

import { asList, asText } from "./dom.js";

const STREAMED = new Map([
  ["item/agentMessage/delta", ["text"]],
  ["item/plan/delta", ["text"]],
  ["item/commandExecution/outputDelta", ["aggregatedOutput"]],
  ["item/reasoning/summaryTextDelta", ["summary", "summaryIndex"]],
  ["item/reasoning/textDelta", ["content", "contentIndex"]],
]);
const MOST_PARTS = 1000;

function turnOf(transcript, params) {
  const id = params.turnId ?? params.turn?.id;
  // Of a turn on two timelines, the part that was left behind is interrupted.
  const parts = transcript.turns.filter((each) => each.turn_id === id);
  let turn = parts.findLast((each) => each.status !== "interrupted") ?? parts.at(-1);
  if (!turn && id) {
    const isBranch = transcript.timelines.some((branch) => branch.timeline === params.threadId);
    turn = { turn_id: id, timeline: isBranch ? params.threadId : "main", entries: [] };
    transcript.turns.push(turn);
  }
  return turn;
}

function entryOf(turn, id, type) {
  const known = turn.entries.findLast((entry) => entry.item.id === id);
  return known ?? turn.entries[turn.entries.push({ item: { id, type }, done: false, requests: [] }) - 1];
}

function grow(item, [field, indexName], params) {
  const index = params[indexName] ?? 0;
  if (!indexName) item[field] = asText(item[field]) + asText(params.delta);
  else if (index < MOST_PARTS) (item[field] = asList(item[field]))[index] = asText(item[field][index]) + asText(params.delta);
}

// Returns the turn or the entry that has changed.
export function apply(transcript, { method, params, request_id, time_ms }) {
  const turn = method.startsWith("hook/") ? null : turnOf(transcript, params);
  if (!turn) return null;
  if (method === "turn/started") return Object.assign(turn, { status: "inProgress", started_ms: time_ms });
  if (method === "turn/completed") return Object.assign(turn, { status: params.turn.status, ended_ms: time_ms });
  if (method === "turn/plan/updated") return Object.assign(turn, { plan: params.plan });
  if (method === "item/started" || method === "item/completed") {
    const entry = entryOf(turn, params.item.id, params.item.type);
    if (method === "item/completed") entry.requests.forEach((request) => (request.outcome = null));
    else if (entry.done) return null;
    return Object.assign(entry, { item: params.item, done: method === "item/completed" });
  }
  const isAsking = request_id !== null && method !== "item/tool/call";
  if (!isAsking && !STREAMED.has(method)) return null;
  const entry = entryOf(turn, params.callId ?? params.itemId, method.split("/")[1]);
  if (isAsking) entry.requests.push({ request_id, method, params, outcome: "waiting" });
  else if (!entry.done) grow(entry.item, STREAMED.get(method), params);
  return entry;
}
