
// The page's state, the ways in which it changes, and the browser's Back and Forward.

// It opens on the graph before lowering, where control edges are still edges.
const lowering = facts.passes.findIndex((pass) => pass.name === "lower");
const state = {
  stage: facts.passes[lowering - 1]?.stage ?? 0,
  filter: "all",
  node: null, // of `stage`, or of an earlier one
  chosen: null, // the node that the user chose, for which `node` may stand in another stage
};

function select(node, chosen = node) {
  Object.assign(state, { node, chosen });
  if (node?.stage > state.stage) showStage(node.stage);
  const inGraph = byId("view").contains(document.activeElement);
  const inDetails = byId("details").contains(document.activeElement);
  showGraph();
  showDetails();
  markRow(listed.indexOf(node));
  if (inGraph) focusGraph();
  if (inDetails) byId("details").focus();
}

function showStage(stage) {
  state.stage = stage;
  showPassChoice();
  showFilters();
  showList();
}

// A click, Enter, or a run of arrow keys is one step for Back.

let isStrolling = false;
const place = () => ({ ...state, node: [state.node?.stage, state.node?.id], chosen: null, query: byId("search").value });

// Call it before a change. The new entry is filled in once that is made.
function remember() {
  history.replaceState(place(), "");
  history.pushState(null, "");
  queueMicrotask(() => history.replaceState(place(), ""));
  isStrolling = false;
}

function jump(node) {
  if (node !== state.node) remember();
  select(node);
}

function stroll(node) {
  if (!isStrolling) remember();
  isStrolling = true;
  select(node);
}

function stepTo(stage) {
  remember();
  showStage(stage);
  select(state.chosen && counterpart(state.chosen, stage), state.chosen);
}

onpopstate = ({ state: earlier }) => {
  if (!facts.stages[earlier?.stage]) return; // the file was written anew since
  const [stage, id] = earlier.node;
  isStrolling = false;
  state.filter = earlier.filter;
  byId("search").value = earlier.query;
  showStage(earlier.stage);
  select(graphAt(stage ?? 0).get(id) ?? current()[0]);
};

// The start

byId("summary").textContent = facts.summary.join(" ");
showPasses();
state.filter = ["denied", "added", "removed", "effect"].find((key) => FILTERS[key][1]().length) ?? "all";
showStage(state.stage);
select(listed.find((node) => !node.terminal && node.above.length) ?? listed[0]);
