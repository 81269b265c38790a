// How each of Codex's views looks. The server has decided what there is, and what state it is in.

import { asList, asText, badge, block, disclosure, duration, h, sessionLink, toneOf } from "./dom.js";
import { repairNote } from "./reasons.js";
import { diff, diffSize, markdown, terminal } from "./text.js";

const EMBEDDED_IMAGE = /^data:image\/(png|jpeg|gif|webp);base64,/;
const SUMMARY_CHARACTERS = 300;
const STEP_MARKS = new Map([["completed", "✓"], ["inProgress", "▸"], ["in_progress", "▸"], ["pending", "○"]]);
const CHANGES = new Map([["add", "added"], ["delete", "deleted"]]);

// An image from elsewhere is named, and never fetched.
function image(url) {
  if (EMBEDDED_IMAGE.test(url)) return h("img", { src: url, alt: "An image" });
  return h("p.muted", null, `An image, not loaded: ${url.slice(0, 200)}`);
}

function part(value, asWritten = terminal) {
  const embedded = value?.type === "image" && value.data && `data:${value.mimeType};base64,${value.data}`;
  const url = embedded || (value?.url ?? value?.imageUrl ?? value?.image_url ?? (value?.type === "localImage" && value.path));
  if (typeof url === "string") return image(url);
  return typeof value?.text === "string" ? value.text && asWritten(value.text) : block("pre", value);
}

const parts = (values, asWritten) => asList(values).map((value) => part(value, asWritten));
const plain = (text) => block("div.text", text);

export function plan(steps) {
  const step = (each) => {
    const mark = h(`span.step.${toneOf(each?.status)}`, { role: "img", "aria-label": asText(each?.status) }, STEP_MARKS.get(each?.status) ?? "?");
    return h("li", null, mark, asText(each?.step));
  };
  return h("ol.plan", null, asList(steps).map(step));
}

function edit({ item, diffs }, { head }) {
  const changes = asList(item.changes);
  const short = (path) => (head.folder && asText(path).startsWith(`${head.folder}/`) ? path.slice(head.folder.length + 1) : asText(path));
  function file(change, index) {
    const moved = change?.kind?.move_path && ` → ${short(change.kind.move_path)}`;
    const name = h("p.file", { title: asText(change?.path) }, h("code", null, short(change?.path), moved), badge(CHANGES.get(change?.kind?.type)));
    return [name, diff(diffs[index])];
  }
  const body = () => [changes.map(file), item.output && item.status !== "completed" && terminal(item.output), parts(item.contentItems)];
  const names = changes.map((change) => short(change?.path)).join(", ");
  return { ...did("Edit", names, body), extra: diffSize(diffs), opens: true };
}

function command(item) {
  const text = asText(item.command);
  const isCut = text.length > 80 || text.includes("\n");
  const body = () => [isCut && block("pre", text), terminal(item.aggregatedOutput)];
  return { ...did(item.source === "userShell" ? "User ran" : "Command", text, body), opens: item.source === "userShell" };
}

function call(item) {
  const name = [item.server, item.tool].filter(Boolean).map(asText).join(".");
  const given = typeof item.arguments === "string" ? item.arguments : JSON.stringify(item.arguments ?? undefined);
  const body = () => [block("pre", item.arguments), parts(item.contentItems ?? item.result?.content), block("pre.error", item.error?.message ?? item.error)];
  return did("Tool", `${name} ${given ?? ""}`, body);
}

const said = (kind, who, ...body) => ({ kind, who, body });
const did = (who, summary, body) => ({ kind: "tool", who, summary: asText(summary), body });

function describe(entry, page) {
  const { item } = entry;
  switch (item.type) {
    case "userMessage":
      return said("prompt", "User", parts(item.content, plain));
    case "goal":
      return said("prompt", "Goal", plain(item.objective));
    case "agentMessage":
      return said("answer", "Agent", markdown(item.text));
    case "plan":
      return said("answer", "Plan", markdown(item.text));
    case "todoList":
      return said("answer", "Plan", markdown(item.explanation), plan(item.plan));
    case "reasoning": {
      const summary = asList(item.summary).map(asText).join("\n\n");
      return summary ? said("reasoning", "Reasoning", markdown(summary)) : said("reasoning.bare", "Reasoning", "no summary");
    }
    case "contextCompaction":
      return said("reasoning", "Compaction", "From here on, the model sees a summary of what came before.");
    case "imageView":
      return did("Image", item.path, () => [h("p.muted", null, "The agent looked at this file."), parts(item.contentItems)]);
    case "imageGeneration":
      return said("answer", "Image", plain(item.revisedPrompt), item.result && image(`data:image/png;base64,${asText(item.result)}`));
    case "commandExecution":
      return command(item);
    case "fileChange":
      return edit(entry, page);
    case "dynamicToolCall":
    case "mcpToolCall":
      return call(item);
    case "collabAgentToolCall":
    case "subAgentActivity":
      return did("Sub-agent", [item.tool, item.prompt ?? item.agentPath].map(asText).join(" "), () => (item.contentItems ? [plain(item.prompt), parts(item.contentItems)] : block("pre", item)));
    case "webSearch":
      return did("Search", item.query, () => block("pre", item));
    default:
      return did("Other", item.type, () => block("pre", item));
  }
}

function asked({ params, outcome }) {
  const questions = asList(params.questions).map((each) => asText(each?.question ?? each)).join(" ");
  const what = asText(params.reason ?? params.message ?? questions) || "for approval";
  return h("p.asked", null, "Asked: ", what, " ", badge(outcome ?? "abandoned", outcome ?? "not answered"));
}

// `opened` holds the reader's choices, by entry. What has been watched as it ran stays open.
export function renderEntry(entry, page, opened) {
  const { id, item, status } = entry;
  const { kind, who, summary, body, extra, opens } = describe(entry, page);
  const hasExited = item.exitCode != null && (item.exitCode !== 0 || item.type === "commandExecution");
  const state = [
    extra,
    status !== "completed" && !(status === "failed" && hasExited) && badge(status),
    hasExited && badge(item.exitCode === 0 ? "quiet" : "failed", `exit ${asText(item.exitCode)}`),
    item.durationMs > 0 && h("span.muted.took", null, duration(item.durationMs)),
  ];
  if (status === "running" && item.type === "commandExecution" && !opened.has(id)) opened.set(id, true);
  const isOpen = Boolean(opened.get(id) ?? (opens || status === "failed"));
  const remember = (now) => (now !== isOpen || opened.has(id)) && opened.set(id, now);
  const content =
    kind === "tool"
      ? disclosure([h("code.clip", null, summary.slice(0, SUMMARY_CHARACTERS)), state], body, isOpen, remember)
      : [body, status === "abandoned" && h("p.muted", null, badge(status), " It was cut off before its end.")];
  const agents = entry.timelines.map((timeline) => h("a.agent", { href: sessionLink(page.session, "transcript", timeline) }, `Open ${page.nameOf(timeline)}`));
  const address = sessionLink(page.session, "transcript", page.timeline, { item: id });
  return h(
    `article.entry.${kind}`,
    { "data-status": status, tabindex: -1 },
    h("a.who", { href: address, title: "The address of this item" }, who),
    h("div.what", null, content, entry.requests.map(asked), agents, entry.repairs.map(repairNote)),
  );
}
