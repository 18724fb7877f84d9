// The page: its tabs, its keys, and following live runs.

import { ask } from "./api.js";
import { comparisonView } from "./comparison.js";
import { curvesView } from "./curves.js";
import { emptyState, fill, h, redraw } from "./dom.js";
import { episodesView } from "./episodes.js";
import { failuresView } from "./failures.js";
import { ago, count } from "./format.js";
import { pinTicked, withColours } from "./runs.js";
import { settingsView } from "./settings.js";
import { NO_FILTERS, get, set } from "./state.js";
import { hideTooltip } from "./tooltip.js";

const POLL_MILLISECONDS = 2000;
const MOST_RUNS = 100;
// A view has an `element`, and may have `keys`. Its `refresh(runs, wait, isLive)` passes each request through `wait`.
// `isLive` says that the runs have changed, and not what the reader asks for.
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
const noRuns = h("section");
let runs = null;
let newest = null;

async function refresh(isLive) {
  if (!runs) return;
  const view = shownView();
  VIEWS.forEach((each, index) => tabs.children[index].setAttribute("aria-current", each === view));
  document.title = [view.title, view.name && get("run"), "agent-r1"].filter(Boolean).join(" · ");
  const element = runs.length ? view.element : noRuns;
  if (main.firstChild !== element) {
    fill(main, element);
    hideTooltip();
  }
  pinTicked(runs);
  if (!runs.length) return emptyState(noRuns, "No runs yet", "A run appears here as soon as it starts.");
  newest?.abort();
  const { signal } = (newest = new AbortController());
  // A slow answer must not be drawn over a later one.
  const wait = (request) => request.finally(() => signal.throwIfAborted());
  main.setAttribute("aria-busy", true);
  try {
    await view.refresh(runs, wait, isLive);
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

function showSummary(latest) {
  const running = latest.filter((run) => run.state === "running").length;
  const parts = [
    latest.filter((run) => !run.inner).length >= MOST_RUNS && `Only the first ${MOST_RUNS} runs are listed`,
    running ? `${count(running, "run")} running` : "Nothing is running",
    latest.length && `updated ${ago(Math.min(...latest.map((run) => run.idle_seconds)))}`,
  ];
  showStatus(running ? "live" : "", parts.filter(Boolean).join(" · "));
}

async function poll() {
  const latest = await ask("runs").catch(() => null);
  if (latest) {
    showSummary(latest);
    const versions = (some) => some?.map((run) => run.name + run.version).join();
    const mustRefresh = versions(latest) !== versions(runs) || !problem.hidden;
    pinTicked(latest, runs);
    runs = withColours(latest);
    if (mustRefresh) await refresh(true);
  } else {
    showStatus("lost", "No answer from agent-r1 view. Trying again.");
  }
  setTimeout(poll, POLL_MILLISECONDS);
}

function onKey(event) {
  // Many layouts type brackets with AltGr, which reports both Ctrl and Alt.
  if (event.metaKey || (event.ctrlKey && !event.altKey) || help.open) return;
  if (event.key === "Escape") return event.target.blur();
  if (event.target.matches("input[type=search], input[type=number], select")) return;
  // Up and down still scroll the details once the reader has clicked into them.
  if (event.key.startsWith("Arrow") && event.target.closest(".detail")) return;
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
addEventListener("hashchange", () => refresh(false));
poll();
