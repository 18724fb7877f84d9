// Which runs are ticked, which one is open, and how each is marked.

import { h } from "./dom.js";
import { get, pin, set } from "./state.js";

const NAMED_COLOURS = 12;
const GOLDEN_ANGLE = 137.5;
const NONE = "\n";
const ranks = new Map();

/** A run keeps its colour as others come. Evaluations and earlier runs come last. */
export function withColours(runs) {
  for (const { name } of runs.toSorted((a, b) => a.inner - b.inner)) ranks.set(name, ranks.get(name) ?? ranks.size);
  const colour = (rank) =>
    rank < NAMED_COLOURS ? `var(--run-${rank})` : `oklch(${0.5 + (rank % 3) / 10} 0.14 ${rank * GOLDEN_ANGLE})`;
  return runs.map((run) => ({ ...run, colour: colour(ranks.get(run.name)) }));
}

const lines = (name) => get(name).split("\n").filter(Boolean);
export const asState = (names) => ({ runs: names.join("\n") || NONE });

export const tickedNames = () => lines("runs");
export const isTicked = (run) => tickedNames().includes(run.name);

/** An address lists its runs. One that starts while all the others are ticked on an open page is ticked too. */
export function pinTicked(runs, earlier) {
  const namesOf = (some) => some.map((run) => run.name);
  if (!get("runs")) return pin(asState(namesOf(runs.filter((run) => !run.inner))));
  if (!earlier?.every((run) => run.inner || isTicked(run))) return;
  const added = runs.filter((run) => !run.inner && !namesOf(earlier).includes(run.name));
  pin(asState([...new Set([...tickedNames(), ...namesOf(added)])]));
}

export const tickOnly = (runs) => set(asState(runs.map((run) => run.name)), { replace: true });

export function toggle(run) {
  const others = tickedNames().filter((name) => name !== run.name);
  set(asState(isTicked(run) ? others : [...others, run.name]), { replace: true });
}

export const missingRun = (name) => `There is no run named ${name} here. It may have been moved or deleted.`;

/** A run that the address names is never replaced by another. */
export function chosenRun(runs) {
  const name = get("run") || (runs.find(isTicked) ?? runs[0]).name;
  pin({ run: name });
  const run = runs.find((each) => each.name === name);
  if (!run) throw new Error(`${missingRun(name)} Choose another.`);
  return run;
}

export const swatch = (run) => h("i.swatch", { "--run": run.colour });
