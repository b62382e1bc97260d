
// Keeps the page's state in its address, for Back, Forward, a reload and links.
// The address holds names and no ids, so it still fits after the page was written anew.

// Items that share a name are told apart by their position among their namesakes.
const passNamesakes = (name) => facts.passes.filter((pass) => (pass.name ?? "") === name);
const nodeNamesakes = (snapshot, op, name) => nodesAt(snapshot).filter((n) => n.op === op && (n.name ?? "") === name);
const numbered = (name, position) => (position || name.includes("~") ? `${name}~${position}` : name);

function unnumbered(text) {
  const [, name, position] = text.match(/^(.*?)(?:~(\d+))?$/s);
  return [name, +(position ?? 0)];
}

function nameOfSnapshot(snapshot) {
  const name = passOf(snapshot) ?? "";
  return numbered(name, Math.max(0, passNamesakes(name).findIndex((pass) => pass.snapshot === snapshot)));
}

function snapshotNamed(text) {
  if (text === null) return undefined;
  const [name, position] = unnumbered(text);
  return passNamesakes(name)[position]?.snapshot;
}

function currentAddress() {
  const { snapshot, filter, node } = state;
  const fields = { pass: nameOfSnapshot(snapshot), list: filter };
  if (byId("search").value) fields.search = byId("search").value;
  if (byId("depth").value !== DEFAULT_DEPTH) fields.depth = byId("depth").value;
  if (node) {
    const name = node.name ?? "";
    Object.assign(fields, { op: node.op, node: numbered(name, nodeNamesakes(node.snapshot, node.op, name).indexOf(node)) });
    if (node.snapshot !== snapshot) fields.from = nameOfSnapshot(node.snapshot);
  }
  return `#${new URLSearchParams(fields)}`;
}

// What the address does not say, or this page does not have, is undefined.
function readAddress() {
  const fields = new URLSearchParams(location.hash.slice(1));
  const snapshot = snapshotNamed(fields.get("pass"));
  const [name, position] = unnumbered(fields.get("node") ?? "");
  const home = snapshotNamed(fields.get("from")) ?? snapshot ?? openingSnapshot();
  return {
    snapshot,
    filter: Object.keys(FILTERS).find((key) => key === fields.get("list")),
    search: fields.get("search") ?? "",
    depth: [...byId("depth").options].find(({ value }) => value === fields.get("depth"))?.value,
    node: nodeNamesakes(home, fields.get("op"), name)[position],
  };
}

// Browsers refuse a page that changes its history too often: Safari, over 100 times in 10 seconds.
// A key that is held down would do that. So after a burst of writes, the next ones are spaced out.
const WRITE_BURST = 30;
const WRITE_INTERVAL = 170; // milliseconds
let busyUntil = 0;
let pendingWrite = null;

function cancelPendingWrite() {
  clearTimeout(pendingWrite);
  pendingWrite = null;
}

function writeAddress() {
  cancelPendingWrite();
  busyUntil = Math.max(busyUntil, performance.now()) + WRITE_INTERVAL;
  history.replaceState(null, "", currentAddress());
}

function updateAddress() {
  const delay = busyUntil - performance.now() - WRITE_BURST * WRITE_INTERVAL;
  if (delay <= 0) writeAddress();
  else pendingWrite ??= setTimeout(writeAddress, delay);
}

function addHistoryEntry() {
  if (pendingWrite) writeAddress();
  history.pushState(null, "");
}
