// An episode as a card: each role's steps, with their prompts, replies, tool calls and numbers.

import { fill, h } from "./dom.js";
import { count, number, signed } from "./format.js";
import { verdictOf } from "./list.js";
import { reply } from "./tokens.js";

const SPECIAL_TOKEN = /(<\|[\w-]{1,40}\|>)/;
const IMAGE_MARK = /<image:([0-9a-f]{32})>/;
// Special tokens and tags, with the role that follows them.
const MARKUP = /<(?!image:)[^<>\s]{1,40}>(?:user|assistant|tool|model|ipython)?\s*/g;
const CUT_SHORT = ["max_steps", "prompt_too_long", "response_too_long", "timeout"];

/** The step whose prompt opens all these episodes, if there is one. */
export function sharedOpening(episodes) {
  const [first, ...others] = episodes.map((trajectories) => trajectories[0].steps[0]).filter(Boolean);
  return first && others.every((step) => step.prompt === first.prompt) ? first : null;
}

export const openingPrompt = (step) =>
  h(
    "div.opening",
    promptBox("Prompt", step, () => step.prompt),
  );

export const groundTruth = ({ truth }) => truth !== null && h("p", "Ground truth: ", h("code", truth));

export const attemptOf = ([trajectory]) => trajectory.episode.split(":").at(-1);

export const ending = (name) =>
  h(`span.tag${name === "failed" ? ".lost" : CUT_SHORT.includes(name) ? ".warning" : ""}`, name);

export const failureDetails = ({ reply: text, traceback }) => [
  typeof text === "string" && labelled("div.broken", "The last reply before it", h("div.reply", text)),
  h("pre.traceback", traceback),
];

const image = (key) => h("img.seen", { src: `/api/image/${key}`, alt: "An image that the model saw" });

const withImages = (text, shown = (part) => part) =>
  text.split(IMAGE_MARK).flatMap((part, index) => (index % 2 ? image(part) : shown(part)));

const labelled = (selector, label, content) => h(selector, h("div.caption", h("span", label)), content);

/** The `opening` stands above the cards, and is not repeated in them. */
export function episodeCard(trajectories, { title, isValidation, opening }) {
  const [first] = trajectories;
  const hasRoles = trajectories.length > 1;
  const total = ({ steps, reward }) => steps.length > 1 && figures([["total reward", number(reward)]]);
  const role = (trajectory) => [
    hasRoles && h("h4.role", trajectory.role, total(trajectory)),
    trajectory.steps.map((step, at) =>
      stepBlock(trajectory.steps, at, isValidation, at === 0 && step.prompt === opening?.prompt),
    ),
  ];
  const header = h(
    "header",
    verdictOf(first),
    h("h3", { title: first.episode }, title),
    !hasRoles && total(first),
    ending(first.ending),
  );
  const failure = first.failure && h("section.step", h("code.bad", first.failure.error), failureDetails(first.failure));
  return h("article.card", header, failure || trajectories.map(role));
}

function figures(entries) {
  const figure = ([name, text, tone]) => h("span", `${name} `, h(tone ? `b.${tone}` : "b", text));
  return h("span.figures", entries.filter(Boolean).map(figure));
}

function stepBlock(steps, index, isValidation, skipsPrompt) {
  const step = steps[index];
  const { reward, value, advantage } = step;
  const label = step.repeated ? "Added to the prompt" : "Prompt";
  return h(
    "section.step",
    steps.length > 1 && h("h5", { title: step.anchor && `Anchor: ${step.anchor}` }, `Step ${index}`),
    !skipsPrompt && promptBox(label, withoutShown(step, steps[index - 1]), () => wholePrompt(steps, index)),
    reply(step, isValidation),
    step.calls.map((call, at) => toolCall(call, step.results[at])),
    step.results.slice(step.calls.length).map(toolResult),
    Boolean(step.final_observation) &&
      !step.results.length &&
      labelled("div.result.final", "The environment's answer", h("div.text", step.final_observation)),
    figures([
      ["reward", number(reward)],
      value !== null && ["value", number(value)],
      advantage !== null && ["advantage", signed(advantage), advantage > 0 ? "good" : advantage < 0 && "bad"],
    ]),
  );
}

/** The step before has shown its tools' results and the token that ended its reply, which would seem doubled here. */
function withoutShown(step, previous) {
  if (!step.repeated) return step;
  const { results, tokens, reply: text } = previous;
  const rest = results.reduce((left, result) => left.replace(result, ""), step.prompt).replaceAll(MARKUP, "");
  if (results.length && !rest.trim()) return { ...step, prompt: "" };
  const end = tokens?.at(-1);
  const isShown = end && !text.endsWith(end) && step.prompt.startsWith(end);
  return isShown ? { ...step, prompt: step.prompt.slice(end.length).replace(/^\n/, "") } : step;
}

/** The server sends only what a prompt adds to the prompt and reply before it. */
function wholePrompt(steps, index) {
  let history = "";
  for (const step of steps.slice(0, index)) history = history.slice(0, step.repeated) + step.prompt + step.reply;
  return history.slice(0, steps[index].repeated) + steps[index].prompt;
}

/** A whole prompt opens scrolled to its end, where the question is. What a step adds opens at its start. */
function promptBox(label, step, whole) {
  const special = (text) => text.split(SPECIAL_TOKEN).map((part, index) => (index % 2 ? h("span.special", part) : part));
  const marked = (text) => withImages(text, special);
  const [name, text] = [h("span", label), h("div", marked(step.prompt))];
  const onclick = () => {
    const isWhole = box.classList.toggle("whole");
    fill(name, isWhole ? "Prompt" : label);
    fill(text, marked(isWhole ? whole() : step.prompt));
    fill(button, isWhole ? "Show less" : "Show all");
  };
  const button = h("button.link", { onclick }, "Show all");
  const size =
    step.prompt_length > 0 && h("span", `${count(step.prompt_length, "token")}${step.repeated ? " in all" : ""}`);
  const box = h(
    "div.prompt",
    h("div.caption", name, size, button),
    h(step.repeated ? "div.text" : "div.text.from-end", text),
  );
  return box;
}

function toolCall({ name, arguments: values, problem }, result) {
  const call = problem
    ? h("div.call.malformed", h("b", "Malformed tool call"), problem)
    : h("div.call", h("b", name), h("code", values));
  return [call, result !== undefined && toolResult(result)];
}

const toolResult = (text) => labelled("div.result", "Result", h("div.text", withImages(text)));
