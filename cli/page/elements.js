
// What the views share. Names come from users' files: they are only ever text nodes.

const byId = (id) => document.getElementById(id);
const number = (count) => count.toLocaleString("en");

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children.filter(Boolean));
  return made;
}

function button(className, onclick, ...children) {
  return Object.assign(element("button", className, ...children), { onclick });
}

// Unlike scrollIntoView, it leaves the page itself where it is.
function reveal(row, scroller) {
  const [inner, outer] = [row.getBoundingClientRect(), scroller.getBoundingClientRect()];
  scroller.scrollTop += Math.min(inner.top - outer.top, 0) + Math.max(inner.bottom - outer.bottom, 0);
}

const MARKS = [ // the first that fits gives a box its colour
  ["removed", (node) => node.last < state.stage],
  ["denied", (node) => node.denied],
  ["effect", (node) => node.effects || (node.terminal && node.op === "variable")],
  ["gradient", (node) => node.gradient],
  ["added", (node) => node.first > 0 && !node.gradient],
];
const marksOf = (node) => MARKS.filter(([, fits]) => fits(node)).map(([mark]) => mark);
const tagsOf = (node) => marksOf(node).map((mark) => element("span", `tag ${mark}`, mark));

const fullOp = (node) => (node.domain ? `${node.domain}::${node.op}` : node.op);
// Where room is short, the domain gives way.
const opLine = (node) =>
  element("span", "op", node.domain && element("bdi", "domain", `${node.domain}::`), element("b", "", node.op));

// Exporters' names are paths, which differ at their ends.
const tail = (text, room) => (text.length > room ? `…${[...text].slice(1 - room).join("")}` : text);
const nameLine = (node, room) => element("span", "name", tail(node.name || "\u00a0", room));

// Such as "If then", "Loop body" and "backward".
function placeOf(node) {
  const label = node.inside?.[0].replace(/_branch$| model$/, "");
  return label && (holderOf(node) ? `${holderOf(node).op} ${label}` : label);
}
