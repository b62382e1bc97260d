
// All that is known of the selected node.

const MOST_DETAILS = 50;
const mono = (text) => text && element("span", "name", text);

function linkTo(node) {
  const op = node && element("b", "", fullOp(node).slice(0, 80));
  return node && button("", () => jump(node), op, " ", element("bdi", "", tail(node.name ?? "", 24)));
}

function section(title, items, render) {
  if (!items?.length) return null;
  const rows = (some) => some.map((item) => element("li", "", ...render(item)));
  const list = element("ul", "", ...rows(items.slice(0, MOST_DETAILS)));
  if (items.length > MOST_DETAILS) {
    const open = () => list.replaceChildren(...rows(items));
    list.append(element("li", "", button("", open, `and ${number(items.length - MOST_DETAILS)} more`)));
  }
  return element("section", "", element("h3", "", title), list);
}

function originRow([relation, id]) {
  if (typeof id === "string") return ["Inlined from ", mono(id)];
  const isGone = lifetimes.get(id).last < state.stage;
  const verb = { copy: "Copy of", for: isGone ? "Replaces" : "Built for", gradient: "Gradient of" }[relation];
  return [`${verb} `, linkTo(nodeNear(id, state.stage))];
}

// Where the node came from, and what came of it.
function lineageSections(node) {
  const { heirs, gradient } = descendants(node.id);
  const became = together(heirs, Math.max(state.stage, node.last + 1));
  const linked = (other) => [linkTo(other)];
  return [
    section("Origin", ancestry(node.id), originRow),
    became.length ? section("Became", became, linked) : section("Built for it", together(heirs, state.stage), linked),
    section("Its gradient", together(gradient, state.stage), linked),
  ];
}

const nesting = (node) => (node?.inside ? [node, ...nesting(holderOf(node))] : []);

function showDetails() {
  const node = state.node;
  if (!node) return;
  const valueRow = ({ port, name, type, contents, from }) => [
    port && element("span", "port", port),
    name ? mono(name) : element("i", "", "left out"),
    mono(contents ? `${type} = ${contents}` : type),
    linkTo(graphAt(node.stage).get(from)),
  ];
  const placeRow = (inner) => [element("bdi", "", inner.inside[0]), holderOf(inner) && " of ", linkTo(holderOf(inner))];
  const story = [
    node.first > 0 && `Added by ${passOf(node.first)}.`,
    node.last < LAST_STAGE && `Removed by ${passOf(node.last + 1)}.`,
    node.role && `Lowering made it, as: ${node.role}.`,
  ];
  const waiting = (edges) => edges.filter((edge) => edge.why);
  const parts = [
    element("h2", "", fullOp(node)),
    element("div", "", mono(node.name), ...tagsOf(node)),
    element("div", "", story.filter(Boolean).join(" ")),
    section("Breaks the policy", node.denied, (reason) => [reason]),
    section("Inside", nesting(node), placeRow),
    ...lineageSections(node),
    section("Effects", node.effects, (effect) => [effect]),
    section("Runs after", waiting(node.above), (e) => [linkTo(e.from), element("span", "", e.why)]),
    section("Runs before", waiting(node.below), (e) => [linkTo(e.to), element("span", "", e.why)]),
    section("Attributes", node.attributes, (attribute) => [mono(attribute)]),
    section("Inputs", node.inputs, valueRow),
    ...(node.bodies ?? []).flatMap(({ label, inputs, results }) => [
      section(`Inputs of ${label}`, inputs, valueRow),
      section(`Results of ${label}`, results, valueRow),
    ]),
    section("Outputs", node.outputs, valueRow),
    section("Used by", node.below.filter((edge) => !edge.why), (edge) => [linkTo(edge.to)]),
  ];
  byId("details").replaceChildren(...parts.filter(Boolean));
  byId("details").scrollTop = 0;
}
