"use strict";
const SVG = "http://www.w3.org/2000/svg";
const HINT = "Point at an element. A click keeps it lit.";

function make(tag, parent, properties) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

// An element is a subgroup's origin, plus a lane's origin, plus one offset along each axis.
function ownersOf(sheet, row, column) {
  const found = { subgroups: new Set(), lanes: new Set(), register: 0 };
  sheet.subgroups.forEach((outer, subgroup) => sheet.lanes.forEach((inner, lane) => {
    const down = sheet.offsets[0].indexOf(row - outer[0] - inner[0]);
    const across = sheet.offsets[1].indexOf(column - outer[1] - inner[1]);
    if (down < 0 || across < 0) return;
    found.subgroups.add(subgroup);
    found.lanes.add(lane);
    found.register = down * sheet.offsets[1].length + across;
  }));
  return { subgroups: [...found.subgroups], lanes: [...found.lanes], register: found.register };
}

function coordinatesOf(sheet, indices) {
  const coordinates = sheet.shape.map(() => 0);
  sheet.dims.forEach((dims, axis) => dims.reduceRight((rest, dim) => {
    coordinates[dim] = rest % sheet.shape[dim];
    return Math.floor(rest / sheet.shape[dim]);
  }, indices[axis]));
  return coordinates;
}

// Sorted numbers, as [start, length] pairs.
function runsOf(numbers) {
  const runs = [];
  for (const number of numbers) {
    const last = runs.at(-1);
    if (last && last[0] + last[1] === number) last[1]++;
    else runs.push([number, 1]);
  }
  return runs;
}

function listed(noun, numbers) {
  const words = runsOf(numbers).map(([start, length]) => length > 1 ? `${start}-${start + length - 1}` : start);
  return `${noun}${numbers.length > 1 ? "s" : ""} ${words.join(", ")}`;
}

function geometryOf(surface) {
  const [x, y, width, height] = ["x", "y", "width", "height"].map(name => Number(surface.getAttribute(name)));
  const rows = Number(surface.dataset.rows), columns = Number(surface.dataset.columns);
  const box = (row, column, down, across) => {
    const wide = across * width / columns;
    return `M${x + column * width / columns} ${y + row * height / rows}h${wide}v${down * height / rows}h${-wide}z`;
  };
  return { rows, columns, box };
}

// Veils all but one lane's elements, in each view of the tile.
function light(picture, sheet, subgroup, lane, element) {
  for (const surface of picture.querySelectorAll(".surface")) {
    const { rows, columns, box } = geometryOf(surface);
    const [down, across] = [rows, columns].map((size, axis) => runsOf(sheet.offsets[axis]
      .map(offset => offset + sheet.subgroups[subgroup][axis] + sheet.lanes[lane][axis])
      .filter(index => index < size)));
    const held = down.flatMap(([row, tall]) => across.map(([column, wide]) => box(row, column, tall, wide))).join("");
    const draw = (kind, outline, style) => {
      const path = document.createElementNS(SVG, "path");
      path.setAttribute("class", `lit ${kind}`);
      path.setAttribute("d", outline);
      path.setAttribute("style", `pointer-events:none;${style}`);
      picture.append(path);
    };
    draw("veil", box(0, 0, rows, columns) + held, "fill:var(--paper);fill-rule:evenodd;opacity:.66");
    draw("held", held, "fill:none;stroke:var(--ink)");
    if (element && element[0] < rows && element[1] < columns) {
      draw("pointed", box(...element, 1, 1), "fill:none;stroke:var(--bad);stroke-width:2.5");
    }
  }
}

function save(picture, name) {
  const blob = new Blob([new XMLSerializer().serializeToString(picture)], { type: "image/svg+xml" });
  const link = Object.assign(document.createElement("a"), { href: URL.createObjectURL(blob) });
  link.download = `${name.replace(/[^\w-]+/g, "_")}.svg`;
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 10000);
}

