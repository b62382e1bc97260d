
// The table of the passes that changed the graph.

const MOST_OPS = 4; // a cell shows no more than this until it is opened

function opCounts(counts) {
  const listed = (some) => some.flatMap(([op, n], i) => [i && ", ", element("span", "count", `${n} `, element("bdi", "", op))]);
  if (counts.length <= MOST_OPS) return listed(counts);
  const rest = ` and ${counts.length - MOST_OPS + 1} more types`;
  const first = element("summary", "", ...listed(counts.slice(0, MOST_OPS - 1)), rest);
  return [element("details", "", first, ...listed(counts.slice(MOST_OPS - 1)))];
}

const duration = ({ seconds }) => (seconds < 1 ? `${(seconds * 1000).toFixed(1)} ms` : `${seconds.toFixed(1)} s`);

function passRow(pass) {
  const choice = button("", () => chooseSnapshot(pass.snapshot), pass.name ?? "as loaded");
  return element(
    "tr",
    "",
    element("td", "", Object.assign(choice, { value: pass.snapshot })),
    element("td", "number nodes", formatted(pass.nodes), pass.functionNodes && ` + ${formatted(pass.functionNodes)} in functions`),
    pass.failed ? element("td", "number denied", "failed") : element("td", "number", pass.name && duration(pass)),
    element("td", "added", ...opCounts(pass.added)),
    element("td", "removed", ...opCounts(pass.removed)),
  );
}

function showPasses() {
  const isIdle = (pass, index) => !pass.failed && pass.snapshot === facts.passes[index - 1]?.snapshot;
  const idle = facts.passes.filter(isIdle);
  byId("passes").querySelector("tbody").append(...facts.passes.filter((p) => !idle.includes(p)).map(passRow));
  byId("idle").append(
    element("summary", "", `Passes that left the graph as it was: ${idle.length}`),
    idle.map((pass) => `${pass.name} (${duration(pass)})`).join(", "),
  );
  byId("passes").hidden = !facts.passes.length;
}

function showPassChoice() {
  for (const choice of byId("passes").querySelectorAll("button")) {
    choice.ariaPressed = +choice.value === state.snapshot;
    if (+choice.value === state.snapshot) reveal(choice.closest("tr"), byId("passes"));
  }
}
