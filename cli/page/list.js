
// The search field, the filters and the list of nodes.

const BATCH = 200; // the list grows by so many rows as it is scrolled
const isOrdered = (node) => [...node.above, ...node.below].some((edge) => edge.why);
const currentNodes = () => nodesAt(state.snapshot);
const nodesThat = (fits) => () => currentNodes().filter(fits);
const FILTERS = {
  all: { title: "All", nodes: currentNodes },
  changes: { title: "Changes", nodes: () => changesUpTo(state.snapshot) },
  added: { title: "Added", nodes: nodesThat((node) => node.first > 0) },
  removed: { title: "Removed", nodes: () => removedBefore(state.snapshot) },
  gradient: { title: "Gradient", nodes: nodesThat((node) => node.gradient) },
  effect: { title: "Effects", nodes: nodesThat((node) => marksOf(node).includes("effect")) },
  ordered: { title: "Ordered", nodes: nodesThat(isOrdered) },
  float32: { title: "Float32 layers", nodes: nodesThat(reasonForFloat32) },
  denied: { title: "Denied", nodes: nodesThat((node) => node.denied) },
};
// The page opens on the first of these that lists anything.
const OPENING_FILTERS = ["denied", "float32", "changes", "effect"];
let listed = [];
let cursor = -1; // keys move on from this row. A search starts before the first.

function showFilters() {
  const sizes = Object.entries(FILTERS).map(([key, { nodes }]) => [key, nodes().length]);
  const offered = sizes.filter(([key, size]) => size || key === "all");
  if (!offered.some(([key]) => key === state.filter)) state.filter = "all";
  byId("filters").replaceChildren(
    ...offered.map(([key, size]) => {
      const choose = () => {
        state.filter = key;
        showList();
        if (listed.length) select(listed[0]);
      };
      const chip = button(key, () => navigate(choose), `${FILTERS[key].title} ${formatted(size)}`);
      return Object.assign(chip, { value: key });
    }),
  );
}

const namesOf = (values) => (values ?? []).map((value) => value.name);

function searchText(node) {
  const parts = () => [fullOp(node), node.name, scopeOf(node), holderOf(node)?.name, node.effects];
  return (node.text ??= [parts(), namesOf(node.inputs), namesOf(node.outputs)].flat(2).join("\n").toLowerCase());
}

// A lower rank is listed first. A match among the inputs serves weights, which have no box.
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
  const nodes = FILTERS[state.filter].nodes();
  if (!query) return nodes;
  const words = query.toLowerCase().split(/\s+/);
  return [...nodes, ...(state.filter === "all" ? removedBefore(state.snapshot) : [])]
    .filter((node) => words.every((word) => searchText(node).includes(word)))
    .map((node) => [rank(node, query), node])
    .sort(([a], [b]) => a - b)
    .map(([, node]) => node);
}

function showList() {
  const query = byId("search").value.trim();
  listed = search(query);
  for (const chip of byId("filters").children) chip.ariaPressed = chip.value === state.filter;
  const where = state.filter === "all" ? "" : ` under ${FILTERS[state.filter].title}`;
  byId("count").textContent = listed.length ? `${formatted(listed.length)} listed${where}` : `Nothing matches${where}.`;
  byId("list").replaceChildren();
  byId("list").scrollTop = 0;
  growList();
  markRow(query ? -1 : listed.indexOf(state.node));
}

function growList() {
  const start = byId("list").children.length;
  listed.slice(start, start + BATCH).forEach((node, index) => {
    const heading = element("span", "line", opLine(node), ...tagsOf(node).slice(0, 2));
    const home = functionOf(node) && element("span", "name", `in ${functionOf(node).name}`);
    const row = element("li", "", heading, nameLine(node), home);
    row.title = node.name?.slice(0, 400) ?? "";
    Object.assign(row, { id: `row${start + index}`, role: "option", onclick: () => jumpTo(node) });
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
  if (rows) return moveByKeyTo(listed[to]);
  jumpTo(listed[to]);
  focusGraph();
}

byId("search").oninput = () => {
  state.filter = "all"; // a filter can narrow the matches afterwards
  showList();
  updateAddress();
  // On a narrow screen the field stays in view while the page scrolls, and the list does not.
  if (byId("filters").getBoundingClientRect().top < byId("search").getBoundingClientRect().bottom) scrollTo(0, 0);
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
