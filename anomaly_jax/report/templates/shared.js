// What the report and the station's page share: building elements, naming verdicts, and the viewer.
const $ = id => document.getElementById(id);
const sum = numbers => numbers.reduce((a, b) => a + b, 0);
const percent = (part, whole) => whole ? `${(100 * part / whole).toFixed(1)}%` : "-";

// Text is only ever set as text, so a file name cannot become markup.
function add(parent, tag, attributes = {}, text = "") {
  const node = parent.appendChild(document.createElementNS(parent.namespaceURI, tag));
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.textContent = text;
  return node;
}

const scoreLine = (name, score, threshold) => `${name}: score ${score.toFixed(3)}, threshold ${threshold.toFixed(3)}`;
const termsLine = terms => Object.entries(terms).map(([name, value]) => `${name} ${value.toFixed(3)}`).join(" · ");

// Draws a picture under its heat map and its outlines. `boxes` are in the picture's own pixels.
function drawPicture(parent, {picture, heat, boxes = [], instead}) {
  const stage = add(parent, "div", {class: "stage"}), photo = add(stage, "img", {class: "photo", alt: "The image"});
  const layer = heat && add(stage, "img", {class: "heat", alt: "", src: heat});
  if (layer) layer.onerror = () => layer.remove();
  photo.onload = () => {
    stage.style.setProperty("--width", `${photo.naturalWidth}px`);
    stage.style.setProperty("--ratio", photo.naturalWidth / photo.naturalHeight);
    const svg = stage.appendChild(document.createElementNS("http://www.w3.org/2000/svg", "svg"));
    svg.setAttribute("viewBox", `0 0 ${photo.naturalWidth} ${photo.naturalHeight}`);
    for (const [left, top, right, bottom] of boxes) {
      add(svg, "rect", {x: left - 3, y: top - 3, width: right - left + 6, height: bottom - top + 6});
    }
  };
  photo.onerror = () => {
    stage.remove();
    instead(parent);
  };
  photo.src = picture ?? "data:,";
  return stage;
}

// Shows one verdict large. `describe(index)` gives its `label`, `style`, `lines`, and what `drawPicture` takes.
function openViewer(index, count, describe) {
  const item = describe(index), move = step => openViewer((index + step + count) % count, count, describe);
  Object.assign($("viewer-label"), {textContent: item.label, className: item.style});
  $("viewer-lines").replaceChildren();
  for (const line of item.lines.filter(Boolean)) add($("viewer-lines"), "div", {}, line);
  $("viewer-place").textContent = `${index + 1} of ${count}`;
  $("viewer-picture").replaceChildren();
  const stage = drawPicture($("viewer-picture"), item), photo = stage.querySelector(".photo");

  function zoom([x, y]) {
    const frame = $("viewer-picture"), factor = +$("viewer-zoom").value;
    frame.classList.toggle("zoomed", factor > 0);
    frame.style.setProperty("--zoom", factor);
    frame.scrollTo(x * stage.offsetWidth - frame.clientWidth / 2, y * stage.offsetHeight - frame.clientHeight / 2);
  }

  function zoomToWorst() {
    const [left, top, right, bottom] = item.boxes?.[0] ?? [0, 0, photo.naturalWidth, photo.naturalHeight];
    zoom([(left + right) / 2 / photo.naturalWidth, (top + bottom) / 2 / photo.naturalHeight]);
  }

  photo.addEventListener("load", zoomToWorst);
  $("viewer-zoom").onchange = zoomToWorst;
  stage.onclick = event => {
    const box = stage.getBoundingClientRect();
    $("viewer-zoom").value = +$("viewer-zoom").value ? 0 : photo.naturalWidth > box.width ? 1 : 4;
    zoom([(event.clientX - box.left) / box.width, (event.clientY - box.top) / box.height]);
  };
  $("viewer-previous").onclick = () => move(-1);
  $("viewer-next").onclick = () => move(1);
  $("viewer").onkeydown = ({key, target}) => {
    if (target.tagName !== "SELECT" && (key === "ArrowLeft" || key === "ArrowRight")) move(key === "ArrowLeft" ? -1 : 1);
  };
  if (!$("viewer").open) $("viewer").showModal();
}

for (const layer of ["heat", "outlines"]) {
  $(`viewer-${layer}`).onchange = ({target}) => $("viewer").classList.toggle(`no-${layer}`, !target.checked);
}
$("viewer-close").onclick = () => $("viewer").close();
