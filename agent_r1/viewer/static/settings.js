// The runs' configurations side by side, with what differs first.

import { askRun } from "./api.js";
import { input } from "./controls.js";
import { emptyState, h, redraw } from "./dom.js";
import { MISSING } from "./format.js";
import { get } from "./state.js";

export function settingsView() {
  const search = input("setting", "Find a setting", { type: "search", placeholder: "such as optim.lr" });
  const table = h("div.settings");

  async function refresh(runs, wait) {
    search.sync();
    const configs = await wait(Promise.all(runs.map((run) => askRun(run, "settings"))));
    const text = (value) => (value === undefined ? MISSING : typeof value === "string" ? value : JSON.stringify(value));
    const rows = [...new Set(configs.flatMap(Object.keys))]
      .filter((key) => key.toLowerCase().includes(get("setting").toLowerCase()))
      .map((key) => ({ key, values: configs.map((config) => text(config[key])) }))
      .map((row) => ({ ...row, differs: new Set(row.values.filter((value) => value !== MISSING)).size > 1 }))
      .sort((a, b) => b.differs - a.differs);
    if (!rows.length) return emptyState(table, "No setting to show", "No name in config.yaml matches.");
    const heading = (run) => h("th", h("i.swatch", { "--run": run.colour }), run.name);
    const line = ({ key, values, differs }) =>
      h(
        differs ? "tr.differs" : "tr",
        h("th", key),
        values.map((value) => h("td", value)),
      );
    redraw(table, [rows, runs.map((run) => run.name)], () =>
      h("table", h("thead", h("tr", h("th", "Setting"), runs.map(heading))), h("tbody", rows.map(line))),
    );
  }

  return { element: h("section.scrolling", h("div.toolbar", search.element), table), refresh };
}
