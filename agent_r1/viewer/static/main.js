// The page: its tabs, its keys, and following live runs.

import { ask } from "./api.js";
import { comparisonView } from "./comparison.js";
import { curvesView } from "./curves.js";
import { fill, h, redraw } from "./dom.js";
import { episodesView } from "./episodes.js";
import { failuresView } from "./failures.js";
import { ago } from "./format.js";
import { settingsView } from "./settings.js";
import { NO_FILTERS, chosenRun, get, set } from "./state.js";
import { hideTooltip } from "./tooltip.js";

const POLL_MILLISECONDS = 2000;
const LIVE_SECONDS = 120;
const RUN_COLOURS = 8;
// A view has an `element`, and may have `keys`. Its `refresh(runs, wait)` passes each request through `wait`.
const VIEWS = [
  { name: "", title: "Curves", ...curvesView() },
  { name: "episodes", title: "Episodes", ...episodesView() },
  { name: "compare", title: "Before and after", ...comparisonView() },
  { name: "failures", title: "Failures", ...failuresView() },
  { name: "settings", title: "Settings", ...settingsView() },
];
const [tabs, status, problem, main, help] = ["tabs", "status", "problem", "view", "keys"].map((id) =>
  document.getElementById(id),
);
const shownView = () => VIEWS.find((view) => view.name === get("view")) ?? VIEWS[0];
const open = (view) => set({ view: view.name, ...NO_FILTERS });
let runs = [];
let newest = null;

async function refresh() {
  if (!runs.length) return;
  const view = shownView();
  VIEWS.forEach((each, index) => tabs.children[index].setAttribute("aria-current", each === view));
  document.title = `${view.title} · ${chosenRun(runs).name} · agent-r1`;
  if (main.firstChild !== view.element) {
    fill(main, view.element);
    hideTooltip();
  }
  newest?.abort();
  const { signal } = (newest = new AbortController());
  // A slow answer must not be drawn over a later one.
  const wait = (request) => request.finally(() => signal.throwIfAborted());
  main.setAttribute("aria-busy", true);
  try {
    await view.refresh(runs, wait);
    problem.hidden = true;
  } catch (error) {
    if (signal.aborted) return;
    fill(problem, error.message).hidden = false;
  }
  main.setAttribute("aria-busy", false);
}

function showStatus(state, text) {
  status.className = state;
  redraw(status, text, () => text);
}

async function poll() {
  const latest = await ask("runs").catch(() => null);
  if (latest) {
    const idle = Math.min(...latest.map((run) => run.idle_seconds));
    showStatus(idle < LIVE_SECONDS ? "live" : "", `Updated ${ago(idle)}`);
    const versions = (some) => some.map((run) => run.name + run.version).join();
    const mustRefresh = versions(latest) !== versions(runs) || !problem.hidden;
    // The given runs take the first colours, and keep them when an evaluation appears.
    const ranked = latest.toSorted((a, b) => a.inner - b.inner);
    runs = latest.map((run) => ({ ...run, colour: `var(--run-${ranked.indexOf(run) % RUN_COLOURS})` }));
    if (mustRefresh) await refresh();
  } else {
    showStatus("lost", "No answer from agent-r1 view. Trying again.");
  }
  setTimeout(poll, POLL_MILLISECONDS);
}

function onKey(event) {
  // Many layouts type brackets with AltGr, which reports both Ctrl and Alt.
  if (event.metaKey || (event.ctrlKey && !event.altKey) || help.open) return;
  if (event.key === "Escape") return event.target.blur();
  if (event.target.matches("input[type=search], input[type=number]")) return;
  const keys = {
    ...Object.fromEntries(VIEWS.map((view, index) => [index + 1, () => open(view)])),
    "?": () => help.showModal(),
    "/": () => main.querySelector("input[type=search]")?.focus(),
    ...shownView().keys,
  };
  if (keys[event.key]) {
    event.preventDefault();
    keys[event.key]();
  }
}

fill(
  tabs,
  VIEWS.map((view) => h("button", { onclick: () => open(view) }, view.title)),
);
document.getElementById("show-keys").addEventListener("click", () => help.showModal());
addEventListener("keydown", onKey);
addEventListener("hashchange", refresh);
poll();
