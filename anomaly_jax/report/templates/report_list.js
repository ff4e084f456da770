// Lists the verdicts that the chosen class, thresholds and search give.
const PAGE = 12;
const figures = new Map(data.figures.map(figure => [`${figure.score} ${figure.name}`, figure]));
const rows = data.rows.map(([name, className, score, label, defectType, boxes, picture]) => {
  const path = data.folder + name;
  return {name: path, className, score, label, defectType, boxes, picture, figure: figures.get(`${score} ${path}`)};
});
const alarms = row => row.score > thresholdOf(row.className);
const FILTERS = labelled
  ? {"Wrong verdicts": row => alarms(row) === !row.label, "Misses": row => row.label && !alarms(row),
     "False alarms": row => !row.label && alarms(row), "Defects found": row => row.label && alarms(row),
     "Good ones passed": row => !row.label && !alarms(row), "All": () => true}
  : {"Anomalous": alarms, "Good": row => !alarms(row), "All": () => true};
let shown = PAGE;

function labelOf(row) {
  const type = row.defectType ? `: ${row.defectType}` : "";
  if (!labelled) return alarms(row) ? [`Anomalous${type}`, "alarm"] : ["Good", "good"];
  if (row.label) return alarms(row) ? [`Defect found${type}`, "good"] : ["Missed defect", "alarm"];
  return alarms(row) ? [`False alarm${type}`, "alarm"] : ["Good", "good"];
}

function describe(row) {
  const [label, style] = labelOf(row), {figure, picture} = row;
  const numbers = scoreLine(row.className, row.score, thresholdOf(row.className));
  const lines = [row.name, numbers + (row.label ? `; labelled ${row.label}` : ""), figure && termsLine(figure.terms)];

  function instead(parent) {
    const why = picture ? "The full picture is shown only while this page lies in its folder of results." : "No full picture was kept.";
    add(parent, "p", {class: "quiet"}, why);
    if (figure) drawPanels(parent, figure);
  }

  return {label, style, lines, instead, boxes: alarms(row) ? row.boxes : [], picture: picture ? `${picture}.jpg` : null, heat: picture && `${picture}.png`};
}

function drawPanels(parent, {panels}) {
  const strip = add(parent, "div", {class: "row"});
  for (const [title, source] of Object.entries(panels)) {
    const panel = add(strip, "figure");
    add(panel, "img", {src: source, alt: title});
    add(panel, "figcaption", {}, title);
  }
  return strip;
}

function drawCard(row, open) {
  const item = describe(row), card = add($("list"), "article"), head = add(card, "p");
  add(head, "b", {class: item.style}, item.label);
  add(head, "span", {}, ` ${item.lines[1]} `);
  add(head, "span", {class: "quiet"}, [item.lines[2], row.name, " "].filter(Boolean).join(" "));
  add(head, "button", {}, "Enlarge").onclick = open;
  if (row.figure?.warning) add(card, "p", {class: "alarm"}, `Check the camera's format: ${row.figure.warning}`);
  const strip = row.figure ? drawPanels(card, row.figure) : add(card, "div", {class: "row"});
  if (!row.figure) drawPicture(add(strip, "figure"), item);
  strip.onclick = open;
}

// The worst come first: the verdicts that are farthest on the wrong side, or else the highest scores.
function listed() {
  const words = $("search").value.trim().toLowerCase(), filter = $("filter").value, names = chosenNames();
  const excess = row => Math.log(row.score / thresholdOf(row.className));
  const rank = labelled && ["Wrong verdicts", "Misses"].includes(filter) ? row => Math.abs(excess(row)) : excess;
  return rows.filter(row => names.includes(row.className) && FILTERS[filter](row) && row.name.toLowerCase().includes(words))
    .sort((a, b) => rank(b) - rank(a));
}

function drawTypes() {
  const types = new Map(), names = chosenNames();
  for (const row of rows.filter(row => row.label && names.includes(row.className))) {
    const key = JSON.stringify([row.className, row.label]), [found, total] = types.get(key) ?? [0, 0];
    types.set(key, [found + alarms(row), total + 1]);
  }
  $("types").parentNode.hidden = !types.size;
  const body = [...types].sort().map(([key, [found, total]]) => [...JSON.parse(key), `${found} of ${total}`, percent(found, total)]);
  fillTable($("types"), ["Class", "Type of defect", "Found", "Recall"], body);
}

function drawList() {
  const found = listed(), open = index => openViewer(index, found.length, other => describe(found[other]));
  $("list").replaceChildren();
  found.slice(0, shown).forEach((row, index) => drawCard(row, () => open(index)));
  $("listed").textContent = found.length ? `Showing ${Math.min(shown, found.length)} of ${found.length}, the worst first.` : "There are none.";
  $("more").hidden = shown >= found.length;
  drawTypes();
}

for (const name of Object.keys(FILTERS)) add($("filter"), "option", {}, name);
if (!listed().length) $("filter").value = "All";
$("filter").onchange = () => {
  shown = PAGE;
  drawList();
};
$("search").oninput = () => {
  $("filter").value = "All";
  $("filter").onchange();
};
$("more").onclick = () => {
  shown += 4 * PAGE;
  drawList();
};
afterDrawing.push(drawList);
