"use strict";
// Draws each case from the page's JSON. Text reaches the page only as text nodes, never as markup.

// The byte scales of html_pictures.py.
const TOP = 254, NOT_FINITE = 255, DECADES = 4, PROFILE_RANGE = [-10, 2];
const MEASURES = ["whole tensor", "worst frame", "worst channel"];
const dark = matchMedia("(prefers-color-scheme: dark)");

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}
const html = (name, attributes = {}, ...children) => fill(document.createElement(name), attributes, children);
const svg = (name, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", name), attributes, children);
const bytes = (text) => Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0));
const number = (value) => (value == null ? "not measured" : value ? value.toExponential(1) : "0");
const path = (points) => points.map(([x, y], i) => `${i ? "L" : "M"}${x.toFixed(1)} ${y.toFixed(1)}`).join("");
const caption = (title, text) => html("figcaption", {}, html("b", {}, title), ` ${text}`);
const muted = (text) => html("p", { class: "muted" }, text);

// A logarithmic axis over `values`. Zero lies on its bottom edge, and what is not a number on its top.
function logAxis(values, left, right, top, bottom) {
  const powers = values.filter((value) => value > 0).map(Math.log10);
  const low = Math.floor(Math.min(...powers, 0)), high = Math.max(Math.ceil(Math.max(...powers, low)), low + 1);
  const y = (value) =>
    value == null ? top : bottom - ((Math.max(Math.log10(value), low) - low) / (high - low)) * (bottom - top);
  const grid = [];
  for (let power = low; power <= high; power += Math.ceil((high - low) / ((bottom - top) / 22))) {
    const at = y(10 ** power);
    grid.push(svg("path", { class: "grid", d: path([[left, at], [right, at]]) }));
    grid.push(svg("text", { x: left - 6, y: at + 4, "text-anchor": "end" }, `1e${power}`));
  }
  return { y, grid };
}

const cross = (x, y) => svg("path", { class: "cross", d: `M${x - 5} ${y - 5}l10 10m0 -10l-10 10` });

function depthChart(rows, measure, chosen, width, choose) {
  const left = 42, right = width - 36, top = 8, bottom = 190;
  const of = (row, name) => row[name]?.[measure] ?? null;
  const names = ["error", "floor", "limit"];
  const { y, grid } = logAxis(rows.flatMap((row) => names.map((name) => of(row, name))), left, right, top, bottom);
  const step = (right - left) / rows.length, x = (index) => left + step * (index + 0.5);
  const known = (name) => rows.flatMap((row, i) => (of(row, name) == null ? [] : [[x(i), y(of(row, name))]]));
  const steps = (name) => known(name).flatMap(([at, level]) => [[at - step / 2, level], [at + step / 2, level]]);
  const limit = steps("limit"), floor = steps("floor");

  const chart = svg("svg", { height: bottom + 72, role: "img", "aria-label": "Error against depth" });
  if (floor.length) chart.append(svg("path", { class: "allowed", d: path([...limit, ...[...floor].reverse()]) }));
  chart.append(...grid, svg("path", { class: "error", d: path(known("error")) }));
  for (const [name, points] of Object.entries({ limit, floor })) {
    if (!points.length) continue;
    chart.append(svg("path", { class: name, d: path(points) }));
    chart.append(svg("text", { x: right + 5, y: points.at(-1)[1] + 4 }, name));
  }
  const every = Math.ceil(44 / step);
  rows.forEach((row, i) => {
    const level = y(of(row, "error")), bad = row.status.startsWith("FAIL");
    const dot = { class: row.status === "pass" ? "dot" : "doubt", cx: x(i), cy: level, r: Math.min(3.5, step / 2) };
    chart.append(bad ? cross(x(i), level) : svg("circle", dot));
    if ((i - chosen) % every === 0) {
      const label = row.name.length > 20 ? `…${row.name.slice(-19)}` : row.name;
      const place = step > 7 * label.length + 8
        ? { x: x(i), y: bottom + 18, "text-anchor": "middle" }
        : { transform: `translate(${x(i) + 3} ${bottom + 13}) rotate(-32)`, "text-anchor": "end" };
      chart.append(svg("text", { ...place, class: bad ? "bad" : "" }, label));
    }
    const told = names.map((name) => `${name} ${number(of(row, name))}`).join(", ");
    const box = { class: "tap", x: x(i) - step / 2, y: top, width: step, height: bottom - top };
    const target = svg("rect", box, svg("title", {}, `${row.name}: ${row.status}; ${told}`));
    target.toggleAttribute("aria-current", i === chosen);
    target.onclick = () => choose(i);
    chart.append(target);
  });
  if (!chart.querySelector("text[transform]")) chart.setAttribute("height", bottom + 24);
  return chart;
}

