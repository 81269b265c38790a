// How each of Codex's views looks.

import { asList, asText, badge, block, duration, h, sessionLink } from "./dom.js";

const PROSE = 100_000;
const EMBEDDED_IMAGE = /^data:image\/(png|jpeg|gif|webp);base64,/;

// An image from elsewhere is named, and never fetched.
export function part(value) {
  const url = value?.url ?? value?.imageUrl ?? value?.image_url;
  if (typeof url === "string" && EMBEDDED_IMAGE.test(url)) return h("img", { src: url, alt: "An attached image", loading: "lazy" });
  if (typeof url === "string") return h("p.muted", null, `An image, not loaded: ${url.slice(0, 200)}`);
  return typeof value?.text === "string" ? block("div.text", value.text, PROSE) : block("pre", value);
}

function diff(change) {
  const line = (text) => h(text.startsWith("+") ? "ins" : text.startsWith("-") ? "del" : "span", null, `${text}\n`);
  const text = asText(change?.diff);
  return [change?.path && h("p.muted", null, asText(change.path)), text.length > PROSE ? block("pre", text) : h("pre", null, text.split("\n").map(line))];
}

function agents(item, { session }) {
  const threads = [item.agentThreadId, ...asList(item.receiverThreadIds)].filter(Boolean);
  return threads.map((thread) => h("p", null, h("a", { href: sessionLink(session, "transcript", thread) }, "Open the sub-agent")));
}

const said = (kind, who, ...body) => ({ kind, who, body });
const did = (who, summary, body) => ({ kind: "tool", who, summary: asText(summary), body });

function describe(item, page) {
  switch (item.type) {
    case "userMessage":
      return said("prompt", "User", asList(item.content).map(part));
    case "agentMessage":
      return said("answer", "Agent", block("div.text", item.text, PROSE));
    case "plan":
      return said("answer", "Plan", block("div.text", item.text, PROSE));
    case "reasoning":
      return said("reasoning", "Reasoning", block("div.text", asList(item.summary).map(asText).join("\n\n") || "No summary was given."));
    case "commandExecution":
      return did("Command", item.command, () => [block("pre", item.command), block("pre", item.aggregatedOutput)]);
    case "fileChange":
      return did("Edit", asList(item.changes).map((change) => change?.path).join(", "), () => [asList(item.changes).map(diff), asList(item.contentItems).map(part)]);
    case "dynamicToolCall":
    case "mcpToolCall":
      return did("Tool", `${asText(item.tool)} ${JSON.stringify(item.arguments ?? "")}`, () => [
        block("pre", item.arguments),
        asList(item.contentItems ?? item.result?.content).map(part),
        block("pre", item.error),
      ]);
    case "collabAgentToolCall":
    case "subAgentActivity":
      return did("Sub-agent", item.prompt ?? item.agentPath ?? item.tool, () => [agents(item, page), block("pre", item)]);
    case "webSearch":
      return did("Search", item.query, () => block("pre", item));
    case "contextCompaction":
      return said("reasoning", "Compaction", "From here on, the model sees a summary of what came before.");
    default:
      return did("Other", item.type, () => block("pre", item));
  }
}

// The body is built when it is first opened.
export function disclosure(summary, body, isOpen = false, onToggle = () => {}) {
  const details = h("details", { open: isOpen }, h("summary", null, summary));
  const build = () => details.open && details.children.length === 1 && details.append(h("div.body", null, body()));
  details.addEventListener("toggle", () => (build(), onToggle(details.open)));
  build();
  return details;
}

export function renderEntry({ item, done, requests }, page, opened) {
  const { kind, who, summary, body } = describe(item, page);
  const facts = [
    item.status && item.status !== "completed" && badge(item.status, item.status === "inProgress" ? "running" : item.status),
    item.exitCode ? badge("failed", `exit ${asText(item.exitCode)}`) : item.success === false && item.status !== "failed" && badge("failed"),
    item.durationMs > 0 && h("span.muted", null, duration(item.durationMs)),
  ];
  const asked = requests.map(({ params, outcome }) => h("p.asked", null, "Asked: ", asText(params.reason ?? params.message ?? params.questions ?? "for approval"), " ", badge(outcome)));
  const content =
    kind === "tool"
      ? disclosure([h("code.clip", null, summary.slice(0, 300)), facts], body, opened.get(item.id), (isOpen) => opened.set(item.id, isOpen))
      : body;
  return h(`article.entry.${kind}`, { "data-unfinished": !done }, h("div.who", { title: asText(item.id) }, who), h("div.what", null, content, asked));
}
