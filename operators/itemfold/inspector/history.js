// What a rebuild would get, and whether it can be relied on.

import { get, sessionPath } from "./api.js";
import { asList, asText, badge, block, count, fill, h, inParts, link, notice, plural } from "./dom.js";
import { disclosure } from "./entries.js";
import { GAPS, REPAIRS } from "./reasons.js";

const VERDICTS = {
  complete: "Nothing is known to be missing, and nothing was changed. It is safe to rebuild from.",
  repaired: "Nothing is known to be missing. It was changed so that the Responses API takes it, and is safe to rebuild from.",
  incomplete: "Items may be missing. An agent that is rebuilt from this may do again what it has done.",
};

function reason(name) {
  const [what, advice] = GAPS[name] ?? REPAIRS[name] ?? ["A later itemfold gave this reason.", "Upgrade the cache."];
  const kind = name in REPAIRS ? badge("repaired", "repair") : badge("incomplete", "gap");
  return h("li", null, kind, " ", what, " ", h("code", null, name), advice && h("p.muted", null, advice));
}

function row(item, position) {
  const texts = (value) => (Array.isArray(value) ? asList(value).map((each) => asText(each?.text)).join(" ") : asText(value));
  const glimpse = [item.name, item.content, item.summary, item.arguments, item.input, item.output].map(texts).join(" ");
  const summary = [h("span.position.muted", null, count(position)), h("b", null, asText(item.role ?? item.type)), h("code.clip", null, glimpse.slice(0, 300))];
  return disclosure(summary, () => block("pre", item));
}

export async function showHistory({ session, timeline, params, signal, content }) {
  const view = params.get("view") === "model" ? "model" : "all";
  let history;
  try {
    history = await get(sessionPath(session, "history", { timeline, view }), signal);
  } catch (error) {
    if (error.status !== 404) throw error;
    return fill(content, notice("This timeline has no history yet"));
  }
  const choice = (value, title) =>
    h("a", { href: link(["sessions", session, "history"], { timeline, view: value, epoch: params.get("epoch") }), "aria-current": value === view && "page" }, title);
  const items = h("div.items");
  fill(
    content,
    h("div.card", null, h("p", null, badge(history.verdict), " ", VERDICTS[history.verdict]), h("ul.reasons", null, history.reasons.map(reason))),
    h("nav.tabs", { "aria-label": "Which items" }, choice("all", "All that was said"), choice("model", "What the model sees"), h("span.muted", null, plural(history.items.length, "item"))),
    items,
    inParts(items, history.items, row),
  );
}
