// Keeps a page fresh, and takes a bulk action from one request to the next. The pages also work without it.
"use strict";

const main = document.querySelector("main");
const freshness = document.querySelector(".freshness");

// Changes only what differs, so that scroll, focus, open details and what has been typed all stay.
function update(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return;
  }
  if (old.isEqualNode(fresh)) return;
  for (const { name } of [...old.attributes]) {
    if (name !== "open" && !fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (name !== "open" && old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  const keyOf = (node) => `${node.nodeName} ${node.id ?? ""} ${node.dataset?.key ?? ""}`;
  const unused = [...old.childNodes].filter((node) => !node.matches?.("[data-keep]"));
  const children = [...fresh.childNodes].filter((node) => !node.matches?.("[data-keep]")).map((node) => {
    const index = unused.findIndex((candidate) => keyOf(candidate) === keyOf(node));
    if (index < 0) return node;
    const [same] = unused.splice(index, 1);
    update(same, node);
    return same;
  });
  unused.forEach((node) => node.remove());
  // Moving an element takes its focus, so the others are placed round the one that has it.
  const anchor = children.findIndex((node) => node.contains(document.activeElement));
  children.slice(0, Math.max(anchor, 0)).reduceRight((next, node) => {
    if (node.nextSibling !== next) next.before(node);
    return node;
  }, children[anchor]);
  children.slice(anchor + 1).reduce((previous, node) => {
    if (!previous) {
      if (node.parentNode !== old) old.append(node);
    } else if (previous.nextSibling !== node) previous.after(node);
    return node;
  }, children[anchor]);
}

// Its message is for the user.
class Trouble extends Error {}

async function pageOf(response) {
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  const content = page.querySelector("main");
  if (!content) throw new Error(`The answer had the status ${response.status}.`);
  if (content.dataset.trouble) throw new Trouble(`${content.dataset.trouble}.`);
  return page;
}

function show(page) {
  // Rows that come or go above the user's place must not move it.
  const isInView = (element) => {
    const { top, bottom } = element.getBoundingClientRect();
    return bottom > 0 && top < innerHeight;
  };
  const places = [...main.querySelectorAll(":focus:not(.notice)"), ...main.querySelectorAll("tr[data-key]")]
    .filter(isInView)
    .map((element) => [element, element.getBoundingClientRect().top]);
  update(main, page.querySelector("main"));
  // A notice tells of a moment, so it stays for one refresh only.
  main.querySelector(".notice")?.removeAttribute("data-keep");
  const [place, top] = places.find(([element]) => element.isConnected) ?? [];
  if (place && scrollY) scrollBy(0, place.getBoundingClientRect().top - top);
  for (const part of ["header nav", ".freshness time"]) update(document.querySelector(part), page.querySelector(part));
  document.title = page.title;
}

function keepFresh() {
  const pause = freshness.querySelector("button");
  const note = freshness.querySelector("[role=status]");
  // A page that is costly to make is asked for less often, so that watching does not slow the queue.
  const restAfter = (milliseconds) =>
    Math.max(1000 * freshness.dataset.seconds, freshness.dataset.factor * milliseconds);
  const [loaded] = performance.getEntriesByType("navigation");
  let due = performance.now() + restAfter(main.dataset.trouble ? 0 : loaded.responseStart - loaded.requestStart);
  let isPaused = false;
  let failure = "";

  function obstacle() {
    if (isPaused) return "Not refreshing.";
    if (main.querySelector("input[name=row]:checked")) return "Paused while rows are selected.";
    const selection = getSelection();
    const isInField = document.activeElement?.matches("input");
    return !selection.isCollapsed && !isInField ? "Paused while text is selected." : "";
  }

  async function tick() {
    if (!obstacle() && !document.hidden && performance.now() >= due) {
      const started = performance.now();
      try {
        // Not location.href, which keeps a user name and a password that fetch refuses.
        const response = await fetch(location.origin + location.pathname + location.search);
        if (response.status === 401) {
          // Trying on would count as guessing the password.
          note.textContent = "Reload the page to sign in again.";
          return;
        }
        const page = await pageOf(response);
        // The page that was asked for may be one that must not refresh.
        if (main.dataset.trouble) return location.reload();
        if (!obstacle()) show(page);
        failure = "";
      } catch (error) {
        failure = `${error instanceof Trouble ? error.message : "Could not refresh."} Trying again.`;
      }
      freshness.classList.toggle("failing", Boolean(failure));
      due = performance.now() + restAfter(failure ? 0 : performance.now() - started);
    }
    const said = obstacle() || failure;
    if (note.textContent !== said) note.textContent = said;
    setTimeout(tick, 250);
  }

  pause.hidden = false;
  pause.addEventListener("click", () => {
    isPaused = !isPaused;
    pause.textContent = isPaused ? "Refresh" : "Stop refreshing";
    due = 0;
  });
  tick();
}

async function carryOn() {
  const stop = main.querySelector("#stop");
  let isStopped = false;
  stop.addEventListener("click", () => (isStopped = true));
  stop.focus();
  for (let form; !isStopped && (form = main.querySelector("#continue form")); ) {
    form.hidden = true;
    try {
      const body = new URLSearchParams(new FormData(form));
      const address = new URL(form.getAttribute("action"), location.origin);
      const response = await fetch(address, { method: "POST", body, redirect: "manual" });
      if (response.type === "opaqueredirect") return location.replace(stop.href);
      show(await pageOf(response));
      freshness.querySelector("[role=status]").textContent = "";
    } catch (error) {
      const cause = error instanceof Trouble ? error.message : "The last request failed.";
      freshness.querySelector("[role=status]").textContent = `${cause} Press Continue.`;
      form.hidden = false;
      return;
    }
  }
}

document.addEventListener("change", ({ target }) => {
  if (target.id !== "all-rows") return;
  main.querySelectorAll("input[name=row]").forEach((box) => (box.checked = target.checked));
});

// The second click of a double click would replace the first one's answer.
let submittedAt = -Infinity;
document.addEventListener("submit", (event) => {
  if (event.target.method !== "post") return;
  if (event.timeStamp - submittedAt < 2000) event.preventDefault();
  else submittedAt = event.timeStamp;
});

// After Back, the fields must again say what the page shows, and its buttons must work at once.
addEventListener("pageshow", (event) => {
  submittedAt = -Infinity;
  if (event.persisted) [...document.forms].forEach((form) => form.reset());
});

// An action ends on the page where it began, and there the user's place is restored.
const here = location.pathname + "?" + [...new URLSearchParams(location.search)].filter(([, value]) => value).sort();

function rememberPlace({ target }) {
  if (!freshness.dataset.seconds || !main.contains(target)) return;
  const rows = [...main.querySelectorAll("tr[data-key]")];
  const row = target.closest("tr[data-key]") ?? main.querySelector("tr:has(input:checked)");
  sessionStorage.place = JSON.stringify({ page: digest(here), scrollY, row: rows.indexOf(row) });
}

// An address can hold a tag's value, which must not be stored.
function digest(text) {
  return [...text].reduce((sum, letter) => (sum * 31 + letter.codePointAt(0)) % 65521, 0);
}

function restorePlace() {
  const notice = main.querySelector(".notice");
  const place = JSON.parse(sessionStorage.place ?? "{}");
  if (!notice) return;
  notice.focus({ preventScroll: true });
  if (place.page !== digest(here)) return;
  scrollTo(0, place.scrollY);
  const rows = main.querySelectorAll("tr[data-key]");
  // Not its button, or a second Enter would act on another row.
  rows[Math.min(place.row, rows.length - 1)]?.querySelector("a")?.focus();
}

document.addEventListener("submit", rememberPlace);
restorePlace();
document.documentElement.classList.add("scripted");
if (main.querySelector("#continue form")) carryOn();
else if (freshness.dataset.seconds) keepFresh();
