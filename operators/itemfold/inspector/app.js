// Which view an address stands for, and what is shown in place of one that cannot be had.

import { forgetToken, hasToken, setToken } from "./api.js";
import { badge, fill, h, notice } from "./dom.js";
import { showList } from "./list.js";
import { Erased, forgetSession, showSession } from "./session.js";
import { forgetStatus, watchStatus } from "./status.js";

const [root, main, header, signOut] = ["html", "main", ".top", "#sign-out"].map((selector) => document.querySelector(selector));
let current = new AbortController();

function restart() {
  current.abort();
  document.title = "itemfold";
  signOut.hidden = !hasToken();
  return (current = new AbortController()).signal;
}

async function route() {
  const signal = restart();
  const [path, query] = location.hash.split(/\?(.*)/s);
  try {
    const [, kind, session, view] = path.split("/").map(decodeURIComponent);
    const isSession = kind === "sessions" && session;
    fill(document.querySelector("#crumb"), isSession && [h("a", { href: "#/" }, "Sessions"), " / ", session]);
    if (!isSession) forgetSession();
    const params = new URLSearchParams(query);
    await watchStatus(signal);
    await (isSession ? showSession(main, session, view, params, signal) : showList(main, params, signal));
  } catch (error) {
    if (!signal.aborted) showFailure(error);
  }
}

// Nothing of a conversation outlasts this, on the screen or in memory.
function showFailure(error) {
  const signal = restart();
  forgetSession();
  forgetStatus();
  if (error.status === 401) return askForToken(error.isExpired);
  const list = h("a", { href: "#/" }, "All sessions");
  if (error instanceof Erased) {
    history.replaceState(null, "");
    const why = "It has been removed from the cache, by an erasure or by the cache's retention, and so from this page.";
    fill(main, notice(["This session was ", badge("erased")], h("p", null, why), list));
  } else {
    fill(main, notice("That did not work", h("p", null, error.message), h("p", null, h("button", { onclick: route }, "Try again")), list));
  }
  watchStatus(signal);
}

function askForToken(isExpired) {
  const input = h("input", { type: "password", required: true, pattern: "\\s*[!-~]+\\s*", autocomplete: "off" });
  function submit(event) {
    event.preventDefault();
    setToken(input.value.trim());
    route();
  }
  const refused = isExpired ? "The token has expired. Get a new one." : "That token is wrong.";
  const form = h("form.filters", { onsubmit: submit }, h("label.wide", null, "Token", input), h("button", null, "Open"));
  fill(main, notice("This cache needs a token", h("p", null, hasToken() ? refused : "It is kept in this tab only."), form));
  input.focus();
}

signOut.addEventListener("click", () => {
  forgetToken();
  showFailure({ status: 401 });
});

root.dataset.theme = localStorage.getItem("itemfold-theme") ?? "";
document.querySelector("#theme").addEventListener("click", () => {
  const isDark = root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  localStorage.setItem("itemfold-theme", (root.dataset.theme = isDark ? "light" : "dark"));
});

// What is scrolled to or focused must stay clear of the header, which grows when the page is stale.
new ResizeObserver(() => root.style.setProperty("--header", `${header.offsetHeight}px`)).observe(header);

addEventListener("keydown", (event) => {
  const search = document.querySelector("input[type=search]");
  if (event.key === "/" && search && !event.target.matches("input, select")) {
    event.preventDefault();
    search.focus();
  }
});
addEventListener("hashchange", () => {
  main.focus({ preventScroll: true });
  route();
});
addEventListener("unhandledrejection", (event) => (event.reason.name === "AbortError" ? event.preventDefault() : showFailure(event.reason)));
route();
