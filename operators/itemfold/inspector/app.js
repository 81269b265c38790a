// Which view an address stands for, and what is shown when one fails.

import { hasToken, pause, setToken } from "./api.js";
import { fill, h, notice } from "./dom.js";
import { showList } from "./list.js";
import { showSession } from "./session.js";

const main = document.querySelector("main");
let current = new AbortController();

async function route() {
  current.abort();
  const { signal } = (current = new AbortController());
  const [path, query] = location.hash.split(/\?(.*)/s);
  fill(main, h("p.muted", { role: "status" }, "Loading…"));
  try {
    const [, kind, session, view] = path.split("/").map(decodeURIComponent);
    const isSession = kind === "sessions" && session;
    document.title = isSession ? `${session} · itemfold` : "itemfold";
    fill(document.querySelector("#crumb"), isSession && [h("a", { href: "#/" }, "Sessions"), " / ", session]);
    const params = new URLSearchParams(query);
    await (isSession ? showSession(main, session, view, params, signal) : showList(main, params, signal));
  } catch (error) {
    if (!signal.aborted) showFailure(error);
  }
}

function showFailure(error) {
  current.abort();
  if (error.status === 401) return askForToken();
  const again = h("button", { onclick: route }, "Try again");
  if (error.code === "unknown_session") {
    const why = "It was never seen, it has been erased, or your token does not reach it.";
    return fill(main, notice("No such session", h("p", null, why), h("a", { href: "#/" }, "All sessions")));
  }
  if (error.code === "cache_behind") {
    const { signal } = (current = new AbortController());
    pause(1000).then(() => signal.aborted || route());
    return fill(main, notice("Not here yet", h("p", null, `The cache is behind: ${error.message}. This page keeps trying.`)));
  }
  const title = error instanceof TypeError ? "The cache does not answer" : "That did not work";
  fill(main, notice(title, h("p", null, error.message), again));
}

function askForToken() {
  const input = h("input", { type: "password", required: true, pattern: "\\s*[!-~]+\\s*", autocomplete: "off" });
  function submit(event) {
    event.preventDefault();
    setToken(input.value.trim());
    route();
  }
  const why = hasToken() ? "That token is wrong, or has expired." : "It is kept in this tab only.";
  const form = h("form.filters", { onsubmit: submit }, h("label.wide", null, "Token", input), h("button", null, "Open"));
  fill(main, notice("This cache needs a token", h("p", null, why), form));
  input.focus();
}

const root = document.documentElement;
root.dataset.theme = localStorage.getItem("itemfold-theme") ?? "";
document.querySelector("#theme").addEventListener("click", () => {
  const isDark = root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  localStorage.setItem("itemfold-theme", (root.dataset.theme = isDark ? "light" : "dark"));
});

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
addEventListener("unhandledrejection", ({ reason }) => reason.name === "AbortError" || showFailure(reason));
route();
