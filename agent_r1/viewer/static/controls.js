// Fields that are tied to a name in the URL's state. Each has `sync`, which shows the present value.

import { h, redraw } from "./dom.js";
import { chosenRun } from "./runs.js";
import { FRESH_RUN, NO_SELECTION, get, set } from "./state.js";

const labelled = (label, control) => h("label.field", h("span", label), control);

export function input(name, label, attributes) {
  const oninput = () => set({ [name]: control.value.trim(), ...NO_SELECTION }, { replace: true });
  const control = h("input", { name, autocomplete: "off", oninput, ...attributes });
  const sync = (value = get(name)) => {
    if (document.activeElement !== control) control.value = value;
  };
  return { element: labelled(label, control), sync };
}

/** `resets` is what else changes with it. `sync` takes the options, as [value, text] pairs. */
export function select(name, label, resets = NO_SELECTION) {
  const control = h("select", { name, onchange: () => set({ ...resets, [name]: control.value }) });
  const sync = (options, chosen = get(name)) => {
    const all = options.some(([value]) => String(value) === chosen) ? options : [...options, [chosen, chosen]];
    redraw(control, all, () => all.map(([value, text]) => h("option", { value }, text)));
    control.value = chosen;
  };
  return { element: labelled(label, control), sync };
}

/** `sync` returns the chosen run. */
export function runPicker() {
  const field = select("run", "Run", FRESH_RUN);
  function sync(runs) {
    const options = runs.map((run) => [run.name, run.name]);
    try {
      return chosenRun(runs);
    } finally {
      field.sync(options);
    }
  }
  return { element: field.element, sync };
}

/** A few buttons of which one is pressed. */
export function switcher(name, label, resets = {}) {
  const element = h("div.switcher", { role: "group", "aria-label": label });
  let values = [];
  const sync = (options, chosen = get(name)) => {
    values = options.map(([value]) => value);
    const button = ([value, text]) => h("button", { onclick: () => set({ ...resets, [name]: value }) }, text);
    redraw(element, options, () => options.map(button));
    values.forEach((value, index) => element.children[index].setAttribute("aria-pressed", value === chosen));
  };
  const next = () => set({ [name]: values[(values.indexOf(get(name)) + 1) % values.length] ?? "" }, { replace: true });
  return { element, sync, next };
}
