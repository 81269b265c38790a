// Renders Markdown, terminal output and diffs. Only Markdown passes through HTML, and that goes through the sanitiser.

import { asText, block, count, fill, h } from "./dom.js";
import Anser from "./vendor/anser.js";
import "./vendor/dompurify.js";
import { Marked } from "./vendor/marked.js";

const MOST_MARKDOWN = 50_000;
const MOST_OUTPUT = 100_000;
const MOST_DIFF = 200_000;
const ALLOWED = {
  ALLOWED_TAGS: "a blockquote br code del em h1 h2 h3 h4 h5 h6 hr li ol p pre strong table tbody td th thead tr ul".split(" "),
  ALLOWED_ATTR: ["href", "title", "align", "start"],
  ADD_URI_SAFE_ATTR: ["align", "start"],
  ALLOWED_URI_REGEXP: /^https?:\/\//i,
  ALLOW_ARIA_ATTR: false,
  ALLOW_DATA_ATTR: false,
  RETURN_DOM_FRAGMENT: true,
};

// HTML in a message stays text, and an image is named and never fetched.
const marked = new Marked({
  breaks: true,
  tokenizer: { html() {}, tag() {} },
  renderer: { checkbox: ({ checked }) => (checked ? "☑ " : "☐ ") },
  walkTokens(token) {
    if (token.type === "image") Object.assign(token, { type: "link", tokens: [{ type: "text", text: `Image: ${token.text}` }] });
    if (token.type === "link") token.title = token.href;
  },
});

export function markdown(value) {
  const text = asText(value);
  if (text.length > MOST_MARKDOWN) return block("div.text", text, MOST_MARKDOWN);
  try {
    const element = h("div.markdown", null, DOMPurify.sanitize(marked.parse(text), ALLOWED));
    for (const link of element.querySelectorAll("a[href]")) Object.assign(link, { target: "_blank", rel: "noopener noreferrer" });
    return element;
  } catch {
    return block("div.text", text); // Nested too deeply for the parser.
  }
}

// A progress bar redraws its line after a carriage return, so only the last drawing counts.
const lastDrawing = (line) => line.split("\r").findLast(Boolean) ?? "";

function coloured(text) {
  const lines = text.replace(/\x1b\][^\x07\x1b\n]*(\x07|\x1b\\)|\x1b\(B/g, "").split("\n").map(lastDrawing).join("\n");
  return Anser.ansiToJson(lines, { remove_empty: true }).map(({ content, fg, bg, decorations }) => {
    if (!(fg || bg || decorations.length)) return content;
    const span = h("span", { class: decorations.map((name) => `ansi-${name}`).join(" ") }, content);
    // Mixed with the page's own colours, so that any of them can be read in either theme.
    if (fg) span.style.color = `color-mix(in srgb, rgb(${fg}) 60%, var(--text))`;
    if (bg) span.style.background = `color-mix(in srgb, rgb(${bg}) 22%, transparent)`;
    return span;
  });
}

export const isAtEnd = (element) => element.scrollHeight - element.scrollTop - element.clientHeight < 8;

// A command's output, of which a long one shows its end. `show` puts in a longer text, and follows it.
export function terminal(value) {
  const element = h("pre.output", { tabindex: 0 });
  let [most, start] = [MOST_OUTPUT, 0];
  element.show = (text) => {
    const follows = isAtEnd(element);
    if (follows || most === Infinity) start = Math.max(text.length - most, 0);
    const showAll = () => ((most = Infinity), element.focus({ preventScroll: true }), element.show(text));
    const earlier = start > 0 && h("button.quiet.all", { onclick: showAll }, `Show the first ${count(start)} characters`);
    fill(element, earlier, coloured(text.slice(start)));
    if (follows && element.isConnected) element.scrollTop = element.scrollHeight;
  };
  element.show(asText(value));
  return element;
}

const isHeader = (line) => /^(\+\+\+|---) (a\/|b\/|\/dev\/null)/.test(line);
const tagOf = (line) => (isHeader(line) ? "span.hunk" : ({ "+": "ins", "-": "del", "@": "span.hunk" }[line[0]] ?? "span"));

export function diffSize(texts) {
  const tags = texts.flatMap((text) => asText(text).split("\n")).map(tagOf);
  const lines = (wanted) => count(tags.filter((tag) => tag === wanted).length);
  return h("span.size", null, h("ins", null, `+${lines("ins")}`), " ", h("del", null, `−${lines("del")}`));
}

export function diff(value) {
  const text = asText(value).replace(/\n$/, "");
  if (!text || text.length > MOST_DIFF) return block("pre", text, MOST_DIFF);
  return h("pre.diff", { tabindex: 0 }, text.split("\n").map((line) => h(tagOf(line), null, `${line}\n`)));
}
