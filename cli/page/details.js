
// The panel that tells all that is known of the selected node.

const MOST_DETAILS = 50;
const mono = (text) => text && element("span", "name", text);

function linkTo(node) {
  return node && button("", () => jumpTo(node), element("b", "", ...opText(node)), " ", element("bdi", "", shortName(node)));
}

const linkRow = (node) => [linkTo(node)];

function section(title, items, render) {
  if (!items?.length) return null;
  const rows = (some) => some.map((item) => element("li", "", ...render(item)));
  const list = element("ul", "", ...rows(items.slice(0, MOST_DETAILS)));
  if (items.length > MOST_DETAILS) {
    const open = () => list.replaceChildren(...rows(items));
    list.append(element("li", "", button("", open, `and ${formatted(items.length - MOST_DETAILS)} more`)));
  }
  return element("section", "", element("h3", "", title), list);
}

function originRow({ relation, parent, child }) {
  const source = nodeNear(parent, state.snapshot);
  const isInlined = functionOf(source) && !functionOf(nodeNear(child, state.snapshot));
  const verbs = {
    copy: isInlined ? "Inlined from" : "Copy of",
    for: replaces(child, parent) ? "Replaces" : "Built for",
    gradient: "Gradient of",
  };
  return [`${verbs[relation]} `, linkTo(source)];
}

function story(node) {
  const isReplaced = descendants(node.id).replacements.length > 0;
  const [retiring, removing] = [node.end, node.last + 1].map((at) => at <= LAST_SNAPSHOT && passOf(at));
  const sentences = [node.first > 0 && `Added by ${passOf(node.first)}.`];
  if (removing && node.end > node.last) {
    sentences.push(`${isReplaced ? "Replaced" : "Removed"} by ${removing}.`);
  } else if (removing) {
    const start = node.end > node.first && `${isReplaced ? "Replaced" : "Disconnected"} by ${retiring}.`;
    sentences.push(start, `It lay unused until ${removing} removed it.`);
  }
  sentences.push(node.role && `It helps to write a control edge or an op of acdc's in plain ONNX, as: ${node.role}.`);
  return sentences.filter(Boolean).join(" ");
}

function lineageSections(node) {
  const { replacements, builtAround, gradient } = descendants(node.id);
  return [
    section("Origin", ancestry(node.id), originRow),
    section("Became", inUseFrom(replacements, Math.max(state.snapshot, node.end)), linkRow),
    section("Built for it", inUseFrom(builtAround, state.snapshot), linkRow),
    section("Its gradient", inUseFrom(gradient, state.snapshot), linkRow),
  ];
}

// A variable, its writers and the output for its next value all link to each other.
function variableSections(node) {
  const variable = variableOf(node);
  if (variable === undefined) return [];
  const others = (ids) => ids.filter((id) => id !== undefined && id !== node.id).map((id) => nodeNear(id, state.snapshot));
  const writerRow = (writer) => [linkTo(writer), writer.last < state.snapshot && element("span", "", `until ${passOf(writer.last + 1)}`)];
  const nextRow = (output) => [linkTo(output), output.above[0] && element("span", "", "from ", linkTo(output.above[0].from))];
  return [
    section("Variable", others([variable]), linkRow),
    section(node.writes === undefined ? "Written by" : "Also written by", others(writersOf(variable)), writerRow),
    section("Next value", others([nextOutputOf(variable)]), nextRow),
  ];
}

function functionSections(node) {
  const id = isKind(node, "function") ? node.id : node.calls;
  if (id === undefined) return [];
  return [
    section("Breaks the policy inside", deniedInside(id, node.snapshot), linkRow),
    id === node.id
      ? section("Called by", nodesAt(node.snapshot).filter((each) => each.calls === id), linkRow)
      : section("Calls", [graphAt(node.snapshot).get(id)], linkRow),
  ];
}

// These edges lead backwards, so the picture does not draw them.
function nextIterationInputs(node) {
  const isFedBack = (each) => each.order <= node.order && each.inputs?.some((value) => value.from === node.id);
  return node.inside ? nodesAt(node.snapshot).filter(isFedBack) : [];
}

function showDetails() {
  const node = state.node;
  if (!node) return;
  const valueRow = ({ port, name, type, declared, contents, from }) => [
    port && element("span", "port", port),
    name ? mono(name) : element("i", "", "left out"),
    type && element("span", "name", type, declared && " ", declared && element("i", "", "(declared)"), contents && ` = ${contents}`),
    linkTo(graphAt(node.snapshot).get(from)),
  ];
  const scopeRow = (inner) => [element("bdi", "", inner.inside[0]), holderOf(inner) && " of ", linkTo(holderOf(inner))];
  const waiting = (edges) => edges.filter((edge) => edge.why);
  const parts = [
    element("h2", "", ...opText(node)),
    element("div", "", mono(node.name), ...tagsOf(node)),
    element("div", "", story(node)),
    section("Breaks the policy", node.denied, (reason) => [reason]),
    section("Why it was not replaced", node.obstacle && [node.obstacle], (reason) => [reason]),
    section("Left in float32", reasonForFloat32(node) && [reasonForFloat32(node)], (reason) => [`Because ${reason}.`]),
    section("As loaded", isAltered(node) && earlierSettings(node), (setting) => [mono(setting)]),
    section("Inside", nesting(node), scopeRow),
    ...functionSections(node),
    ...variableSections(node),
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
    section("Feeds the next iteration", nextIterationInputs(node), linkRow),
  ];
  byId("details").replaceChildren(...parts.filter(Boolean));
  byId("details").scrollTop = 0;
}
