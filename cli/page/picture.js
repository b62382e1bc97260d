
// The picture of the graph around the selected node.

const DEFAULT_DEPTH = "2";
let drawn = new Map();
const focusGraph = () => byId("canvas").querySelector("[aria-current=true]").focus({ preventScroll: true });

function svg(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

function setPixels(target, lengths) {
  for (const [name, length] of Object.entries(lengths)) target.style[name] = `${length}px`;
}

function boxFor(node, shown) {
  const hidden = new Set(neighboursOf(node).filter((other) => !shown.includes(other))).size;
  const kinds = ["box", marksOf(node)[0], node.rounded && "rounded", holderOf(node) && "inner"];
  const box = button(
    kinds.filter(Boolean).join(" "),
    () => jumpTo(node),
    node.inside && element("bdi", "scope", scopeOf(node)),
    opLine(node),
    tagsOf(node)[0],
    nameLine(node),
    hidden > 0 && element("span", "more", `+${hidden}`),
  );
  box.title = `${fullOp(node)} ${node.name ?? ""}`.slice(0, 400);
  box.ariaCurrent = node === state.node;
  box.tabIndex = node === state.node ? 0 : -1;
  return box;
}

function pathsFor({ edge, route }) {
  if (edge.why && edge.kind === "data") return [];
  const { line, tip } = curve(route, edge.why ? 12 : 0);
  const kind = edge.kind + (edge.from === state.node || edge.to === state.node ? " near" : "");
  const why = edge.why ? [svg("title", {}, edge.why)] : [];
  return [svg("path", { class: kind, d: line }, ...why), svg("path", { class: `${kind} tip`, d: tip })];
}

function showGraph() {
  const [centre, canvas, view] = [state.node, byId("canvas"), byId("view")];
  if (!centre) return canvas.replaceChildren("The graph is empty.");
  const all = nodesAt(centre.snapshot);
  const shown = neighbourhood(all, centre, +byId("depth").value);
  const boxes = new Map(shown.map((node) => [node, boxFor(node, shown)]));
  canvas.replaceChildren(...boxes.values()); // the layout needs their widths
  const { slots, routes, width, height } = layOut(shown, (node) => boxes.get(node).offsetWidth);
  drawn = slots;
  for (const [node, at] of slots) {
    setPixels(boxes.get(node), { left: at.x - at.width / 2, top: at.y, height: BOX_HEIGHT });
  }
  setPixels(canvas, { width, height });
  canvas.prepend(svg("svg", { width, height, "aria-hidden": true }, ...routes.flatMap(pathsFor)));
  const { x, y } = slots.get(centre);
  view.scrollTo(x - view.clientWidth / 2, y + BOX_HEIGHT / 2 - view.clientHeight / 2);
  const failed = facts.passes.find((pass) => pass.failed && pass.snapshot === centre.snapshot);
  const after = centre.snapshot ? `After ${passOf(centre.snapshot)}` : "As loaded";
  const when = !facts.passes.length ? "The graph" : failed ? `Where ${failed.name} failed` : after;
  const older = centre.snapshot < state.snapshot ? ", an earlier graph" : "";
  const part = shown.length < all.length ? `: ${shown.length} of ${formatted(all.length)} boxes` : "";
  byId("caption").textContent = when + older + part;
}

function moveInGraph(event) {
  const here = drawn.get(state.node);
  const beside = (sign) =>
    [...drawn].filter(([, at]) => at.row === here.row && (at.x - here.x) * sign > 0).map(([n]) => n);
  const choices = {
    ArrowUp: () => state.node.above.map((edge) => edge.from),
    ArrowDown: () => state.node.below.map((edge) => edge.to),
    ArrowLeft: () => beside(-1),
    ArrowRight: () => beside(1),
  }[event.key];
  if (!choices || !here || event.altKey || event.metaKey) return;
  event.preventDefault();
  const distance = (node) => Math.hypot(drawn.get(node).x - here.x, drawn.get(node).y - here.y);
  const [nearest] = choices().filter((n) => drawn.has(n)).sort((a, b) => distance(a) - distance(b));
  if (nearest) moveByKeyTo(nearest);
}

byId("view").onkeydown = moveInGraph;
byId("depth").onchange = () => navigate(showGraph, { isNewStep: false });
