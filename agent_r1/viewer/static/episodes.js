// A run's trajectories, filtered, and beside them the group of the picked one.

import { askRun } from "./api.js";
import { attemptOf, ending, episodeCard, groundTruth, openingPrompt, sharedOpening } from "./cards.js";
import { input, runPicker, select, switcher } from "./controls.js";
import { emptyState, h, redraw } from "./dom.js";
import { count, mean, number } from "./format.js";
import { NO_ROWS, pickList, verdictOf } from "./list.js";
import { NO_FILTERS, NO_SELECTION, address, get, pin, set } from "./state.js";
import { colourControl } from "./tokens.js";

const FILTERS = ["task", "role", "ending", "signal", "least", "most", "order", "page"];
const ORDERS = [
  ["", "As sampled"],
  ["highest", "Highest reward"],
  ["lowest", "Lowest reward"],
  ["longest", "Most steps"],
];
const SIGNALS = [
  ["", "Any"],
  ["with", "With signal"],
  ["without", "Without signal"],
];
const LISTED_ITERATIONS = 500;
const BRIEF_CHARACTERS = 60;

export function episodesView() {
  const fields = {
    run: runPicker(),
    split: select("split", "Split", { ...NO_FILTERS, iteration: "" }),
    iteration: select("iteration", "Iteration"),
    task: input("task", "Task", { type: "search", placeholder: "id, or part of it" }),
    role: select("role", "Role"),
    ending: select("ending", "Ending"),
    signal: select("signal", "Groups"),
    least: input("least", "Reward from", { type: "number", step: "any" }),
    most: input("most", "Reward to", { type: "number", step: "any" }),
    order: select("order", "Order"),
  };
  const [heading, body] = [h("div.heading"), h("div.body", { tabindex: 0 })];
  const newer = h("button", { hidden: "", onclick: () => set({ iteration: "", ...NO_SELECTION }) });
  const detail = h("div.detail");
  const [colours, layout] = [colourControl(detail), switcher("alone", "Layout")];
  detail.append(h("header", heading, colours.element, layout.element), body);
  let shown = { split: "", iteration: "", iterations: [], hasRoles: false };
  const list = pickList({
    noun: "row",
    keyOf: (row) => `${row.iteration}-${row.row}`,
    describe: (row) => listRow(row, shown.hasRoles),
  });

  function explain(title, hint) {
    redraw(heading, null, () => []);
    emptyState(body, title, hint);
  }

  async function refresh(runs, wait) {
    const run = fields.run.sync(runs);
    for (const field of [fields.task, fields.least, fields.most, colours]) field.sync();
    fields.order.sync(ORDERS);
    fields.signal.sync(SIGNALS);
    layout.sync([
      ["", "Group"],
      ["1", "Single"],
    ]);

    const stored = await wait(askRun(run, "iterations"));
    const split = get("split") || (stored.train.length || !stored.val.length ? "train" : "val");
    const iterations = stored[split] ?? [];
    const iteration = get("iteration") || String(iterations.at(-1) ?? "all");
    if (iterations.length) pin({ split, iteration });
    newer.hidden = !(iterations.at(-1) > Number(iteration));
    newer.textContent = `Go to the latest (${iterations.at(-1)})`;
    fields.signal.element.hidden = split === "val";
    fields.split.sync(
      [
        ["train", "Training"],
        ["val", "Validation"],
      ],
      split,
    );
    fields.iteration.sync(iterationOptions(iterations, iteration));
    const exists = iteration === "all" ? iterations.length > 0 : iterations.includes(Number(iteration));
    const filters = Object.fromEntries(FILTERS.map((name) => [name, get(name)]));
    const listing = exists ? await wait(askRun(run, "trajectories", { split, iteration, ...filters })) : NO_ROWS;
    const anyOf = (values = []) => [["", "Any"], ...values.map((value) => [value, value])];
    fields.role.sync(anyOf(listing.roles));
    fields.ending.sync(anyOf(listing.endings));
    shown = { split, iteration, iterations, hasRoles: listing.roles?.length > 1 };

    const picked = list.show(listing);
    const kind = split === "val" ? "validation" : "training";
    if (!iterations.length)
      return explain(`No ${kind} episodes yet`, "They appear here as soon as the run writes them.");
    if (!exists)
      return explain(
        `No ${kind} episodes of iteration ${iteration}`,
        "A resumed run drops what came after its checkpoint.",
      );
    if (!picked) return explain("Nothing matches", "Loosen a filter.");
    const group = await wait(groupOf(run, split, picked));
    redraw(heading, [run.name, split, picked, group.rewards, group.total], () => groupHeading(group, picked, split));
    showGroup(body, group, picked, split === "val");
  }

  function moveIteration(by) {
    const { iterations, iteration } = shown;
    const from = iteration === "all" ? iterations.length : iterations.indexOf(Number(get("iteration") || iteration));
    if (from + by in iterations) set({ iteration: iterations[from + by], ...NO_SELECTION }, { replace: true });
  }

  const toolbar = h(
    "div.toolbar",
    Object.values(fields).map((field) => field.element),
    newer,
  );
  const keys = {
    ...list.keys,
    c: colours.next,
    g: layout.next,
    "[": () => moveIteration(-1),
    "]": () => moveIteration(1),
  };
  return { element: h("section.browser", toolbar, list.element, detail), refresh, keys };
}

