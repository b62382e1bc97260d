
// The table of the passes that changed the graph.

const MOST_OPS = 4; // in a cell, until it is opened

function tally(counts) {
  const listed = (some) => some.flatMap(([op, n], i) => [i && ", ", `${n}\u00a0`, element("bdi", "", op.slice(0, 80))]);
  if (counts.length <= MOST_OPS) return listed(counts);
  const rest = ` and ${counts.length - MOST_OPS + 1} more types`;
  const first = element("summary", "", ...listed(counts.slice(0, MOST_OPS - 1)), rest);
  return [element("details", "", first, ...listed(counts.slice(MOST_OPS - 1)))];
}

const milliseconds = (pass) => `${(pass.seconds * 1000).toFixed(1)} ms`;

function passRow(pass) {
  const choice = button("", () => stepTo(pass.stage), pass.name ?? "as loaded");
  return element(
    "tr",
    "",
    element("td", "", Object.assign(choice, { value: pass.stage })),
    element("td", "number", number(pass.nodes)),
    element("td", "number", pass.name && milliseconds(pass)),
    element("td", "added", ...tally(pass.added)),
    element("td", "removed", ...tally(pass.removed)),
  );
}

function showPasses() {
  const isIdle = (pass, index) => pass.stage === facts.passes[index - 1]?.stage;
  const idle = facts.passes.filter(isIdle);
  byId("passes").querySelector("tbody").append(...facts.passes.filter((p) => !idle.includes(p)).map(passRow));
  byId("idle").append(
    element("summary", "", `Passes that changed no box: ${idle.length}`),
    idle.map((pass) => `${pass.name} (${milliseconds(pass)})`).join(", "),
  );
  byId("passes").hidden = !facts.passes.length;
}

function showPassChoice() {
  for (const choice of byId("passes").querySelectorAll("button")) {
    choice.ariaPressed = +choice.value === state.stage;
    if (+choice.value === state.stage) reveal(choice.closest("tr"), byId("passes"));
  }
}
