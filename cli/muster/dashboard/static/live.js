// Keeps a page up to date. The server renders it again, and sends the lines that have changed.
"use strict";

const SILENCE_MS = 15000, RETRY_MS = 1500, TYPING_MS = 250;
// The reader's own doing, which an update must not undo.
const THEIRS = new Set(["open", "style"]);

const main = document.getElementById("main");
const banner = document.getElementById("trouble");
const pulse = document.getElementById("pulse");
let source, timer, unshown = null;

// The policy allows no style attribute, so sizes come as data.
function applyStyles(root) {
  for (const element of root.querySelectorAll("[data-style]")) element.style.cssText = element.dataset.style;
}

// Changes `old` in place, so that focus, ticks, typing and scrolling stay.
function morph(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return;
  }
  if (old.dataset.style !== fresh.dataset.style) old.style.cssText = fresh.dataset.style ?? "";
  for (const name of old.getAttributeNames()) {
    if (!THEIRS.has(name) && !fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (!THEIRS.has(name) && old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  morphChildren(old, fresh);
}

function morphChildren(old, fresh) {
  const wanted = new Map([...fresh.children].map(child => [child.id, child.nodeName]));
  const known = new Map();
  for (const child of [...old.children].filter(child => child.id)) {
    if (wanted.get(child.id) === child.nodeName) known.set(child.id, child);
    else child.remove();
  }
  let at = old.firstChild;
  const drop = () => { const gone = at; at = at.nextSibling; gone.remove(); };
  for (const node of [...fresh.childNodes]) {
    let match = known.get(node.id);
    known.delete(node.id);
    while (match && at !== match && !at.id) drop();
    if (!node.id && at && !at.id && at.nodeName === node.nodeName) match = at;
    if (match && match === at) at = at.nextSibling;
    else old.insertBefore(match ?? node, at);
    if (match) morph(match, node);
  }
  while (at) drop();
}

function isSelecting() {
  const selection = getSelection();
  return !selection.isCollapsed && main.contains(selection.anchorNode);
}

function show() {
  if (unshown !== null && !isSelecting()) {
    const log = main.querySelector("[data-follow]");
    const atEnd = !log || log.scrollHeight - log.scrollTop - log.clientHeight < 24;
    const template = document.createElement("template");
    template.innerHTML = unshown;
    applyStyles(template.content);
    morphChildren(main, template.content);
    unshown = null;
    if (atEnd) scrollToEnd();
  }
  const paused = unshown !== null;
  pulse.textContent = !banner.hidden ? "offline" : paused ? "paused while you select" : "live";
  pulse.className = `soft ${banner.hidden && !paused ? "succeeded" : "warning"}`;
}

function scrollToEnd() {
  for (const log of main.querySelectorAll("[data-follow]")) log.scrollTop = log.scrollHeight;
}

function tell(trouble) {
  const words = trouble && trouble[0].toUpperCase() + trouble.slice(1) + ".";
  // A screen reader would say it again each time.
  if (banner.querySelector("span").textContent !== words) banner.querySelector("span").textContent = words;
  banner.hidden = !trouble;
  document.body.classList.toggle("troubled", Boolean(trouble));
  show();
}

function connect() {
  source?.close();
  clearTimeout(timer);
  // A browser opens only six connections to a site, so a tab that nobody sees gives its own up.
  if (document.hidden) return;
  let lines = [];
  source = new EventSource(location.href);
  timer = setTimeout(lose, SILENCE_MS);
  source.onerror = lose;
  source.onmessage = event => {
    const news = JSON.parse(event.data);
    clearTimeout(timer);
    timer = setTimeout(lose, SILENCE_MS);
    if (news.changes) {
      lines = news.changes.flatMap(entry => typeof entry === "string" ? [entry] : lines.slice(...entry));
      unshown = lines.join("\n");
      document.title = `${news.title} · Muster`;
    }
    tell(news.trouble);
  };
}

function lose() {
  const refused = source.readyState === EventSource.CLOSED;
  source.close();
  clearTimeout(timer);
  tell("the dashboard does not answer");
  timer = setTimeout(connect, RETRY_MS);
  if (refused) {
    fetch(location.href, { method: "HEAD" }).then(answer => answer.status === 401 && location.reload(), () => {});
  }
}

// A filter applies as one types, and is part of the address.
let typing;
main.addEventListener("input", event => {
  const form = event.target.form;
  if (!form?.hasAttribute("data-filter")) return;
  clearTimeout(typing);
  typing = setTimeout(() => {
    const url = new URL(form.action);
    url.search = new URLSearchParams([...new FormData(form)].filter(([, value]) => value));
    history.replaceState(null, "", url);
    connect();
  }, TYPING_MS);
});

document.addEventListener("keydown", event => {
  const search = main.querySelector("input[type=search]");
  if (event.key === "/" && search && !event.target.matches("input:not([type=checkbox]), select")) {
    event.preventDefault();
    search.select();
    search.focus();
  }
});

// The cookie has the secret now, so the address can be shown and shared.
const here = new URL(location.href);
if (here.searchParams.has("token")) {
  here.searchParams.delete("token");
  history.replaceState(null, "", here);
}
applyStyles(main);
scrollToEnd();
if (document.body.classList.contains("live")) {
  document.addEventListener("visibilitychange", connect);
  document.addEventListener("selectionchange", show);
  addEventListener("pagehide", () => { source?.close(); clearTimeout(timer); });
  addEventListener("pageshow", connect);
}