function profile(unit, { length, codes }, limit, width) {
  const [low, high] = PROFILE_RANGE, left = 42, right = width - 36, top = 8, bottom = 96;
  const values = [...bytes(codes)].map((code) =>
    code === NOT_FINITE ? null : code && 10 ** (low + (code / TOP) * (high - low)));
  const { y, grid } = logAxis([...values, limit], left, right, top, bottom);
  const x = (index) => left + (index / values.length) * (right - left);
  const line = values.flatMap((value, i) => [[x(i), y(value)], [x(i + 1), y(value)]]);
  const chart = svg("svg", { height: bottom + 18, role: "img", "aria-label": `Error by ${unit}` }, ...grid,
    svg("path", { class: "error", d: path(line) }),
    svg("text", { x: left, y: bottom + 14 }, `${unit} 0`),
    svg("text", { x: right, y: bottom + 14, "text-anchor": "end" }, `${length - 1}`));
  if (limit != null) {
    chart.append(svg("path", { class: "limit", d: path([[left, y(limit)], [right, y(limit)]]) }));
    chart.append(svg("text", { x: right + 5, y: y(limit) + 4 }, "limit"));
  }
  return html("figure", {}, caption(`By ${unit}`, "relative error"), chart);
}

// Each ramp changes steadily in lightness, so that it reads without colour too.
function ramps() {
  const heat = [[255, 250, 235], [253, 205, 130], [236, 118, 70], [170, 40, 95], [45, 12, 70]];
  return {
    error: dark.matches ? [[16, 14, 28], ...heat.slice(1, 4).reverse(), heat[0]] : heat,
    value: [[18, 32, 70], [48, 98, 150], [120, 165, 190], [205, 222, 222], [255, 253, 240]],
  };
}

// `code(x, y)` is a byte; one that marks a NaN is drawn in a chequer of black and green.
function painted(width, height, code, ramp, attributes) {
  const canvas = html("canvas", { width, height, ...attributes }), image = new ImageData(width, height);
  for (let y = 0; y < height; y++) {
    for (let x = 0; x < width; x++) {
      const at = (code(x, y) / TOP) * (ramp.length - 1), stop = Math.min(Math.floor(at), ramp.length - 2);
      const colour = code(x, y) === NOT_FINITE
        ? [0, (x + y) % 2 ? 90 : 255, 0]
        : ramp[stop].map((from, part) => from + (ramp[stop + 1][part] - from) * (at - stop));
      image.data.set([...colour, 255], 4 * (y * width + x));
    }
  }
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}

function heatMaps(maps) {
  const [across, down] = maps.grid, size = maps.size.toPrecision(2);
  const span = (cell, cells, length) => {
    const first = Math.floor((cell * length) / cells), last = Math.floor(((cell + 1) * length) / cells) - 1;
    return first === last ? ` ${first}` : `s ${first}-${last}`;
  };
  function figure(title, text, encoded, ramp, ends, value) {
    const codes = bytes(encoded), code = (x, y) => codes[x * down + (down - 1 - y)];
    const map = painted(across, down, code, ramp, { class: "map", role: "img", "aria-label": title });
    map.onmousemove = ({ offsetX, offsetY }) => {
      const cell = (offset, pixels, cells) => Math.max(0, Math.min(Math.floor((offset / pixels) * cells), cells - 1));
      const x = cell(offsetX, map.clientWidth, across), y = cell(offsetY, map.clientHeight, down);
      const shown = code(x, y) === NOT_FINITE ? "NaN or Inf" : `about ${value(code(x, y) / TOP)}`;
      map.title = `frame${span(x, across, maps.shape[0])}, channel${span(down - 1 - y, down, maps.shape[1])}: ${shown}`;
    };
    const key = html("div", { class: "scale" }, ends[0], painted(TOP + 1, 1, (x) => x, ramp, {}), ends[1]);
    return html("figure", {}, caption(title, text + (codes.includes(NOT_FINITE) ? "; green is NaN or Inf" : "")), map, key);
  }
  const error = (level) => number(10 ** (maps.high - DECADES * (1 - level)));
  const value = (level) => ((2 * level - 1) * maps.size).toPrecision(2);
  const tensor = (title, name) => figure(title, "mean in each cell", maps[name], ramps().value, [`-${size}`, size], value);
  return html("div", { class: "panels" },
    figure("Error", "largest in each cell", maps.error, ramps().error, [`≤ ${error(0)}`, error(1)], error),
    tensor("Expected", "expected"), tensor("Engine", "actual"));
}

