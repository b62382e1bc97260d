
// What the views share. Names come from users' files, so they only ever become text nodes.

const byId = (id) => document.getElementById(id);
const formatted = (count) => count.toLocaleString("en");

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children.filter(Boolean));
  return made;
}

function button(className, onclick, ...children) {
  return Object.assign(element("button", className, ...children), { onclick });
}

// Scrolls a row into view. Unlike scrollIntoView, this leaves the page itself where it is.
function reveal(row, scroller) {
  const [inner, outer] = [row.getBoundingClientRect(), scroller.getBoundingClientRect()];
  scroller.scrollTop += Math.min(inner.top - outer.top, 0) + Math.max(inner.bottom - outer.bottom, 0);
}

const QUANTIZED_SINCE = facts.passes.find((pass) => pass.name === "quantize")?.snapshot;
const reasonForFloat32 = (node) => node.snapshot >= QUANTIZED_SINCE && facts.leftInFloat32[node.id];

// The first mark that fits a node gives its box a colour.
const MARKS = [
  ["removed", (node) => node.last < state.snapshot],
  ["denied", (node) => node.denied],
  ["unused", (node) => node.unused],
  ["float32", reasonForFloat32],
  ["effect", (node) => node.effects || isKind(node, "variable")],
  ["gradient", (node) => node.gradient],
  ["added", (node) => node.first > 0 && !node.gradient],
  ["altered", isAltered],
];
const marksOf = (node) => MARKS.filter(([, fits]) => fits(node)).map(([mark]) => mark);
const tagsOf = (node) => marksOf(node).map((mark) => element("span", `tag ${mark}`, mark));

const fullOp = (node) => (node.domain ? `${node.domain}::${node.op}` : node.op);
// Where room is short, the domain is cut and the op's name stays whole.
const opLine = (node) =>
  element("span", "op", node.domain && element("bdi", "domain", `${node.domain}::`), element("b", "", node.op));

// A line may break after the domain, so that it need not break within the op's name.
const opText = (node) => [node.domain && `${node.domain}::`, node.domain && element("wbr"), node.op];

const nameLine = (node) => element("span", "name", shortName(node) || "\u00a0");

// A label such as "If then", "Loop body", "backward", or the name of a function.
function scopeOf(node) {
  const [holder, label] = [holderOf(node), node.inside?.[0].replace(/_branch$| model$/, "")];
  if (isKind(holder, "function")) return holder.name;
  return holder ? `${holder.op} ${label}` : label;
}