/** The start of a large group is asked for first, so that moving within an ordinary one needs no further request. */
async function groupOf(run, split, { iteration, task, row }) {
  const start = await askRun(run, "group", { split, iteration, task });
  return start.episodes.flat().some((each) => each.row === row)
    ? start
    : askRun(run, "group", { split, iteration, task, row });
}

/** Of a long run, an even sample and the neighbours of the one shown. */
function iterationOptions(iterations, shown) {
  const stride = Math.ceil(iterations.length / LISTED_ITERATIONS);
  const at = iterations.indexOf(Number(shown));
  const listed = iterations.filter((_, index) => index % stride === 0 || Math.abs(index - at) <= LISTED_ITERATIONS / 2);
  return [
    iterations.length ? ["all", "All"] : ["", "None yet"],
    ...listed.reverse().map((each) => [each, String(each)]),
  ];
}

function listRow(row, hasRoles) {
  const facts = [get("iteration") === "all" && `iteration ${row.iteration}`, hasRoles && row.role].filter(Boolean);
  return [
    verdictOf(row),
    h("span.preview", { dir: "auto" }, row.reply || h("span.quiet", "(an empty reply)")),
    h("b.reward", number(row.reward)),
    h(
      "small.facts",
      h("span", { title: row.episode }, [...facts, row.episode].join(" · ")),
      row.steps > 1 && h("span.steps", count(row.steps, "step")),
    ),
    ending(row.ending),
  ];
}

function groupHeading(group, picked, split) {
  const rewards = group.rewards[picked.role] ?? [];
  const part = group.total > group.episodes.length ? `${group.episodes.length} of ` : "";
  const whose = Object.keys(group.rewards).length > 1 && picked.role ? `${picked.role}'s ` : "";
  const isFlat = rewards.length > 1 && rewards.every((reward) => reward === rewards[0]);
  const remark = group.signal
    ? isFlat && h("span.tag", "equal rewards")
    : group.signal === false &&
      h("span.tag.warning", `no signal: ${isFlat ? "all rewards are equal" : "no step has an advantage"}`);
  const link = (changes, text) => h("a", { href: address({ ...NO_FILTERS, task: group.task, ...changes }) }, text);
  return [
    h("h2", group.task, split === "train" && remark),
    h(
      "p",
      `Iteration ${picked.iteration} · ${part}${count(group.total, "rollout")} · `,
      rewards.length > 0 && `${whose}mean reward ${number(mean(rewards))} · `,
      split === "val"
        ? link({ view: "compare", before: "", after: "" }, "before and after")
        : link({ iteration: "all" }, "in every iteration"),
    ),
    groundTruth(group),
  ];
}

function isBrief(trajectories) {
  const steps = trajectories.flatMap((each) => each.steps);
  return steps.length === 1 && steps[0].reply.length <= BRIEF_CHARACTERS;
}

function showGroup(body, group, picked, isValidation) {
  const chosen = group.episodes.find((trajectories) => trajectories.some((each) => each.row === picked.row));
  const episodes = get("alone") && chosen ? [chosen] : group.episodes;
  const opening = sharedOpening(episodes);
  const card = (each) => episodeCard(each, { title: `Rollout ${attemptOf(each)}`, isValidation, opening });
  const cards = () => h(opening && episodes.every(isBrief) ? "div.cards.brief" : "div.cards", episodes.map(card));
  if (redraw(body, episodes, () => [opening && openingPrompt(opening), cards()])) body.scrollTop = 0;
  body.querySelectorAll(".card").forEach((element, index) => {
    const wasPicked = element.classList.contains("picked");
    const isPicked = element.classList.toggle("picked", episodes.length > 1 && episodes[index] === chosen);
    if (isPicked && !wasPicked) element.firstChild.scrollIntoView({ block: "nearest" });
  });
}
