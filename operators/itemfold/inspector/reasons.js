// Each reason in plain words, and what to do about it.

import { badge, h } from "./dom.js";
import { server } from "./status.js";

const RESTATE = "Have the harness send its own log as harness/historyReplaced.";
const BACKFILL = "Publish the thread's rollout into this session: itemfold publish --thread THREAD=SESSION ~/.codex";
const WAIT = "Ask again in a moment.";

const GAPS = {
  missing_raw_items: ["A turn's items came neither as raw events nor from a rollout.", BACKFILL],
  out_of_order: ["Missing items came late, so they are not where the model saw them.", RESTATE],
  dead_letter: ["A record that changes the history was rejected.", `See why with itemfold dead-letters. ${RESTATE}`],
  revert_without_request: ["Turns were reverted, but the request that says which was not captured.", RESTATE],
  unknown_cut: ["Turns were taken back, and where the cut falls is not known.", RESTATE],
  unknown_fork_point: ["It is a branch, and what it began with is not known.", RESTATE],
  injection_not_echoed: ["An item was injected during a turn, and the server never showed where it went.", RESTATE],
  input_gap: ["The operator was told to go on past input that it never read.", RESTATE],
  records_missing: ["Some of its records never reached the operator.", `Run itemfold tap --drain where it was captured. If that sends nothing: ${RESTATE}`],
  limit_reached: ["More calls or requests were open at once than itemfold keeps track of.", RESTATE],
  misplaced_item: ["Several servers wrote this conversation, and an item is not where its model saw it.", RESTATE],
  unknown_beginning: ["The session has only the later part of a thread, or nothing shows what a sub-agent began with.", BACKFILL],
  sequence_gap: ["This cache missed some of its events.", `Ask a cache that has run for longer. ${RESTATE}`],
  missing_mapping: ["An item's original id has not reached the cache.", WAIT],
  events_lost: ["Events left the topic before the cache read them, and some may be this session's.", "The session's next event will tell."],
  overlapping_epochs: ["It began again without closing, so this is only its latest part.", `Check that all publishers partition by murmur2. ${RESTATE}`],
  diverged_after_close: ["It went on after a close, from a copy that lacks the end of its past.", RESTATE],
  continued_out_of_scope: ["It went on after a close, without a label that this token needs.", "Give the session that label again."],
  cache_behind: ["The cache has not caught up with Kafka.", WAIT],
  turn_not_arrived: ["The turn that was waited for has not arrived.", WAIT],
  compaction_not_captured: ["The result of its last compaction is not known, so all of it is shown.", BACKFILL],
  missing_blob: ["A long string is not in the blob store.", "Give the cache the same --blobs as the tap."],
};

const REPAIRS = {
  unanswered_call: ["A call had no output, so it was given one that says it was aborted.", "If the call may have had an effect, check before the agent tries again."],
  unanswerable_call: ["A call with no output was left out, since none can be made up for its type."],
  orphan_output: ["An output with no call before it was left out."],
  stranded_reasoning: ["Reasoning that nothing followed was left out."],
  refused_item_id: ["An id that the API would refuse was removed."],
  refused_reasoning_id: ["Reasoning under an id that the API would refuse was left out."],
  repeated_item_id: ["Two items had one id, so the later has none."],
  repeated_reasoning_id: ["Reasoning that repeats an earlier id was left out."],
  long_call_id: ["A call id was too long, so the public id stands in for it."],
  empty_call_id: ["A call id was empty, so the public id stands in for it."],
  ambiguous_call_id: ["A reused call id would pair an output with the wrong call, so the public id stands in for it."],
};

// On files there is no Kafka, no harness and no cache to ask.
const ALL_ROLLOUTS = "Open the whole Codex home that has this thread, so that all its rollouts are read: itemfold inspect ~/.codex";
const ON_FILES = new Map([
  ["dead_letter", "Mend that line, or take the file again from where it was written. itemfold fold says what is wrong with it."],
  ["missing_blob", "Give itemfold inspect the same --blobs as the tap."],
  ["missing_mapping", "Keep identities.jsonl beside items.jsonl, or run itemfold fold again."],
  ["sequence_gap", "Lines are missing from the output of itemfold fold. Run it again."],
  ["cache_behind", WAIT],
]);

export function explain(name) {
  const isRepair = Object.hasOwn(REPAIRS, name);
  const [what, advice] = (isRepair ? REPAIRS : GAPS)[name] ?? ["A later itemfold gave this reason.", "Upgrade the cache."];
  return { isRepair, what, advice: server.source === "files" && !isRepair ? (ON_FILES.get(name) ?? ALL_ROLLOUTS) : advice };
}

export function gapNote({ reason, file, line }) {
  const { what, advice } = explain(reason);
  const where = file && h("p", null, "In ", h("code", null, line ? `${file}:${line}` : file));
  return h("div.warning.bad.gap", { tabindex: -1 }, h("p", null, badge("incomplete", "gap"), " ", what, " ", h("code.muted", null, reason)), where, h("p.muted", null, advice));
}

export function repairNote(name) {
  const { what, advice } = explain(name);
  return h("p.asked", null, badge("repaired"), " In the history: ", what, " ", advice);
}