function worstElements(rows) {
  const line = (cell, values) => html("tr", {}, ...values.map((value) => html(cell, {}, value)));
  const head = line("th", ["frame", "channel", "expected", "engine", "difference"]);
  return [html("h3", {}, "Worst elements"),
    html("div", { class: "scroll" }, html("table", { class: "worst" }, head, ...rows.map((row) => line("td", row))))];
}

function tapDetail({ picture, limit }, width) {
  if (!picture) return [muted("This report holds no picture of this tap: it has another shape, is missing, or did not fit.")];
  const each = width >= 534 ? (width - 14) / 2 : width;
  const profiles = html("div", { class: "panels" },
    profile("frame", picture.frames, limit?.[1], each), profile("channel", picture.channels, limit?.[2], each));
  if (!picture.maps) {
    return [profiles, muted("Goldens hold a few numbers for each frame and channel, not the tensors. These curves are " +
      "estimates, and there is no heat map; parity run --html draws one from the checkpoint.")];
  }
  const [frames, channels] = picture.maps.shape;
  return [muted(`${frames} frames run left to right, and ${channels} channels bottom to top.`),
    heatMaps(picture.maps), profiles, ...(picture.worst.length ? worstElements(picture.worst) : [])];
}

function menu(label, options, selected, onchange) {
  const select = html("select", { "aria-label": label }, ...options.map((option) => html("option", {}, option)));
  select.selectedIndex = selected;
  select.onchange = () => onchange(select.selectedIndex);
  return select;
}

function activate(section, rows) {
  const host = section.querySelector(".drawn"), lines = section.querySelectorAll(":scope > .scroll tbody tr");
  const shares = (row) => (row.error ?? []).map((error, i) => error / row.limit[i] || 0);
  const worst = rows.map((row) => Math.max(0, ...shares(row))), bad = rows.findIndex((row) => row.status !== "pass");
  let chosen = bad >= 0 ? bad : worst.indexOf(Math.max(...worst)), width = 0;
  // Start on a measure in which the first bad tap is seen to be over its limit.
  let measure = Math.max(0, shares(rows[chosen]).findIndex((share) => share > 1));

  const chart = html("div"), detail = html("div", { class: "detail" });
  const taps = menu("Tap", rows.map((row) => `${row.name}: ${row.status}`), chosen, choose);
  const measures = menu("Measure", MEASURES, measure, (index) => { measure = index; draw(); });
  const bar = (title, ...rest) => html("div", { class: "bar" }, html("h3", {}, title), ...rest);
  const key = html("span", { class: "muted" }, "relative L2 error;  ● passes,  ○ inconclusive,  ✕ fails;  click a tap to see it");
  host.append(bar("Error against depth", measures, key), chart, bar("Inside one tap", taps), detail);

  function draw() {
    if (!section.open) return;
    width = host.clientWidth;
    chart.replaceChildren(depthChart(rows, measure, chosen, width, choose));
    detail.replaceChildren(...tapDetail(rows[chosen], width));
    lines.forEach((line, index) => line.toggleAttribute("aria-current", index === chosen));
  }
  function choose(index) {
    taps.selectedIndex = chosen = index;
    draw();
  }
  lines.forEach((line, index) => {
    line.onclick = () => { choose(index); taps.scrollIntoView({ block: "nearest" }); };
  });
  section.addEventListener("toggle", draw);
  dark.addEventListener("change", draw);
  addEventListener("resize", () => host.clientWidth !== width && draw());
  draw();
}

JSON.parse(document.getElementById("data").textContent).forEach(({ rows }, index) => {
  const section = document.getElementById(`case-${index}`);
  if (rows.length) activate(section, rows);
  document.querySelector(`a[href="#case-${index}"]`)?.addEventListener("click", () => { section.open = true; });
});
