
// How the nodes of different snapshots are related: what each came from, and what came of it.

const originsOf = (id) => facts.origins[id] ?? []; // each is [relation, id]
const children = new Map();
for (const [id, links] of Object.entries(facts.origins)) {
  for (const [relation, parent] of links) {
    if (!children.has(parent)) children.set(parent, []);
    children.get(parent).push([relation, +id]);
  }
}

// A node that was made while its parent was still in use was only built around it.
const replaces = (child, parent) => lifetimes.get(child).first >= lifetimes.get(parent).end;

// Each step back to the user's own node. Of the sources of a fused op, the first is followed.
function ancestry(child) {
  const steps = originsOf(child).map(([relation, parent]) => ({ relation, parent, child }));
  return steps.length ? [...steps, ...ancestry(steps[0].parent)] : [];
}

// The ids, in any snapshot, of what replaces a node, was built around it, or computes its gradient.
function descendants(id) {
  const isForward = ([relation]) => relation !== "gradient";
  const withOffspring = (ids, fits) => {
    const found = new Set(ids);
    for (const parent of found) {
      for (const [, child] of (children.get(parent) ?? []).filter(fits)) found.add(child);
    }
    return found;
  };
  const direct = (children.get(id) ?? []).filter(isForward).map(([, child]) => child);
  const forward = withOffspring([id], isForward);
  const wasEverUsed = (each) => lifetimes.get(each).end > lifetimes.get(each).first;
  const line = (fits) => [...withOffspring(direct.filter(fits), isForward)].filter(wasEverUsed);
  return {
    replacements: line((child) => replaces(child, id)),
    builtAround: line((child) => !replaces(child, id)),
    gradient: [...withOffspring(forward, () => true)].filter((each) => !forward.has(each)),
  };
}

// Those of these nodes that are in use in the snapshot, or else in the first later one that uses any.
function inUseFrom(ids, snapshot) {
  for (; ids.length && snapshot <= LAST_SNAPSHOT; snapshot++) {
    const used = ids.filter((id) => lifetimes.get(id).first <= snapshot && snapshot < lifetimes.get(id).end);
    if (used.length) return used.map((id) => nodeNear(id, snapshot)).sort((a, b) => a.order - b.order);
  }
  return [];
}

// What stands for a node in another snapshot: itself, its last replacement, or an ancestor.
// If it has none of these, it is what stands for the nearest neighbour.
function counterpart(node, snapshot) {
  const graph = graphAt(snapshot);
  const present = (ids) => ids.map((id) => graph.get(id)).filter(Boolean);
  const near = new Set([node]);
  for (const each of near) {
    const found =
      graph.get(each.id) ??
      present(descendants(each.id).replacements).sort((a, b) => b.order - a.order)[0] ??
      present(ancestry(each.id).map((step) => step.parent))[0];
    if (found) return found;
    neighboursOf(each).forEach((other) => near.add(other));
  }
  return nodesAt(snapshot)[0];
}
