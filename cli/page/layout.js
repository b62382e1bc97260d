"use strict";
// Chooses the part of a graph to draw, and lays it out in rows, from top to bottom.
// A node has `order`, its place in a topological order, and its edges in `above` and `below`.

const BOX_HEIGHT = 46;
const GAP = { x: 16, y: 34 };
const MARGIN = 24;
const WHOLE_GRAPH = 20; // a graph with no more nodes than this is drawn whole
const MOST_NODES = 60;
const MOST_NEIGHBOURS = 6;

// The ancestors and descendants of `centre`, up to `depth` edges away, and its siblings.
function neighbourhood(nodes, centre, depth) {
  if (nodes.length <= WHOLE_GRAPH) return nodes;
  const found = new Set([centre]);
  const widen = (frontier, side, end) =>
    frontier.flatMap((node) => {
      const fresh = new Set(node[side].map((edge) => edge[end]).filter((n) => !found.has(n)));
      const taken = [...fresh].slice(0, Math.min(MOST_NEIGHBOURS, MOST_NODES - found.size));
      taken.forEach((n) => found.add(n));
      return taken;
    });
  let up = [centre];
  let down = [centre];
  for (let step = 0; step < depth; step++) {
    up = widen(up, "above", "from");
    down = widen(down, "below", "to");
  }
  const siblings = (side, end, back, start) => {
    const next = centre[side].map((edge) => edge[end]).filter((node) => found.has(node));
    widen(next.filter((node) => node[back].length <= 3), back, start);
  };
  if (depth > 1) {
    siblings("below", "to", "above", "from");
    siblings("above", "from", "below", "to");
  }
  return [...found].sort((a, b) => a.order - b.order);
}

// Gives each node a slot {x, y, row}, and each edge a slot in every row that it touches.
function layOut(nodes, widthOf) {
  const slots = new Map(nodes.map((node) => [node, slot(0, widthOf(node))]));
  const edges = nodes.flatMap((node) => node.above.filter((edge) => slots.has(edge.from)));
  for (const { from, to } of edges) {
    slots.get(to).row = Math.max(slots.get(to).row, slots.get(from).row + 1);
  }
  for (const [node, own] of [...slots].reverse()) { // each moves down to just above its first user
    const rows = node.below.filter((edge) => slots.has(edge.to)).map((e) => slots.get(e.to).row);
    if (rows.length) own.row = Math.min(...rows) - 1;
  }
  const rows = [];
  const place = (each) => (rows[each.row] ??= []).push(each);
  slots.forEach(place);
  const routes = edges.map((edge) => {
    const route = [slots.get(edge.from)];
    const last = slots.get(edge.to);
    while (route.at(-1) !== last) {
      const row = route.at(-1).row + 1;
      const next = row === last.row ? last : slot(row, 0);
      if (next !== last) place(next);
      route.at(-1).neighbours.push(next);
      next.neighbours.push(route.at(-1));
      route.push(next);
    }
    return { edge, route };
  });
  rows.forEach((row) => spread(row, () => 0));
  for (let sweep = 0; sweep < 12; sweep++) {
    const downwards = sweep % 2 === 0;
    const pulls = (own, other) => sweep >= 8 || other.row < own.row === downwards;
    for (const row of downwards ? rows : [...rows].reverse()) {
      spread(row, (own) => mean(own.neighbours.filter((other) => pulls(own, other)), own.x));
    }
  }
  const all = rows.flat();
  const left = Math.min(...all.map((each) => each.x - each.width / 2));
  for (const each of all) {
    each.x += MARGIN - left;
    each.y = MARGIN + each.row * (BOX_HEIGHT + GAP.y);
  }
  const width = Math.max(...all.map((each) => each.x + each.width / 2)) + MARGIN;
  return { slots, routes, width, height: rows.length * (BOX_HEIGHT + GAP.y) - GAP.y + 2 * MARGIN };
}

function slot(row, width) {
  return { row, width, x: 0, y: 0, neighbours: [] };
}

function mean(slots, otherwise) {
  return slots.length ? slots.reduce((sum, each) => sum + each.x, 0) / slots.length : otherwise;
}

// Puts each slot of a row at its target. Slots that would overlap move as one block.
function spread(row, targetOf) {
  const targets = new Map(row.map((each) => [each, targetOf(each)]));
  row.sort((a, b) => targets.get(a) - targets.get(b));
  const blocks = [];
  let offset = 0;
  for (const each of row) {
    each.x = offset + each.width / 2;
    offset += each.width + GAP.x;
    let block = { slots: [each], shift: targets.get(each) - each.x };
    while (blocks.length && blocks.at(-1).shift > block.shift) {
      const before = blocks.pop();
      const slots = [...before.slots, ...block.slots];
      const total = before.shift * before.slots.length + block.shift * block.slots.length;
      block = { slots, shift: total / slots.length };
    }
    blocks.push(block);
  }
  for (const { slots, shift } of blocks) slots.forEach((each) => (each.x += shift));
}

// The SVG path of a route. It meets a box on the side that it comes from, so that arrows stay apart.
function curve(route, aside) {
  const attachment = (own, other) =>
    own.x + (own.width ? Math.max(-48, Math.min(48, (other.x - own.x) / 5)) + aside : 0);
  let d = "";
  let end = null;
  for (let index = 1; index < route.length; index++) {
    const [from, to] = [route[index - 1], route[index]];
    const [x, y] = [attachment(from, to), from.y + BOX_HEIGHT];
    end = [attachment(to, from), to.y];
    d += `${d ? "L" : "M"}${x} ${y}C${x} ${y + GAP.y * 0.6} ${end[0]} ${y} ${end[0]} ${to.y - 4}`;
  }
  return { line: `${d}v4`, tip: `M${end[0] - 3.5} ${end[1] - 6}l3.5 5l3.5 -5` };
}
