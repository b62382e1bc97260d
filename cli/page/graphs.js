
// The graph of each stage, and how nodes of different stages are related. Nothing here is drawn.
// A node is a box as one stage holds it. Its `id` is the same in all of them.

const facts = JSON.parse(document.getElementById("facts").textContent);
const LAST_STAGE = facts.stages.length - 1;
const NOT_ENFORCED = "(not enforced yet)";
const BY_DATA_FLOW = "(data flow)";

const lifetimes = new Map(); // of each box: the first and the last stage that holds it
facts.stages.forEach((stage, index) => {
  for (const at of stage) {
    const { id } = facts.boxes[at];
    lifetimes.set(id, { first: lifetimes.get(id)?.first ?? index, last: index });
  }
});
const passOf = (stage) => facts.passes.find((pass) => pass.stage === stage).name;
const graphs = [];

function graphAt(stage) {
  if (graphs[stage]) return graphs[stage];
  const nodes = new Map();
  for (const at of facts.stages[stage]) {
    const box = facts.boxes[at];
    const node = { ...box, ...lifetimes.get(box.id), stage, order: nodes.size, above: [], below: [] };
    const link = (id, kind, why) => {
      const edge = { from: nodes.get(id), to: node, kind, why };
      if (!edge.from) return;
      node.above.push(edge);
      edge.from.below.push(edge);
    };
    for (const [id, why] of box.after ?? []) {
      link(id, why.endsWith(NOT_ENFORCED) ? "loose" : why.endsWith(BY_DATA_FLOW) ? "data" : "held", why);
    }
    const operands = [...(box.inputs ?? []), ...(box.bodies ?? []).flatMap((body) => body.results)];
    for (const id of new Set(operands.map((operand) => operand.from))) link(id, "data");
    if (!nodes.has(box.id)) nodes.set(box.id, node);
  }
  return (graphs[stage] = nodes);
}

const nodesAt = (stage) => [...graphAt(stage).values()];
const neighboursOf = (node) => [...node.above.map((e) => e.from), ...node.below.map((e) => e.to)];
const holderOf = (node) => graphAt(node.stage).get(node.inside?.[1]);

// The box in this stage, or else in the nearest one that holds it.
function nodeNear(id, stage) {
  const { first, last } = lifetimes.get(id);
  return graphAt(Math.max(first, Math.min(last, stage))).get(id) ?? graphAt(last).get(id);
}

// What passes took out up to this stage, each node as it last was.
function removedBefore(stage) {
  const gone = [...lifetimes].filter(([, { last }]) => last < stage);
  return gone.map(([id]) => nodeNear(id, stage)).filter((node) => !node.terminal);
}

// Origins

const originsOf = (id) => facts.origins[id] ?? []; // [relation, id], or a path in place of the id
const children = new Map();
for (const [id, links] of Object.entries(facts.origins)) {
  for (const [relation, parent] of links) {
    if (!children.has(parent)) children.set(parent, []);
    children.get(parent).push([relation, +id]);
  }
}

// Each step back to the user's own node, as [relation, id]. Of a fused op's sources, one is followed.
function ancestry(id) {
  const links = originsOf(id);
  return links.length ? [...links, ...ancestry(links[0][1])] : [];
}

// The boxes that stand for a box, and those that compute its gradient, in any stage.
function descendants(id) {
  const follow = (found, fits) => {
    for (const parent of found) {
      for (const [relation, child] of children.get(parent) ?? []) if (fits(relation)) found.add(child);
    }
    return found;
  };
  const heirs = follow(new Set([id]), (relation) => relation !== "gradient");
  const gradient = [...follow(new Set(heirs), () => true)].filter((each) => !heirs.has(each));
  return { heirs: [...heirs].slice(1), gradient };
}

// Those of these boxes that the stage holds, or else the first later one that holds any.
function together(ids, stage) {
  for (; ids.length && stage <= LAST_STAGE; stage++) {
    const held = ids.filter((id) => lifetimes.get(id).first <= stage && stage <= lifetimes.get(id).last);
    if (held.length) return held.map((id) => nodeNear(id, stage)).sort((a, b) => a.order - b.order);
  }
  return [];
}

// What stands for a node in another stage: itself, its last heir, an ancestor, or a neighbour's.
function counterpart(node, stage) {
  const graph = graphAt(stage);
  const near = new Set([node]);
  for (const each of near) {
    const held = (ids) => ids.map((id) => graph.get(id)).filter(Boolean);
    const found =
      graph.get(each.id) ??
      held(descendants(each.id).heirs).sort((a, b) => b.order - a.order)[0] ??
      held(ancestry(each.id).map(([, id]) => id))[0];
    if (found) return found;
    neighboursOf(each).forEach((other) => near.add(other));
  }
  return nodesAt(stage)[0];
}
