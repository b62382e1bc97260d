
// The graph of each snapshot. A node is a box as one snapshot holds it, with its edges.
// Its `id` is the same in all snapshots. Nothing here draws.

const facts = JSON.parse(document.getElementById("facts").textContent);
const LAST_SNAPSHOT = facts.snapshots.length - 1;
const NOT_ENFORCED = "(not enforced yet)";
const BY_DATA_FLOW = "(data flow)";

// For each id: the `first` and the `last` snapshot that hold it, and its box in the first.
// From snapshot `end` on, a node is gone, or is unused and waits for a pass that removes it.
const lifetimes = new Map();
facts.snapshots.forEach((snapshot, index) => {
  for (const at of snapshot) {
    const box = facts.boxes[at];
    if (!lifetimes.has(box.id)) lifetimes.set(box.id, { first: index, end: index, firstBox: box });
    const lifetime = lifetimes.get(box.id);
    lifetime.last = index;
    if (!box.unused || index === LAST_SNAPSHOT) lifetime.end = index + 1;
  }
});
const passOf = (snapshot) => facts.passes.find((pass) => pass.snapshot === snapshot)?.name;
const graphs = [];

function graphAt(snapshot) {
  if (graphs[snapshot]) return graphs[snapshot];
  const nodes = new Map();
  for (const at of facts.snapshots[snapshot]) {
    const box = facts.boxes[at];
    const node = { ...box, ...lifetimes.get(box.id), snapshot, order: nodes.size, above: [], below: [] };
    const link = (id, kind, why) => {
      const edge = { from: nodes.get(id), to: node, kind, why };
      if (!edge.from) return; // a weight, or a result that feeds a loop's next iteration
      node.above.push(edge);
      edge.from.below.push(edge);
    };
    for (const [id, why] of box.after ?? []) {
      link(id, why.endsWith(NOT_ENFORCED) ? "unenforced" : why.endsWith(BY_DATA_FLOW) ? "data" : "control", why);
    }
    const operands = [...(box.inputs ?? []), ...(box.bodies ?? []).flatMap((body) => body.results)];
    for (const id of new Set(operands.map((operand) => operand.from))) link(id, "data");
    if (!nodes.has(box.id)) nodes.set(box.id, node);
  }
  return (graphs[snapshot] = nodes);
}

const nodesAt = (snapshot) => [...graphAt(snapshot).values()];
const neighboursOf = (node) => [...node.above.map((e) => e.from), ...node.below.map((e) => e.to)];
const holderOf = (node) => graphAt(node.snapshot).get(node.inside?.[1]);
const isKind = (node, kind) => Boolean(node?.rounded) && node.op === kind;

// The node itself if it lies in a body, and then each holder that lies in a body too.
const nesting = (node) => (node?.inside ? [node, ...nesting(holderOf(node))] : []);
const functionOf = (node) => nesting(node).map(holderOf).find((holder) => isKind(holder, "function"));

// The node in this snapshot. If it is not there: as it was made, or as it last was in use.
function nodeNear(id, snapshot) {
  const { first, last, end } = lifetimes.get(id);
  return graphAt(Math.max(first, snapshot > last ? end - 1 : snapshot)).get(id) ?? graphAt(last).get(id);
}

function removedBefore(snapshot) {
  const gone = [...lifetimes].filter(([, { last }]) => last < snapshot);
  return gone.map(([id]) => nodeNear(id, snapshot)).filter((node) => !node.rounded);
}

// The nodes that break the policy in a function, or in the functions that it calls.
function deniedInside(functionId, snapshot) {
  const called = new Set([functionId]);
  const denied = [];
  for (const id of called) {
    for (const node of nodesAt(snapshot).filter((each) => functionOf(each)?.id === id)) {
      if (node.calls !== undefined) called.add(node.calls);
      if (node.denied) denied.push(node);
    }
  }
  return denied;
}

// Variables. A pass turns their writes into data flow, so these look through all snapshots.

const idsOfBoxes = (fits) => [...new Set(facts.boxes.filter(fits).map((box) => box.id))];
const writersOf = (variableId) => idsOfBoxes((box) => box.writes === variableId);
const nextOutputOf = (variableId) => facts.boxes.findLast((box) => box.id === variableId && "next" in box)?.next;

// The id of the variable that a node is, writes, or is the next value of.
function variableOf(node) {
  if (isKind(node, "variable")) return node.id;
  return node.writes ?? facts.boxes.find((box) => box.next === node.id)?.id;
}
