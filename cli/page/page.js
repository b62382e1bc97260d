
// The page's state, and the ways in which it changes.

const state = {
  snapshot: 0,
  filter: "all",
  node: null, // it lies in `snapshot`, or in an earlier one if a pass has removed it
  chosen: null, // the node that the user chose, for which `node` may stand in another snapshot
};

function select(node, chosen = node) {
  Object.assign(state, { node, chosen });
  if (node?.snapshot > state.snapshot) showSnapshot(node.snapshot);
  const inGraph = byId("view").contains(document.activeElement);
  const inDetails = byId("details").contains(document.activeElement);
  showGraph();
  showDetails();
  markRow(listed.indexOf(node));
  if (inGraph) focusGraph();
  if (inDetails) byId("details").focus({ preventScroll: true });
}

function showSnapshot(snapshot) {
  state.snapshot = snapshot;
  showPassChoice();
  showFilters();
  showList();
}

// A click, Enter, or a whole run of arrow keys is one step for Back and Forward.

let isInKeyRun = false;

function navigate(change, { isNewStep = true, byArrowKey = false } = {}) {
  if (isNewStep) addHistoryEntry();
  isInKeyRun = byArrowKey;
  change();
  updateAddress();
}

const jumpTo = (node) => navigate(() => select(node), { isNewStep: node !== state.node });
const moveByKeyTo = (node) => navigate(() => select(node), { isNewStep: !isInKeyRun, byArrowKey: true });

function chooseSnapshot(snapshot) {
  navigate(() => {
    showSnapshot(snapshot);
    select(state.chosen && counterpart(state.chosen, snapshot), state.chosen);
  });
}

// The page opens before `lower`, where a control edge is still one arrow, unless only that pass
// changed anything. After a failure it opens on the graph in which the rewrite stopped.
function openingSnapshot() {
  const before = facts.passes[facts.passes.findLastIndex((pass) => pass.name === "lower") - 1]?.snapshot;
  const hasEdges = before !== undefined && nodesAt(before).some(isOrdered);
  return !facts.failure && (before || hasEdges) ? before : LAST_SNAPSHOT;
}

function showAddress() {
  cancelPendingWrite();
  isInKeyRun = false;
  const { snapshot, filter, search, depth, node } = readAddress();
  byId("search").value = search;
  byId("depth").value = depth ?? DEFAULT_DEPTH;
  state.snapshot = snapshot ?? openingSnapshot();
  state.filter = filter ?? OPENING_FILTERS.find((key) => FILTERS[key].nodes().length) ?? "all";
  showSnapshot(state.snapshot);
  const isTelling = (each) => state.filter === "changes" || (!each.rounded && each.above.length);
  select(node ?? listed.find(isTelling) ?? listed[0] ?? currentNodes()[0]);
}

byId("summary").textContent = facts.summary?.join(" ") ?? "";
byId("failure").textContent = facts.failure ? `The rewrite failed: ${facts.failure}` : "";
showPasses();
showAddress();
onpopstate = showAddress;
