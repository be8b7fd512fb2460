// Keys and errors reach the page only through textContent, so they stay text.
const PAGE = 25;
const $ = (selector) => document.querySelector(selector);
const thousands = (count) => count.toLocaleString("en");

function add(parent, tag, text = "", className = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text, className }));
}

function readTable() {
  const bytes = Uint8Array.from(atob($("#data").textContent), (letter) => letter.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

// A column with `texts` holds positions in that list.
const cell = ({ cells, texts }, row) => (texts ? texts[cells[row]] ?? null : cells[row]);

// Empty cells come last in both directions.
function sorter(column, direction) {
  const parse = (text) => +text.replace("inf", "Infinity");
  const values = column.cells.map((_, row) => {
    const text = cell(column, row);
    if (text === null || !column.role.endsWith("number")) return text;
    return column.better === "closer to zero" ? Math.abs(parse(text)) : parse(text);
  });
  const empty = values.map((value) => value === null || Number.isNaN(value));
  return (a, b) => empty[a] - empty[b] || direction * ((values[a] > values[b]) - (values[a] < values[b]));
}

function addCell(line, role, text) {
  if (role === "status") add(add(line, "td"), "span", text, `status ${text}`);
  else if (text === null && role.startsWith("key")) add(line, "td", "(null)", "null");
  else if (text !== null && role.startsWith("share")) add(line, "td", `${+(100 * text).toPrecision(text < 0.1 ? 2 : 3)}%`, role);
  else add(line, "td", text ?? "", role);
}

readTable().then((table) => {
  const withRole = (start) => table.columns.filter((column) => column.role.startsWith(start));
  const [keys, [errors], [share]] = ["key", "error", "share"].map(withRole);
  const columns = table.columns.filter((column) => column !== errors);
  const sizes = columns.find((column) => column.name === "rows")?.cells ?? [];
  const [fallbacks, kept] = [new Set(table.fallbacks), new Set(table.kept)];
  const order = table.tags.map((_, row) => row);
  const worded = table.columns.filter((column) => column.texts).map(({ cells, texts }) => ({ cells, texts: texts.map(fold) }));
  const parse = searcher(
    order.map((row) => keys.map((column) => cell(column, row) ?? "(null)")),
    (row) => worded.map((column) => cell(column, row) ?? ""),
  );
  let found = order;
  let hidden = 0;
  let first = 0;
  let withSimilar = false;

  function addRow(body, row) {
    const line = add(body, "tr");
    for (const column of columns) {
      addCell(line, column.role, column.role === "status" && kept.has(row) ? "kept" : cell(column, row));
    }
    if (!errors || !cell(errors, row)) return;
    const below = Object.assign(add(add(body, "tr", "", "cause"), "td"), { colSpan: columns.length });
    add(add(below, "details"), "summary", cell(errors, row), "folded");
  }

  function show(start) {
    first = start;
    const rows = found.slice(first, first + PAGE);
    $("#groups tbody").replaceChildren();
    for (const row of rows) addRow($("#groups tbody"), row);
    const [from, to, total] = [first + 1, first + rows.length, found.length].map(thousands);
    const counts = rows.length ? `${from} to ${to} of ${total}` : "No listed group matches";
    $("#found").textContent = counts + (hidden ? `; the filters hide ${thousands(hidden)}` : "");
    $("#previous").disabled = first === 0;
    $("#next").disabled = first + PAGE >= found.length;
  }

  function search() {
    const [query, tag, least] = [$("#search").value.trim(), +$("#status").value, +$("#least").value];
    const showsFallbacks = $("#fallbacks").checked;
    const passes = (row) =>
      (!tag || table.tags[row] & tag) && (sizes[row] ?? 0) >= least && (showsFallbacks || !fallbacks.has(row));
    const { isExact, contains } = parse(query);
    const exact = order.filter(isExact);
    const similar = query ? order.filter((row) => !isExact(row) && contains(row)) : order;
    const offered = exact.length && !withSimilar ? similar.filter(passes).length : 0;
    const matches = exact.length && !withSimilar ? exact : exact.concat(similar);
    found = matches.filter(passes);
    hidden = query ? matches.length - found.length : 0;
    Object.assign($("#similar"), { hidden: !offered, textContent: `Show ${thousands(offered)} more with this text` });
    show(0);
  }

  const heads = add($("#groups thead"), "tr");
  for (const column of columns) {
    const isFigure = column === share || column.role === "number";
    const head = add(heads, "th", "", isFigure ? "number" : "");
    const button = add(head, "button", column.name);
    button.onclick = () => {
      const before = head.getAttribute("aria-sort");
      const descending = before ? before === "ascending" : isFigure && column.better !== "higher";
      for (const other of heads.children) other.removeAttribute("aria-sort");
      head.setAttribute("aria-sort", descending ? "descending" : "ascending");
      order.sort(sorter(column, descending ? -1 : 1));
      search();
    };
    if (column === share) button.click();
  }
  $("#search").oninput = () => {
    withSimilar = false;
    search();
  };
  $("#similar").onclick = () => {
    withSimilar = true;
    search();
  };
  $("#least").oninput = $("#status").onchange = $("#fallbacks").onchange = search;
  $("#previous").onclick = () => show(first - PAGE);
  $("#next").onclick = () => show(first + PAGE);
  search();
});