// Makes a tile answer the pointer and the keyboard. Returns a function that draws its state again.
function makePointable(figure, canvas, sheet) {
  const readout = document.createElement("output");
  canvas.after(readout);
  const asked = figure.dataset.lit ? figure.dataset.lit.split(",").map(Number) : null;
  let kept = null;

  function show(element) {
    const picture = canvas.firstElementChild;
    picture.querySelectorAll(".lit").forEach(path => path.remove());
    readout.className = element || asked ? "answer" : "";
    if (!element) {
      readout.textContent = asked ? `subgroup ${asked[0]} · lane ${asked[1]}` : HINT;
      if (asked) light(picture, sheet, ...asked);
      return;
    }
    const { subgroups, lanes, register } = ownersOf(sheet, ...element);
    const owner = `${listed("subgroup", subgroups)} · ${listed("lane", lanes)} · register ${register}`;
    const name = `${figure.dataset.name}[${coordinatesOf(sheet, element).join(", ")}]`;
    readout.textContent = `${name}: ${lanes.length ? owner : "nothing holds it"}`;
    if (lanes.length) light(picture, sheet, subgroups[0], lanes[0], element);
  }

  function under(event) {
    if (!event.target.matches(".surface")) return null;
    // getBoundingClientRect would include the stroke.
    const point = new DOMPoint(event.clientX, event.clientY).matrixTransform(event.target.getScreenCTM().inverse());
    const frame = event.target.getBBox(), { rows, columns } = geometryOf(event.target);
    const index = (at, length, size) => Math.max(0, Math.min(size - 1, Math.floor(at / length * size)));
    return [index(point.y - frame.y, frame.height, rows), index(point.x - frame.x, frame.width, columns)];
  }

  canvas.tabIndex = 0;
  canvas.addEventListener("pointermove", event => show(under(event) ?? kept));
  canvas.addEventListener("pointerleave", () => show(kept));
  canvas.addEventListener("click", event => {
    const element = under(event);
    show(kept = String(element) === String(kept) ? null : element);
  });
  canvas.addEventListener("keydown", event => {
    const step = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] }[event.key];
    if (event.key === "Escape") show(kept = null);
    if (!step) return;
    event.preventDefault();
    const { rows, columns } = geometryOf(canvas.querySelector(".surface"));
    const moved = (size, axis) => kept ? Math.max(0, Math.min(size - 1, kept[axis] + step[axis])) : 0;
    show(kept = [rows, columns].map(moved));
  });
  return () => show(kept);
}

function build(figure) {
  const template = document.getElementById(`picture-${figure.dataset.picture}`);
  const views = [...template.content.children];
  const tools = Object.assign(document.createElement("div"), { className: "tools" });
  const canvas = Object.assign(document.createElement("div"), { className: "canvas" });
  figure.prepend(tools, canvas);
  const redraw = template.dataset.sheet ? makePointable(figure, canvas, JSON.parse(template.dataset.sheet)) : () => {};
  // Room for the widest view, so that switching moves nothing.
  canvas.style.width = `${Math.max(...views.map(view => view.firstElementChild.getAttribute("width")))}px`;
  let current;
  const buttons = views.length > 1 ? views.map(view => make("button", tools, {
    textContent: view.dataset.view, onclick: () => choose(view),
  })) : [];
  function choose(view) {
    current = view.dataset.view;
    canvas.replaceChildren(view.firstElementChild.cloneNode(true));
    buttons.forEach((button, index) => button.setAttribute("aria-pressed", views[index] === view));
    redraw();
  }
  make("button", tools, {
    className: "save", textContent: "Save SVG",
    onclick: () => save(canvas.firstElementChild, `${figure.dataset.name}-${current}`),
  });
  choose(views[0]);
}

function buildOpen() {
  for (const figure of document.querySelectorAll("figure[data-picture]")) {
    if (!figure.querySelector(".canvas") && !figure.closest("details:not([open]), [hidden]")) build(figure);
  }
}

function makeTabs(holder) {
  const tabs = [...holder.children], bar = document.createElement("nav");
  holder.prepend(bar);
  const choose = name => {
    tabs.forEach(tab => tab.hidden = name !== null && tab.dataset.tab !== name);
    buttons.forEach((button, index) => button.setAttribute("aria-pressed", names[index] === name));
    holder.classList.toggle("all", name === null);
  };
  const names = tabs.length > 1 ? [...tabs.map(tab => tab.dataset.tab), null] : [];
  const buttons = names.map(name => make("button", bar, {
    textContent: name ?? "all", onclick: () => { choose(name); buildOpen(); },
  }));
  choose(tabs[0].dataset.tab);
}

document.querySelectorAll(".tabs").forEach(makeTabs);
document.addEventListener("toggle", buildOpen, true);
buildOpen();
