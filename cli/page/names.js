
// Shortens long names, so that no two nodes of one op read alike.
// Exporters' names are paths. The end of each stays, and so do the parts that tell it from others.

const WHOLE_NAME = 30; // a name with no more characters than this is not shortened
const NAME_END = 20;
const shortNames = new Map(); // by op, and then by name

// A number stays with the word before it, as in "layer.3/".
const partsOf = (name) => name.match(/(?:[^/._;]|.(?=\d)){1,16}[/._;]?|./gu);

// An entry is a name's `parts`, and the positions of those that are `kept`.
function entryFor(name) {
  const parts = partsOf(name);
  const room = name.length > WHOLE_NAME ? NAME_END : WHOLE_NAME;
  const kept = new Set([parts.length - 1]);
  let length = parts.at(-1).length;
  for (let at = parts.length - 2; at >= 0 && (length += parts[at].length) <= room; at--) kept.add(at);
  return { name, parts, kept };
}

function textOf({ parts, kept }) {
  const startsGap = (at) => at === 0 || kept.has(at - 1);
  return parts.map((part, at) => (kept.has(at) ? part : startsGap(at) ? "…" : "")).join("");
}

function groupedBy(items, keysOf) {
  const groups = new Map();
  for (const item of items) {
    for (const key of keysOf(item)) (groups.get(key) ?? groups.set(key, []).get(key)).push(item);
  }
  return groups;
}

// Entries that read alike each keep the first part in which they differ. Tells whether any did.
function keepDifferences(entries) {
  let hasGrown = false;
  for (const group of groupedBy(entries, (entry) => [textOf(entry)]).values()) {
    const differs = (part, at) => group.some((other) => other.parts[at] !== part);
    for (const { parts, kept } of group) {
      const at = parts.findIndex((part, index) => !kept.has(index) && differs(part, index));
      if (at < 0) continue;
      kept.add(at);
      hasGrown = true;
    }
  }
  return hasGrown;
}

// Entries that are still long lose their commonest words, as far as they stay apart.
function dropCommonWords(entries) {
  const texts = new Set(entries.map(textOf));
  const isLong = (entry) => textOf(entry).length > WHOLE_NAME;
  const wordsOf = ({ parts, kept }) => new Set(parts.slice(0, -1).filter((part, at) => kept.has(at) && !/\d/.test(part)));
  const byWord = [...groupedBy(entries.filter(isLong), wordsOf)].sort(([, a], [, b]) => b.length - a.length);
  for (const [word, holders] of byWord) {
    const long = holders.filter(isLong);
    const shorter = long.map(({ parts, kept }) => ({
      parts,
      kept: new Set([...kept].filter((at) => parts[at] !== word || at === parts.length - 1)),
    }));
    const fresh = new Set(shorter.map(textOf).filter((text) => !texts.has(text)));
    if (fresh.size < long.length) continue;
    fresh.forEach((text) => texts.add(text));
    long.forEach((entry, index) => (entry.kept = shorter[index].kept));
  }
}

function shorten(names) {
  const entries = names.map(entryFor);
  while (keepDifferences(entries));
  dropCommonWords(entries);
  return new Map(entries.map((entry) => [entry.name, textOf(entry)]));
}

function shortName({ op, name }) {
  if (!name || name.length <= WHOLE_NAME) return name ?? "";
  if (!shortNames.has(op)) {
    const named = facts.boxes.filter((box) => box.op === op && box.name);
    shortNames.set(op, shorten([...new Set(named.map((box) => box.name))]));
  }
  return shortNames.get(op).get(name);
}
