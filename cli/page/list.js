
// The search field, the filters and the list of nodes.

const BATCH = 200; // rows that the list grows by
const isOrdered = (node) => [...node.above, ...node.below].some((edge) => edge.why);
const current = () => nodesAt(state.stage);
const FILTERS = {
  all: ["All", current],
  added: ["Added", () => current().filter((node) => node.first > 0)],
  removed: ["Removed", () => removedBefore(state.stage)],
  gradient: ["Gradient", () => current().filter((node) => node.gradient)],
  effect: ["Effects", () => current().filter((node) => marksOf(node).includes("effect"))],
  ordered: ["Ordered", () => current().filter(isOrdered)],
  denied: ["Denied", () => current().filter((node) => node.denied)],
};
let listed = [];
let cursor = -1; // the row from which keys move on. A search starts before the first.

function showFilters() {
  const sizes = Object.entries(FILTERS).map(([key, [, nodes]]) => [key, nodes().length]);
  const offered = sizes.filter(([key, size]) => size || key === "all");
  if (!offered.some(([key]) => key === state.filter)) state.filter = "all";
  byId("filters").replaceChildren(
    ...offered.map(([key, size]) => {
      const choose = () => {
        remember();
        state.filter = key;
        showList();
        if (listed.length) select(listed[0]);
      };
      return Object.assign(button(key, choose, `${FILTERS[key][0]} ${number(size)}`), { value: key });
    }),
  );
}

const namesOf = (values) => (values ?? []).map((value) => value.name);

function searchText(node) {
  const parts = () => [fullOp(node), node.name, placeOf(node), holderOf(node)?.name, node.effects];
  return (node.text ??= [parts(), namesOf(node.inputs), namesOf(node.outputs)].flat(2).join("\n").toLowerCase());
}

// Less is better. Only a weight's name gets as far as the inputs: any other value has a box.
function rank(node, query) {
  const alike = (text) => text?.toLowerCase() === query.toLowerCase();
  const fits = [
    node.name === query,
    namesOf(node.outputs).includes(query),
    namesOf(node.inputs).includes(query),
    alike(node.op) || alike(fullOp(node)),
    alike(node.name) || namesOf(node.outputs).some(alike),
    true,
  ];
  return fits.indexOf(true);
}

// Under All, a search also finds the nodes that passes took out.
function search(query) {
  const nodes = FILTERS[state.filter][1]();
  if (!query) return nodes;
  const words = query.toLowerCase().split(/\s+/);
  return [...nodes, ...(state.filter === "all" ? removedBefore(state.stage) : [])]
    .filter((node) => words.every((word) => searchText(node).includes(word)))
    .map((node) => [rank(node, query), node])
    .sort(([a], [b]) => a - b)
    .map(([, node]) => node);
}

function showList() {
  const query = byId("search").value.trim();
  listed = search(query);
  for (const chip of byId("filters").children) chip.ariaPressed = chip.value === state.filter;
  const where = state.filter === "all" ? "" : ` under ${FILTERS[state.filter][0]}`;
  byId("count").textContent = listed.length ? `${number(listed.length)} listed${where}` : `Nothing matches${where}.`;
  byId("list").replaceChildren();
  byId("list").scrollTop = 0;
  growList();
  markRow(query ? -1 : listed.indexOf(state.node));
}

function growList() {
  const start = byId("list").children.length;
  listed.slice(start, start + BATCH).forEach((node, index) => {
    const row = element("li", "", element("span", "line", opLine(node), ...tagsOf(node).slice(0, 2)), nameLine(node, 32));
    Object.assign(row, { id: `row${start + index}`, role: "option", onclick: () => jump(node) });
    byId("list").append(row);
  });
}

function markRow(index) {
  const list = byId("list");
  const row = list.children[index];
  cursor = row ? index : -1;
  list.querySelector("[aria-selected]")?.removeAttribute("aria-selected");
  list.setAttribute("aria-activedescendant", row?.id ?? "");
  row?.setAttribute("aria-selected", "true");
  if (row) reveal(row, list);
}

function moveInList(event) {
  const rows = { ArrowDown: 1, ArrowUp: -1, PageDown: 10, PageUp: -10, Enter: 0 }[event.key];
  if (!listed.length || rows === undefined) return;
  event.preventDefault();
  const to = Math.max(0, Math.min(listed.length - 1, cursor + rows));
  if (to >= byId("list").children.length) growList();
  if (rows) return stroll(listed[to]);
  jump(listed[to]);
  focusGraph();
}

byId("search").oninput = () => {
  state.filter = "all"; // a filter can narrow the matches afterwards
  showList();
};
byId("search").onfocus = () => byId("search").value && markRow(-1);
byId("search").onkeydown = byId("list").onkeydown = moveInList;
byId("list").onscroll = ({ target }) => {
  if (target.scrollTop + 2 * target.clientHeight > target.scrollHeight) growList();
};
document.onkeydown = (event) => {
  if (event.key === "/" && event.target !== byId("search")) {
    event.preventDefault();
    byId("search").select();
    byId("search").focus();
  }
};
