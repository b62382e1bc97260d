
// Shortens long names, so that no two nodes of one op read alike.
// Exporters' names are paths. The end of each stays, and so do the parts that tell it from others.

const WHOLE_NAME = 30; // a name with no more characters than this is not shortened
const NAME_END = 20;
const shortNames = new Map(); // by op, and then by name

// A number stays with the word before it, as in "layer.3/".
const partsOf = (name) => name.match(/(?:[^/._;]|.(?=\d)){1,16}[/._;]?|./gu);

function shorten(names) {
  const entries = names.map((name) => {
    const parts = partsOf(name);
    const room = name.length > WHOLE_NAME ? NAME_END : WHOLE_NAME;
    const kept = new Set([parts.length - 1]);
    let length = parts.at(-1).length;
    for (let at = parts.length - 2; at >= 0 && (length += parts[at].length) <= room; at--) kept.add(at);
    return { name, parts, kept };
  });
  const text = ({ parts, kept }) => parts.map((part, at) => (kept.has(at) ? part : at && !kept.has(at - 1) ? "" : "…")).join("");
  for (let hasGrown = true; hasGrown; ) {
    hasGrown = false;
    const alike = new Map();
    for (const entry of entries) {
      entry.text = text(entry);
      if (!alike.has(entry.text)) alike.set(entry.text, []);
      alike.get(entry.text).push(entry);
    }
    for (const group of [...alike.values()].filter(({ length }) => length > 1)) {
      const differs = (part, at) => group.some((other) => other.parts[at] !== part);
      for (const { parts, kept } of group) {
        const at = parts.findIndex((part, index) => !kept.has(index) && differs(part, index));
        if (at >= 0) hasGrown = Boolean(kept.add(at));
      }
    }
  }
  return new Map(entries.map((entry) => [entry.name, entry.text]));
}

function shortName({ op, name }) {
  if (!name || name.length <= WHOLE_NAME) return name ?? "";
  if (!shortNames.has(op)) {
    const named = facts.boxes.filter((box) => box.op === op && box.name);
    shortNames.set(op, shorten([...new Set(named.map((box) => box.name))]));
  }
  return shortNames.get(op).get(name);
}
