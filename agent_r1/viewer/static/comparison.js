// The same validation tasks at two moments, of one run or of two.

import { askAbout, askRun } from "./api.js";
import { attemptOf, episodeCard, groundTruth, openingPrompt, sharedOpening } from "./cards.js";
import { input, runPicker, select, switcher } from "./controls.js";
import { emptyState, h, redraw } from "./dom.js";
import { count, number, percent } from "./format.js";
import { NO_ROWS, pickList, verdict } from "./list.js";
import { NO_SELECTION, get, pin } from "./state.js";
import { colourControl } from "./tokens.js";

const CHANGES = { gained: "Gained", lost: "Lost", unsolved: "Still wrong", kept: "Kept" };
const MOST_MARKS = 4;
const SIDES = { before: "Before", after: "After" };

export function comparisonView() {
  const run = runPicker();
  const pickers = Object.entries(SIDES).map(([name, label]) => select(name, label));
  const task = input("task", "Task", { type: "search", placeholder: "id, or part of it" });
  const changes = switcher("change", "Change", NO_SELECTION);
  const [heading, body, detail, unpaired] = [
    h("div.heading"),
    h("div.body", { tabindex: 0 }),
    h("div.detail"),
    h("span.quiet"),
  ];
  const verdicts = h("span.verdicts");
  const colours = colourControl(detail);
  detail.append(h("header", heading, colours.element), body);
  const list = pickList({ noun: "task", keyOf: (pair) => pair.task, describe: listRow });

  function showListing(listing) {
    const counts = Object.entries(listing.counts ?? {}).map(([kind, tasks]) => [kind, `${CHANGES[kind]} ${tasks}`]);
    changes.sync([["", "All"], ...counts]);
    unpaired.textContent = listing.unpaired
      ? `Left out: ${count(listing.unpaired, "task")} that only one side has`
      : "";
    verdicts.textContent = listing.verdicts?.length ? `After: ${listing.verdicts.join(" ")}` : "";
    const picked = list.show(listing);
    if (!picked) redraw(heading, null, () => []);
    return picked;
  }

  async function refresh(runs, wait) {
    const chosen = run.sync(runs);
    task.sync();
    colours.sync();
    const all = await wait(validations(runs));
    const usual = usualSides(all, chosen);
    const sides = Object.keys(SIDES).map((name, index) =>
      get(name) ? all.find((each) => each.key === get(name)) : usual[index],
    );
    const options = all.map(({ key, label }) => [key, label]);
    pickers.forEach((picker, index) => picker.sync(options, sides[index]?.key ?? get(Object.keys(SIDES)[index])));
    if (sides.includes(undefined)) {
      showListing(NO_ROWS);
      const gone = Object.keys(SIDES).find((name, index) => get(name) && !sides[index]);
      if (gone) return emptyState(body, `There is no validation ${get(gone)}`, `Choose another as ${SIDES[gone]}.`);
      const hint =
        "It takes two validations. Choose them above, or see trainer.val_before_train and trainer.test_freq.";
      return emptyState(body, "Nothing to compare yet", hint);
    }

    const [before, after] = sides;
    pin({ before: before.key, after: after.key });
    const moments = {
      before_run: before.run.name,
      before: before.iteration,
      after_run: after.run.name,
      after: after.iteration,
    };
    const filters = { change: get("change"), task: get("task"), page: get("page") };
    const picked = showListing(await wait(askAbout([before.run, after.run], "comparison", { ...moments, ...filters })));
    if (!picked)
      return emptyState(body, "No task matches", "Loosen a filter, or choose validations of the same tasks.");
    const tasks = [picked.before.task, picked.after.task];
    const group = ({ run, iteration }, side) => askRun(run, "group", { split: "val", iteration, task: tasks[side] });
    const groups = await wait(Promise.all(sides.map(group)));
    const change = figures(picked);
    redraw(heading, picked, () => [h("h2", [...new Set(tasks)].join(" → ")), h("p", change), groundTruth(groups[1])]);
    if (redraw(body, [groups, moments], () => sideBySide(sides, groups))) body.scrollTop = 0;
  }

  const toolbar = h(
    "div.toolbar",
    [run, ...pickers, task, changes].map((field) => field.element),
    unpaired,
    verdicts,
  );
  return {
    element: h("section.browser", toolbar, list.element, detail),
    refresh,
    keys: { ...list.keys, c: colours.next },
  };
}

/** A run's first validation and its last or, failing that, its latest evaluation. Never one of another run. */
function usualSides(all, run) {
  const ofRun = all.filter((each) => each.run === run);
  const own = ofRun.some((each) => each.isCurrent) ? ofRun.filter((each) => each.isCurrent) : ofRun;
  const evaluation = all.findLast((each) => each.run.name.startsWith(`${run.name}/evaluations/`));
  return [own[0], own.length > 1 ? own.at(-1) : evaluation];
}

async function validations(runs) {
  const ofRun = async (run) => {
    // A run that cannot be read says so among the curves.
    const { val, measured_since: since } = await askRun(run, "iterations").catch(() => ({ val: [] }));
    const note = (iteration) => (iteration < since ? " (before a change of the measure)" : "");
    const label = (iteration) => `Iteration ${iteration}${runs.length > 1 ? ` of ${run.name}` : ""}${note(iteration)}`;
    const side = (iteration) => ({ run, iteration, key: `${iteration}@${run.name}`, label: label(iteration) });
    return val.map((iteration) => ({ ...side(iteration), isCurrent: iteration >= since }));
  };
  return (await Promise.all(runs.map(ofRun))).flat();
}

function figures({ before, after }) {
  return before.accuracy === null || after.accuracy === null
    ? `Reward ${number(before.mean_reward)} → ${number(after.mean_reward)}`
    : `Accuracy ${percent(before.accuracy)} → ${percent(after.accuracy)}`;
}

function marks({ attempts, accuracy, mean_reward: reward }) {
  if (accuracy === null) return h("span.marks", number(reward));
  const correct = attempts.filter(Boolean).length;
  return h("span.marks", attempts.length > MOST_MARKS ? `${correct}/${attempts.length}` : attempts.map(verdict));
}

function listRow({ task, change, before, after }) {
  return [
    marks(before),
    h("span.preview.quiet", { dir: "auto" }, before.reply),
    h(`span.tag.${change}`, CHANGES[change].toLowerCase()),
    marks(after),
    h("span.preview", { dir: "auto" }, after.reply),
    h("small.task", task),
  ];
}

function sideBySide(sides, groups) {
  const opening = sharedOpening(groups.flatMap((group) => group.episodes));
  const column = ({ episodes }, side) => {
    const title = (each) => `${sides[side].label}${episodes.length > 1 ? `, attempt ${attemptOf(each)}` : ""}`;
    const card = (each) => episodeCard(each, { title: title(each), isValidation: true, opening });
    return h("div.side", h("h3", Object.values(SIDES)[side]), episodes.map(card));
  };
  return [opening && openingPrompt(opening), h("div.sides", groups.map(column))];
}
