// A reply as coloured tokens, with each one's details on hover or by the arrow keys.

import { switcher } from "./controls.js";
import { h } from "./dom.js";
import { number, percent } from "./format.js";
import { get } from "./state.js";
import { hideTooltip, showTooltip } from "./tooltip.js";

const HOTTEST_NATS = 5;
const MOST_DETAILS = 4;
const MOST_JOINED = 32;
const GRAPHEMES = new Intl.Segmenter();
const IS_ASCII = /^[\0-\x7f]*$/;
const CLOSING_TAG = /^\s*(?:<[^<>]{1,40}>|\[\/THINK\])?\s*/;
const COLOURINGS = [
  ["", "Log-probability"],
  ["trained", "Trained"],
  ["plain", "Plain"],
];

/** The switch and its legend. The colours of everything in `container` follow it. */
export function colourControl(container) {
  const control = switcher("colour", "Token colours");
  const sample = (kind, text, logprob = 0) => h(`span.token.${kind}`, { "--heat": heat(logprob) }, text);
  const legend = h(
    "span.legend",
    h(
      "span.by-logprob",
      [1, 0.7, 0.3, 0.1, 0.01].map((chance) => sample("sampled", percent(chance), Math.log(chance))),
    ),
    h("span.by-trained", sample("trained", "trained")),
    sample("masked", "not trained"),
  );
  const sync = () => {
    control.sync(COLOURINGS);
    container.dataset.colour = get("colour") || "logprob";
  };
  return { element: h("div.colours", legend, control.element), sync, next: control.next };
}

const heat = (logprob) => Math.min(1, Math.sqrt(Math.max(0, -(logprob ?? -Infinity)) / HOTTEST_NATS)).toFixed(2);

export function reply(step, isValidation) {
  if (!step.response_ids.length) {
    const isApart = step.reasoning && !step.reply.includes(step.reasoning);
    const reasoning = isApart && h("div.reasoning", { "data-label": "Reasoning" }, step.reasoning);
    return h("div.reply", reasoning, step.reply || h("span.quiet", "(an empty reply)"));
  }
  const tokens = tokenRow(step, isValidation);
  if (step.tokens) return tokens;
  const why = "This run stored no text per token and holds no tokenizer that fits, so each token is a block.";
  return [h("div.reply", step.reply), h("div.blocks", { title: why }, tokens)];
}

const isMasked = (step, index) => step.response_mask?.[index] === 0;

/** The tokens' indices, joined where a split would tear a character, a flag or a letter and its marks apart. */
function clusters(step) {
  if (!step.tokens) return step.response_ids.map((_, index) => [index]);
  const text = step.tokens.join("");
  const starts = IS_ASCII.test(text) ? null : new Set(Array.from(GRAPHEMES.segment(text), (each) => each.index));
  const joined = [];
  let at = 0;
  step.tokens.forEach((token, index) => {
    const isOpen = index > 0 && (!step.tokens[index - 1] || (starts && at < text.length && !starts.has(at)));
    if (isOpen && joined.at(-1).length < MOST_JOINED) joined.at(-1).push(index);
    else joined.push([index]);
    at += token.length;
  });
  return joined;
}

/** How many of the spans are the reasoning, with its closing tag. */
function reasoningSpans(step, spans) {
  const text = spans.map((span) => span.textContent).join("");
  const start = step.reasoning ? text.indexOf(step.reasoning) : -1;
  if (start < 0) return 0;
  const end = start + step.reasoning.length;
  let left = end + text.slice(end).match(CLOSING_TAG)[0].length;
  return spans.findIndex((span) => (left -= span.textContent.length) <= 0) + 1;
}

function tokenRow(step, isValidation) {
  const groups = clusters(step);
  const spans = groups.map((indices) => {
    const text = indices.map((index) => step.tokens?.[index] ?? "").join("");
    const kind = indices.every((index) => isMasked(step, index))
      ? "masked"
      : isValidation
        ? "sampled"
        : "sampled.trained";
    const isNewline = text.trim() === "" && text.includes("\n");
    const logprob = indices.reduce((sum, index) => sum + (step.logprobs[index] ?? -Infinity), 0);
    return h(`span.token.${kind}${isNewline ? ".newline" : ""}`, { "--heat": heat(logprob) }, text);
  });
  let pointed = -1;

  function leave() {
    spans[pointed]?.classList.remove("pointed");
    pointed = -1;
    hideTooltip();
  }

  function pointAt(index) {
    leave();
    if (!spans[index]) return;
    pointed = index;
    spans[index].classList.add("pointed");
    const box = spans[index].getClientRects()[0];
    const own = groups[index];
    const shown = own.length > MOST_DETAILS ? briefly(step, own) : own.map((at) => details(step, at, isValidation));
    showTooltip(box.left, box.bottom - 8, shown);
  }

  const onkeydown = (event) => {
    const move = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (!move) return;
    event.preventDefault();
    const index = Math.min(spans.length - 1, Math.max(0, pointed + move));
    spans[index].scrollIntoView({ block: "nearest" });
    pointAt(index);
  };
  // Not pointerover, which also comes when the arrow keys scroll another token under a pointer that rests.
  const onpointermove = (event) => event.target === spans[pointed] || pointAt(spans.indexOf(event.target));
  const thinking = reasoningSpans(step, spans);
  return h(
    "div.reply",
    { tabindex: 0, onkeydown, onpointermove, onpointerleave: leave, onblur: leave },
    thinking > 0 && h("div.reasoning", { "data-label": "Reasoning" }, spans.slice(0, thinking)),
    spans.slice(thinking),
  );
}

function briefly(step, indices) {
  const line = (index) => [
    h("dt", `${index + 1}: id ${step.response_ids[index]}`),
    h("dd", number(step.logprobs[index]), isMasked(step, index) && " (masked)"),
  ];
  return [h("strong", `${indices.length} tokens, with their log-probabilities`), h("dl", indices.map(line))];
}

function details(step, index, isValidation) {
  const [text, logprob] = [step.tokens?.[index], step.logprobs[index]];
  // A masked token with a log-prob of exactly 0 was put there by the flow.
  const wasSampled = !(isMasked(step, index) && logprob === 0);
  const facts = [
    ["id", String(step.response_ids[index])],
    ["position", `${index + 1} of ${step.response_ids.length}`],
    ["log-probability", wasSampled ? number(logprob) : "not sampled"],
    ...(wasSampled && logprob !== null ? [["probability", percent(Math.exp(logprob))]] : []),
    ["trained", isValidation ? "no (validation)" : isMasked(step, index) ? "no (masked)" : "yes"],
  ];
  const title =
    text === undefined ? "Token" : text === "" ? "Part of the next character" : h("code", JSON.stringify(text));
  return [
    h("strong", title),
    h(
      "dl",
      facts.map(([name, value]) => [h("dt", name), h("dd", value)]),
    ),
  ];
}
