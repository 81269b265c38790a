// What a rebuild would get, and whether it can be relied on.

import { sessionPath } from "./api.js";
import { asText, badge, block, count, disclosure, fill, h, inParts, notice, plural, sessionLink } from "./dom.js";
import { keepPlace, savedPlace } from "./place.js";
import { explain } from "./reasons.js";
import { load } from "./status.js";
import { warnings } from "./transcript.js";

const VERDICTS = {
  complete: "Nothing is known to be missing, and nothing was changed. It is safe to rebuild from.",
  repaired: "Nothing is known to be missing. It was changed so that the Responses API takes it, and is safe to rebuild from.",
  incomplete: "Items may be missing. An agent that is rebuilt from this may do again what it has done.",
};
const RETRY_MS = 2000;

function reason(name) {
  const { isRepair, what, advice } = explain(name);
  const kind = isRepair ? badge("repaired", "repair") : badge("incomplete", "gap");
  return h("li", null, kind, " ", what, " ", h("code", null, name), advice && h("p.muted", null, advice));
}

function row(item, position) {
  const texts = (value) => (Array.isArray(value) ? value.map((each) => asText(each?.text)).join(" ") : asText(value));
  const glimpse = [item.name, item.content, item.summary, item.arguments, item.input, item.output].map(texts).join(" ");
  const summary = [h("span.position.muted", null, count(position)), h("b", null, asText(item.role ?? item.type)), h("code.clip", null, glimpse.slice(0, 300))];
  return disclosure(summary, () => block("pre", item));
}

export function showHistory(page) {
  const { session, timeline, params, signal, content } = page;
  const view = params.get("view") === "model" ? "model" : "all";
  const [verdict, length, items, more] = [h("div"), h("span.muted"), h("div.items"), h("div")];
  const choice = (value, title) => h("a", { href: sessionLink(session, "history", timeline, { view: value }), "aria-current": value === view && "page" }, title);
  fill(content, verdict, h("nav.tabs", { "aria-label": "Which items" }, choice("all", "All that was said"), choice("model", "What the model sees"), length), items, more);
  let [saved, shown, isLoading, isWanted] = [savedPlace() ?? { y: 0 }, [], false, false];

  function draw(history) {
    fill(verdict, h("div.card", null, h("p", null, badge(history.verdict), " ", VERDICTS[history.verdict]), h("ul.reasons", null, history.reasons.map(reason))), warnings(page));
    fill(length, plural(history.items.length, "item"));
    // The rows that are as they were stay open.
    const wanted = saved?.shown ?? items.children.length;
    const changed = shown.findIndex((item, index) => JSON.stringify(item) !== JSON.stringify(history.items[index]));
    if (changed >= 0) for (const node of [...items.children].slice(changed)) node.remove();
    fill(more, inParts(items, (shown = history.items), row, wanted));
    if (saved) scrollTo(0, saved.y);
    if (saved) keepPlace(() => ({ shown: items.children.length, y: scrollY }), signal);
    saved = null;
    if (history.reasons.includes("cache_behind")) setTimeout(() => signal.aborted || update(), RETRY_MS);
  }

  async function update() {
    isWanted = true;
    while (isWanted && !isLoading) {
      [isWanted, isLoading] = [false, true];
      try {
        draw(await load(sessionPath(session, "history", { timeline, view, epoch: page.epoch }), signal));
      } catch (error) {
        if (![404, 410].includes(error.status)) throw error;
        fill(verdict, notice("This timeline has no history yet"));
        fill(items);
      }
      isLoading = false;
    }
  }
  update();
  return update;
}
