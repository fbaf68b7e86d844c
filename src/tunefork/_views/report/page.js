"use strict";
// Text from the run reaches the document only through textContent and title.
const data = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const PAGE_ROWS = 20;
const RELOAD_MS = 5000;

function element(tag, text = "", className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

async function draw(box) {
  const { data: traces, layout } = data.panels[box.dataset.chart][box.dataset.panel];
  if (layout.meta?.narrowest) box.style.minWidth = `${layout.meta.narrowest}px`;
  // A finger on a plot must scroll the page, not zoom.
  if (matchMedia("(pointer: coarse)").matches) layout.dragmode = false;
  const height = layout.height;
  delete layout.height;
  await Plotly.newPlot(box, traces, layout, {
    responsive: true,
    displaylogo: false,
    showTips: false,
    displayModeBar: box.clientWidth > 600 ? "hover" : false,
    modeBarButtons: [["toImage", "resetScale2d"]],
    toImageButtonOptions: { filename: box.dataset.chart, scale: 2 },
  });
  if (box.clientWidth > box.parentNode.clientWidth) {
    box.parentNode.after(element("p", "Scroll sideways for the other axes.", "note"));
  }
  // A legend of several lines would squeeze the plot.
  const legend = box.querySelector(".legend")?.getBoundingClientRect().height ?? 0;
  if (legend > 40) {
    box.style.height = `${height + legend - 30}px`;
    await Plotly.Plots.resize(box);
  }
}

async function drawAll() {
  for (const box of document.querySelectorAll(".plot")) {
    // The page answers clicks and scrolls between plots.
    await new Promise((resume) => setTimeout(resume));
    await draw(box);
  }
  document.body.dataset.drawn = "all";
}

const COMPARISONS = {
  "<": (a, b) => a < b,
  "<=": (a, b) => a <= b,
  ">": (a, b) => a > b,
  ">=": (a, b) => a >= b,
};

// A word is text to find anywhere in the row, or a test of one column such as lr<0.01 or act=relu.
function testFor(word, columns) {
  const [, name, sign, wanted] = word.match(/^(.+?)(<=|>=|!=|<|>|=)(.*)$/) ?? [];
  const names = columns.map((column) => column.toLowerCase());
  let at = names.indexOf(name);
  if (at < 0) at = names.findIndex((column) => column.endsWith(`/${name}`));
  if (at < 0) return (row) => row.text.includes(word);
  if (!wanted) return () => true;
  const number = Number(wanted);
  if (sign in COMPARISONS) return ({ cells }) => cells[at][1] != null && COMPARISONS[sign](cells[at][1], number);
  return ({ cells }) => (cells[at][0].toLowerCase() === wanted || cells[at][1] === number) === (sign === "=");
}

function showTrials({ columns, rows }) {
  const table = byId("trial-table");
  const view = { column: null, direction: 1, limit: PAGE_ROWS };
  const numeric = columns.map((_, at) => rows.some((row) => row.cells[at].length > 1));
  const filled = columns.map((_, at) => rows.some((row) => row.cells[at][0] !== ""));
  // Many of Ray's folders record no status.
  if (rows.every((row) => row.status === "unknown")) {
    filled[columns.lastIndexOf("status", 3)] = false;
    byId("status").hidden = true;
  }
  const words = new Intl.Collator(undefined, { numeric: true });
  for (const row of rows) {
    row.text = [...row.cells.map((cell) => cell[0]), row.note, row.error].join("\n").toLowerCase();
  }

  // Blanks and NaN go last in both directions.
  function compare(first, second) {
    const [a, b] = [first.cells[view.column], second.cells[view.column]];
    const kind = (cell) => (cell[1] != null ? 0 : cell[0] ? 1 : 2);
    return kind(a) - kind(b) || view.direction * (kind(a) ? words.compare(a[0], b[0]) : a[1] - b[1]);
  }

  function lines(row) {
    const line = element("tr", "", row.cells[0][1] === 1 ? "trial best" : `trial ${row.status}`);
    row.cells.forEach(([text, number], at) => {
      if (!filled[at]) return;
      const cell = line.appendChild(element("td", text, numeric[at] ? "number" : ""));
      cell.title = text === row.status ? row.note : (number ?? text);
    });
    if (!row.error) return [line];
    line.classList.add("explained");
    const reason = element("tr", "", "reason");
    const cell = Object.assign(reason.insertCell(), { colSpan: line.cells.length });
    cell.appendChild(element("details")).append(element("summary", row.note), element("pre", row.error));
    return [line, reason];
  }

  function update() {
    const query = byId("filter").value.toLowerCase().replace(/\s*(<=|>=|!=|<|>|=)\s*/g, "$1");
    const tests = query.split(/\s+/).filter(Boolean).map((word) => testFor(word, columns));
    const status = byId("status").value;
    const found = rows.filter((row) => (!status || row.status === status) && tests.every((test) => test(row)));
    if (view.column !== null) found.sort(compare);
    table.tBodies[0].replaceChildren(...found.slice(0, view.limit).flatMap(lines));
    const [shown, matching, all] = [Math.min(view.limit, found.length), found.length, rows.length].map((number) =>
      number.toLocaleString("en"),
    );
    byId("count").textContent =
      matching === all ? `Showing ${shown} of ${all}.` : `Showing ${shown} of ${matching} that match, among ${all}.`;
    byId("more").hidden = found.length <= view.limit;
  }

  const head = table.tHead.insertRow();
  columns.forEach((name, at) => {
    if (!filled[at]) return;
    const cell = Object.assign(head.appendChild(element("th", "", numeric[at] ? "number" : "")), { scope: "col" });
    cell.appendChild(element("button", name)).onclick = () => {
      view.direction = view.column === at ? -view.direction : 1;
      view.column = at;
      for (const other of head.cells) other.removeAttribute("aria-sort");
      cell.setAttribute("aria-sort", view.direction > 0 ? "ascending" : "descending");
      update();
    };
  });
  byId("filter").oninput = byId("status").onchange = () => {
    view.limit = PAGE_ROWS;
    update();
  };
  byId("more").onclick = () => {
    view.limit *= 4;
    update();
  };
  update();
}

function download(name) {
  const href = URL.createObjectURL(new Blob([data.downloads[name]], { type: "text/csv" }));
  Object.assign(element("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60000);
}

// A reload would undo the reader's zoom, sort or filter, so using the page turns it off, visibly.
function follow(box) {
  for (const kind of ["mousedown", "input"]) {
    const stop = ({ target }) => (box.checked &&= !target.closest(".plot, #trials, details"));
    document.addEventListener(kind, stop, true);
  }
  setInterval(() => box.checked && !document.hidden && location.reload(), RELOAD_MS);
}

if (byId("trial-table")) showTrials(data.table);
for (const button of document.querySelectorAll("[data-download]")) {
  button.onclick = () => download(button.dataset.download);
}
drawAll().then(() => byId("follow") && follow(byId("follow")));
