// Draws the totals, the charts and the table of verdicts for the chosen class and threshold.
const $ = id => document.getElementById(id);
const sum = numbers => numbers.reduce((a, b) => a + b, 0);
const percent = (part, whole) => whole ? `${(100 * part / whole).toFixed(1)}%` : "-";
const names = [...new Set(groups.map(group => group.name))];
const labelled = groups.some(group => group.kind !== "unlabelled");

// Scores and thresholds lie on a logarithmic axis, in steps of their third digit.
const ends = [...groups.flatMap(({levels}) => [levels[0][0], levels.at(-1)[0]]), ...saved.values()];
const low = 0.95 * Math.min(...ends), high = 1.05 * Math.max(...ends);
const along = score => Math.log(score / low) / Math.log(high / low);
const stops = [];
for (let x = +low.toPrecision(3); x <= high; x = +(x + 10 ** (Math.floor(Math.log10(x) + 1e-9) - 2)).toPrecision(3)) stops.push(x);
const SLIDER_STEPS = 2000;
let trial = null;

function add(parent, tag, attributes = {}, text = "") {
  const node = parent.appendChild(document.createElementNS(parent.namespaceURI, tag));
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.textContent = text;
  return node;
}

function count(some, threshold) {
  const result = {};
  for (const kind of ["good", "defective", "unlabelled"]) {
    const own = some.filter(group => group.kind === kind), levels = own.flatMap(group => group.levels);
    const above = threshold === null ? own.map(group => group.alarms) : levels.map(([x, n]) => x > threshold ? n : 0);
    result[kind] = {levels, total: sum(levels.map(([, n]) => n)), alarms: sum(above)};
  }
  return result;
}

// Each outcome's name, its count, the count that it is a share of, and what that counts.
function outcomes({good, defective, unlabelled}) {
  return labelled
    ? [["False alarms", good.alarms, good.total, `good ${unit}s`],
       ["Misses", defective.total - defective.alarms, defective.total, `anomalous ${unit}s`],
       ["Found", defective.alarms, defective.total, `anomalous ${unit}s`]]
    : [["Anomalous", unlabelled.alarms, unlabelled.total, `${unit}s`],
       ["Good", unlabelled.total - unlabelled.alarms, unlabelled.total, `${unit}s`]];
}

function drawTotals(counts) {
  $("totals").replaceChildren();
  for (const [name, part, whole, noun] of outcomes(counts).filter(outcome => outcome[2])) {
    const card = add($("totals"), "div", {}, name);
    add(card, "br");
    add(card, "b", {id: name.toLowerCase().replace(" ", "-")}, part);
    add(card, "span", {class: "quiet"}, ` of ${whole} ${noun} (${percent(part, whole)})`);
  }
}

function drawTable() {
  $("verdicts").replaceChildren();
  const head = add($("verdicts"), "tr");
  for (const text of ["Class", "Threshold", ...outcomes(count([], null)).map(([name]) => name)]) add(head, "th", {}, text);
  for (const name of names) {
    const row = add($("verdicts"), "tr"), counts = count(groups.filter(group => group.name === name), trial);
    const cells = outcomes(counts).map(([, part, whole]) => `${part} of ${whole}`);
    for (const text of [name, trial ?? savedFor([name]).map(x => x.toFixed(3)).join(", "), ...cells]) add(row, "td", {}, text);
  }
}

function drawHistogram(counts, cuts) {
  const svg = $("histogram"), bins = 72, x = score => 20 + 720 * along(score);
  svg.replaceChildren();
  for (let i = 0; i <= 6; i++) {
    const tick = +(low * (high / low) ** ((i + 0.3) / 6.6)).toPrecision(high / low > 2 ? 2 : 3);
    add(svg, "line", {class: "grid", x1: x(tick), x2: x(tick), y1: 10, y2: 244});
    add(svg, "text", {x: x(tick), y: 260, "text-anchor": "middle"}, tick);
  }
  for (const [kind, {levels}] of Object.entries(counts)) {
    const heights = Array(bins).fill(0);
    for (const [score, n] of levels) heights[Math.floor(bins * along(score))] += n;
    const tallest = Math.max(...heights);
    heights.forEach((n, i) => {
      const height = Math.max(3, 225 * n / tallest);
      if (n) add(add(svg, "rect", {class: kind, x: 20 + 10 * i, y: 240 - height, width: 9, height}), "title", {}, n);
    });
  }
  for (const cut of cuts) add(svg, "line", {class: "cut", x1: x(cut), x2: x(cut), y1: 5, y2: 244});
  $("legend").textContent = `Scores${labelled ? " of good (blue) and anomalous (red) " + unit + "s, each colour to its own scale" : ""}. Dashed: the threshold.`;
}

function drawRoc({good, defective}) {
  const svg = $("roc"), at = (alarms, found) => [50 + 260 * alarms / good.total, 240 - 228 * found / defective.total];
  svg.replaceChildren();
  svg.parentNode.hidden = !(good.total && defective.total);
  if (svg.parentNode.hidden) return;
  for (const share of [0, 0.25, 0.5, 0.75, 1]) {
    const [x, y] = at(share * good.total, share * defective.total);
    add(svg, "path", {class: "grid", d: `M${x} 12V240M50 ${y}H310`});
    add(svg, "text", {x, y: 260, "text-anchor": "middle"}, `${100 * share}%`);
    add(svg, "text", {x: 42, y: y + 4, "text-anchor": "end"}, `${100 * share}%`);
  }
  const steps = new Map(), reached = [0, 0];
  [good, defective].forEach(({levels}, side) => {
    for (const [score, n] of levels) (steps.get(score) ?? steps.set(score, [0, 0]).get(score))[side] += n;
  });
  const points = [...steps].sort((a, b) => b[0] - a[0]).map(([, n]) => at(reached[0] += n[0], reached[1] += n[1]));
  add(svg, "polyline", {points: [at(0, 0), ...points].join(" ")});
  const [cx, cy] = at(good.alarms, defective.alarms);
  add(svg, "circle", {cx, cy, r: 5, fill: "#1c2430"});
}

// A model of one class serves test folders of any name.
function savedFor(some) {
  return some.every(name => saved.has(name)) ? some.map(name => saved.get(name)) : [...saved.values()];
}

function draw() {
  const chosen = names.length > 1 && $("class").selectedIndex ? [$("class").value] : names;
  const counts = count(groups.filter(group => chosen.includes(group.name)), trial), cuts = savedFor(chosen);
  if (trial === null) $("slider").value = SLIDER_STEPS * along(sum(cuts) / cuts.length);
  $("threshold").textContent = trial ?? (cuts.length > 1 ? "each class's own" : cuts[0].toFixed(3));
  $("reset").disabled = trial === null;
  $("advice").textContent = trial === null ? "These are the model's verdicts. Move the slider to try another threshold." : "The model is unchanged. To save this threshold for all classes, run ";
  if (trial !== null) add($("advice"), "code", {}, `calibrate --model MODEL --threshold ${trial} --out NEW_MODEL`);
  drawTotals(counts);
  drawTable();
  drawHistogram(counts, trial === null ? cuts : [trial]);
  drawRoc(counts);
}

for (const name of names.length > 1 ? ["All classes", ...names] : names) add($("class"), "option", {value: name}, name);
$("class").onchange = draw;
$("slider").max = SLIDER_STEPS;
$("slider").oninput = () => {
  trial = stops.find(x => along(x) >= $("slider").value / SLIDER_STEPS) ?? stops.at(-1);
  draw();
};
$("reset").onclick = () => {
  trial = null;
  draw();
};
draw();
