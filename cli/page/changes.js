
// What the passes changed, in the order in which it matters to the user.

// The settings in which a node differs from when it was loaded or made, as they were then.
// A node's shapes are left out, since they follow from those of the model's inputs.
function earlierSettings(node) {
  const settings = (box) => {
    const values = (box.outputs ?? box.inputs ?? []).map((value) => value.type ?? "?");
    const types = values.map((type) => (box.rounded && !box.inside ? type : type.split("[")[0]));
    return [types.includes("?") ? null : types.join(", "), (box.attributes ?? []).join(", ") || "no attributes"];
  };
  const now = settings(node);
  return settings(node.firstBox).filter((was, index) => was && now[index] && was !== now[index]);
}

const isAltered = (node) => (node.altered ??= node.first === 0 && earlierSettings(node).length > 0);

// What replaces a denied node comes first. The rest goes by pass, which puts the work that a flag
// asked for before the tidying. Within a pass: inputs and outputs, new nodes, removed nodes.
function rankOfChange(node, snapshot) {
  const isGone = node.last < snapshot;
  const stoodForDenied = ({ relation, parent }) => relation !== "gradient" && lifetimes.get(parent).firstBox.denied;
  const isRepair = !node.gradient && ancestry(node.id).some(stoodForDenied);
  const alteredAt = () => facts.snapshots.findIndex((_, at) => isAltered(graphAt(at).get(node.id) ?? node));
  const when = isGone ? node.end : node.first || alteredAt();
  return [node.op === "Constant", !isRepair, when, isGone, !node.rounded || holderOf(node) !== undefined];
}

const changes = [];

// The nodes that were added or altered up to this snapshot, and the user's own that were removed.
function changesUpTo(snapshot) {
  const byRank = ([a], [b]) => a.map((part, index) => part - b[index]).find(Boolean) ?? 0;
  return (changes[snapshot] ??= [
    ...nodesAt(snapshot).filter((node) => node.first > 0 || isAltered(node)),
    ...removedBefore(snapshot).filter((node) => node.first === 0),
  ]
    .map((node) => [rankOfChange(node, snapshot), node])
    .sort(byRank)
    .map(([, node]) => node));
}
