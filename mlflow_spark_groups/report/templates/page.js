"use strict";
// Keys and errors reach the page only through textContent, so they stay text.
const PAGE = 25;
const $ = (selector) => document.querySelector(selector);

function add(parent, tag, text = "", className = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text, className }));
}

function readColumns() {
  const bytes = Uint8Array.from(atob($("#data").textContent), (letter) => letter.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

// Empty cells come last in both directions.
function sorter(column, direction) {
  const numeric = column.role.endsWith("number");
  const values = column.cells.map((cell) => (numeric && cell !== null ? +cell.replace("inf", "Infinity") : cell));
  const empty = values.map((value) => value === null || Number.isNaN(value));
  return (a, b) => empty[a] - empty[b] || direction * ((values[a] > values[b]) - (values[a] < values[b]));
}

function addCell(line, { role, cells }, row) {
  const text = cells[row];
  if (role === "status") add(add(line, "td"), "span", text, `status ${text}`);
  else if (text === null && role.startsWith("key")) add(line, "td", "(null)", "null");
  else add(line, "td", text ?? "", role);
}

readColumns().then((columns) => {
  const statuses = columns.find((column) => column.role === "status").cells;
  const searched = columns.filter((column) => column.role !== "number");
  const shown = (column, row) => column.cells[row] ?? (column.role.startsWith("key") ? "(null)" : "");
  const texts = statuses.map((_, row) => searched.map((column) => shown(column, row)).join("\n").toLowerCase());
  const order = statuses.map((_, row) => row);
  let found = order;
  let first = 0;

  function show(start) {
    first = start;
    const rows = found.slice(first, first + PAGE);
    $("#groups tbody").replaceChildren();
    for (const row of rows) {
      const line = add($("#groups tbody"), "tr");
      for (const column of columns) addCell(line, column, row);
    }
    const [from, to, total] = [first + 1, first + rows.length, found.length].map((n) => n.toLocaleString("en"));
    $("#found").textContent = rows.length ? `${from} to ${to} of ${total}` : "No listed group matches";
    $("#previous").disabled = first === 0;
    $("#next").disabled = first + PAGE >= found.length;
  }

  function search() {
    const words = $("#search").value.toLowerCase().split(/\s+/);
    const status = $("#status").value;
    found = order.filter((row) => (!status || statuses[row] === status) && words.every((w) => texts[row].includes(w)));
    show(0);
  }

  const heads = add($("#groups thead"), "tr");
  for (const column of columns) {
    const head = add(heads, "th", "", column.role === "number" ? "number" : "");
    add(head, "button", column.name).onclick = () => {
      const descending = head.getAttribute("aria-sort") === "ascending";
      for (const other of heads.children) other.removeAttribute("aria-sort");
      head.setAttribute("aria-sort", descending ? "descending" : "ascending");
      order.sort(sorter(column, descending ? -1 : 1));
      search();
    };
  }
  $("#search").oninput = $("#status").onchange = search;
  $("#previous").onclick = () => show(first - PAGE);
  $("#next").onclick = () => show(first + PAGE);
  search();
});
