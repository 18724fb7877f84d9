// The ticked runs' configurations side by side, with what differs first.

import { askRun } from "./api.js";
import { input } from "./controls.js";
import { emptyState, h, redraw } from "./dom.js";
import { isTicked, swatch } from "./runs.js";
import { get } from "./state.js";

export function settingsView() {
  const search = input("setting", "Find a setting", { type: "search", placeholder: "such as optim.lr" });
  const [table, problems] = [h("div.settings"), h("div.problems")];

  async function refresh(runs, wait) {
    search.sync();
    const read = (run) =>
      askRun(run, "settings").then(
        (config) => ({ ...run, config, error: !Object.keys(config).length && `${run.name} has no config.yaml.` }),
        (error) => ({ ...run, error: error.message }),
      );
    const ticked = await wait(Promise.all(runs.filter(isTicked).map(read)));
    const errors = ticked.map((run) => run.error).filter(Boolean);
    redraw(problems, errors, () => errors.map((error) => h("p.bad", error)));
    const shown = ticked.filter((run) => !run.error);
    const text = (value) => (value === undefined || typeof value === "string" ? value : JSON.stringify(value));
    const rows = [...new Set(shown.flatMap((run) => Object.keys(run.config)))]
      .filter((key) => key.toLowerCase().includes(get("setting").toLowerCase()))
      .map((key) => ({ key, values: shown.map((run) => text(run.config[key])) }))
      .map((row) => ({ ...row, differs: new Set(row.values).size > 1 }))
      .sort((a, b) => b.differs - a.differs);
    if (!ticked.length) return emptyState(table, "No run is ticked", "Tick some under Curves to see their settings.");
    if (!rows.length) return emptyState(table, "No setting to show", "No name in config.yaml matches.");
    const heading = (run) => h("th", swatch(run), run.name);
    const cell = (value) => (value === undefined ? h("td.absent", "not set") : h("td", value));
    const line = ({ key, values, differs }) => h(differs ? "tr.differs" : "tr", h("th", key), values.map(cell));
    redraw(table, [rows, shown.map((run) => run.name)], () =>
      h("table", h("thead", h("tr", h("th", "Setting"), shown.map(heading))), h("tbody", rows.map(line))),
    );
  }

  return { element: h("section.scrolling", h("div.toolbar", search.element), problems, table), refresh };
}
