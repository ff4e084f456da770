// Draws the totals, the charts and the table of verdicts for the chosen class and threshold.
const {groups, unit, about} = data, saved = new Map(data.saved);
const names = [...new Set(groups.map(group => group.name))];
const labelled = groups.some(group => group.kind !== "unlabelled");

// Scores and thresholds lie on a logarithmic axis, in steps of their third digit.
const ends = [...groups.flatMap(({levels}) => [levels[0][0], levels.at(-1)[0]]), ...saved.values()];
const low = 0.95 * Math.min(...ends), high = 1.05 * Math.max(...ends);
const along = score => Math.log(score / low) / Math.log(high / low);
const stops = [];
for (let x = +low.toPrecision(3); x <= high; x = +(x + 10 ** (Math.floor(Math.log10(x) + 1e-9) - 2)).toPrecision(3)) stops.push(x);
// The thresholds that are being tried, by class.
const trials = new Map(), afterDrawing = [];
// A model of one class serves test folders of any name.
const modelClass = name => saved.has(name) ? name : [...saved.keys()][0];
const thresholdOf = name => trials.get(modelClass(name)) ?? saved.get(modelClass(name));
const chosenNames = () => names.length > 1 && $("class").selectedIndex ? [$("class").value] : names;

function fillTable(table, head, body) {
  table.replaceChildren();
  [head, ...body].forEach((cells, index) => {
    const row = add(table, "tr");
    for (const text of cells) add(row, index ? "td" : "th", {}, text);
  });
}

function alarmsIn({name, levels, alarms}) {
  const trial = trials.get(modelClass(name));
  return trial === undefined ? alarms : sum(levels.map(([score, n]) => score > trial ? n : 0));
}

function count(some) {
  const result = {};
  for (const kind of ["good", "defective", "unlabelled"]) {
    const own = some.filter(group => group.kind === kind), levels = own.flatMap(group => group.levels);
    result[kind] = {levels, total: sum(levels.map(([, n]) => n)), alarms: sum(own.map(alarmsIn))};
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
  const body = names.map(name => {
    const cells = outcomes(count(groups.filter(group => group.name === name))).map(([, part, whole]) => `${part} of ${whole}`);
    return [name, trials.has(modelClass(name)) ? `${thresholdOf(name)} (tried)` : thresholdOf(name).toFixed(3), ...cells];
  });
  fillTable($("verdicts"), ["Class", "Threshold", ...outcomes(count([])).map(([name]) => name)], body);
}

function drawHistogram(counts, cuts) {
  const svg = $("histogram"), width = svg.getBoundingClientRect().width - 40, bins = Math.floor(width / 10);
  const x = score => 20 + width * along(score);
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
      if (n) add(add(svg, "rect", {class: kind, x: 20 + width * i / bins, y: 240 - height, width: 9, height}), "title", {}, n);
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

// As one word for a shell. Double quotes also work on Windows, but they do not hold every character.
function quoted(word) {
  if (/^[\w./=:+,@-]+$/.test(word)) return word;
  return /["$`!]|\\(\\|$)/.test(word) ? `'${word.replaceAll("'", "'\\''")}'` : `"${word}"`;
}

function drawAdvice() {
  if (!trials.size) return $("advice").textContent = "These are the model's verdicts. Move the slider, or type a threshold, to try another one.";
  if (!about.folder) return $("advice").textContent = "The model is unchanged. Use calibrate to save another threshold.";
  $("advice").textContent = "The model is unchanged. To save what you have chosen, run ";
  const options = [...trials].map(([name, value]) => `--threshold=${saved.size > 1 ? `${name}=` : ""}${value}`);
  const out = `${about.folder}-${[...trials.values()].join("-")}`.slice(0, about.folder.length + 60);
  const words = ["calibrate", `--model=${about.folder}`, ...options, `--out=${out}`];
  add($("advice"), "code", {}, [about.program, ...words.map(quoted)].join(" "));
}

function draw() {
  const chosen = chosenNames(), counts = count(groups.filter(group => chosen.includes(group.name)));
  const cuts = [...new Set(chosen.map(thresholdOf))], middle = sum(cuts) / cuts.length;
  $("slider").value = stops.includes(middle) ? stops.indexOf(middle) : stops.findIndex(stop => stop >= middle);
  $("threshold").value = cuts.length > 1 ? "" : +cuts[0].toFixed(3);
  $("reset").disabled = !trials.size;
  drawAdvice();
  drawTotals(counts);
  drawTable();
  drawHistogram(counts, cuts);
  drawRoc(counts);
  for (const more of afterDrawing) more();
}

// The counts are exact for thresholds of three digits.
function tryThreshold(value) {
  if (value > 0) for (const name of chosenNames()) trials.set(modelClass(name), +value.toPrecision(3));
  draw();
}

for (const name of names.length > 1 ? ["All classes", ...names] : names) add($("class"), "option", {value: name}, name);
$("class").onchange = window.onresize = draw;
$("slider").max = stops.length - 1;
$("slider").oninput = () => tryThreshold(stops[$("slider").value]);
$("threshold").onchange = () => tryThreshold(+$("threshold").value);
$("reset").onclick = () => {
  trials.clear();
  draw();
};
document.addEventListener("DOMContentLoaded", draw);
