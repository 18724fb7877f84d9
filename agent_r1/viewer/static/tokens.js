// A reply as coloured tokens, with each one's details on hover or by the arrow keys.

import { switcher } from "./controls.js";
import { h } from "./dom.js";
import { number, percent } from "./format.js";
import { get } from "./state.js";
import { hideTooltip, showTooltip } from "./tooltip.js";

const HOTTEST_NATS = 5;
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
  if (!step.response_ids.length) return h("div.reply", step.reply || h("span.quiet", "(an empty reply)"));
  const tokens = tokenRow(step, isValidation);
  if (step.tokens) return tokens;
  const why = "This run stored no text per token and holds no tokenizer that fits, so each token is a block.";
  return [h("div.reply", step.reply), h("div.blocks", { title: why }, tokens)];
}

const isMasked = (step, index) => step.response_mask?.[index] === 0;

function tokenRow(step, isValidation) {
  const spans = step.response_ids.map((_, index) => {
    const text = step.tokens?.[index] ?? "";
    const kind = isMasked(step, index) ? "masked" : isValidation ? "sampled" : "sampled.trained";
    const isNewline = text.trim() === "" && text.includes("\n");
    return h(`span.token.${kind}${isNewline ? ".newline" : ""}`, { "--heat": heat(step.logprobs[index]) }, text);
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
    showTooltip(box.left, box.bottom - 8, details(step, index, isValidation));
  }

  const onkeydown = (event) => {
    const move = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (move) pointAt(Math.min(spans.length - 1, Math.max(0, pointed + move)));
  };
  const onpointerover = (event) => pointAt(spans.indexOf(event.target));
  return h("div.reply", { tabindex: 0, onkeydown, onpointerover, onpointerleave: leave, onblur: leave }, spans);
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
