// Searches the open session, and marks the words on the page.

import { asText, h } from "./dom.js";

const UNSEEN = new Set(["id", "type", "status", "phase", "source", "cwd", "processId", "commandActions", "url", "imageUrl", "data", "encrypted_content"]);
const MOST_MARKS = 500;
const texts = new WeakMap();

function textOf(value) {
  if (value === null || typeof value !== "object") return typeof value === "string" ? value : "";
  return Object.entries(value).map(([key, each]) => (UNSEEN.has(key) ? "" : textOf(each))).join("\n");
}

export const patternOf = (words) => new RegExp(words.trim().replace(/[\\^$.*+?()[\]{}|/]/g, "\\$&").replace(/\s+/g, "\\s+"), "giu");

export function has(entry, pattern) {
  if (!texts.has(entry)) {
    const { item, requests } = entry;
    const shown = [item.type === "imageGeneration" ? item.revisedPrompt : item, asText(item.arguments), requests.map(({ params }) => params.reason)];
    texts.set(entry, textOf(shown).replace(/\x1b\[[\d;]*m/g, ""));
  }
  return texts.get(entry).search(pattern) >= 0;
}

// Marks each match in an element, and returns the first. Text that was cut short is shown whole.
export function markIn(element, pattern) {
  for (const button of element.querySelectorAll("button.all")) button.click();
  const [walker, nodes, marks] = [document.createTreeWalker(element, NodeFilter.SHOW_TEXT), [], []];
  while (walker.nextNode()) nodes.push(walker.currentNode);
  for (const node of nodes) {
    const matches = [...node.data.matchAll(pattern)].slice(0, Math.max(MOST_MARKS - marks.length, 0));
    const own = matches.reverse().map((match) => {
      const range = new Range();
      range.setStart(node, match.index);
      range.setEnd(node, match.index + match[0].length);
      const mark = h("mark");
      range.surroundContents(mark);
      return mark;
    });
    marks.push(...own.reverse());
  }
  return marks.find((mark) => !mark.closest("summary")) ?? marks[0];
}
