"use strict";
// Letters that Unicode does not take apart into a plain letter and an accent.
const PLAIN = { ß: "ss", æ: "ae", œ: "oe", ø: "o", ł: "l", đ: "d", ð: "d", þ: "th", ı: "i", ς: "σ" };

function fold(text) {
  return text.normalize("NFKD").toLowerCase().replace(/[\u0300-\u036f]/g, "")
    .replace(/[ßæœøłđðþıς]/g, (letter) => PLAIN[letter]).trim();
}

// The parts of a key that Python printed: ('YV', 7), or carrier='YV', flight=7.
function pythonParts(query) {
  const parts = query.replace(/^\((.*)\)$/, "$1").matchAll(/\s*(?:[^=,'"]+=)?(?:'([^']*)'|"([^"]*)"|([^,]+))/g);
  return [...parts].map(([, single, double, bare]) => single ?? double ?? (bare === "none" ? "(null)" : bare));
}

// `keys` has each row's key as a list of texts, and `details` its other text. The result takes a query, and gives
// two tests of a row: whether the query is its key or one part of it, and whether it contains every word.
function searcher(keys, details) {
  const parts = keys.map((key) => key.map(fold));
  const labels = parts.map((key) => key.join(" / "));
  return (typed) => {
    const query = fold(typed);
    const spellings = [query, query.replace(/\s*[/\t]\s*/g, " / "), pythonParts(query).join(" / ")].filter(Boolean);
    const words = query.split(/\s+/).filter((word) => word !== "/" || query === "/");
    return {
      isExact: (row) => spellings.some((text) => labels[row] === text || parts[row].includes(text)),
      contains: (row) => words.every((word) => labels[row].includes(word) || details(row).some((text) => text.includes(word))),
    };
  };
}

