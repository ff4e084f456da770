// The station's page. It asks for the state twice a second, and draws what has changed.
const OUTCOMES = {
  "good": ["Good", "good"], "defect": [isVideo ? "Anomalous" : "Defect", "alarm"], "wrong product": ["Wrong product", "alarm"],
  "bad picture": ["Bad picture", "unsure"], "not inspected": ["Not inspected", "unsure"],
};
const HISTORY_PAGE = 50;
let latestId, listed = [], historyRequest = 0, lastState = "";
const localTime = time => new Date(time).toLocaleString();

function describe(verdict) {
  const [name, style] = OUTCOMES[verdict.outcome], isNamed = !["", "unknown"].includes(verdict.defect_type);
  const numbers = verdict.score === null ? "" : scoreLine(verdict.class, verdict.score, verdict.threshold);
  const names = [verdict.part_id && `Part ${verdict.part_id}`, verdict.path, localTime(verdict.time)];
  return {
    label: name + (isNamed ? `: ${verdict.defect_type}` : ""),
    style,
    lines: [verdict.cause, names.filter(Boolean).join(" · "), numbers, termsLine(verdict.terms), verdict.warning],
    picture: verdict.score === null ? null : `verdicts/${verdict.id}/picture.jpg?${encodeURIComponent(verdict.time)}`,
    heat: verdict.outcome === "defect" && `verdicts/${verdict.id}/heat.png?${encodeURIComponent(verdict.time)}`,
    boxes: verdict.regions.map(region => region.box),
    instead: parent => add(parent, "p", {class: "quiet"}, "No picture is kept."),
  };
}

function ask(text, {secret = false} = {}) {
  $("question-text").textContent = text;
  Object.assign($("answer"), {value: "", type: secret ? "password" : "text"});
  $("answer").setAttribute("list", secret ? "" : "types");
  $("question").returnValue = "";
  $("question").showModal();
  return new Promise(resolve => $("question").onclose = () => resolve($("question").returnValue && $("answer").value.trim()));
}

// Sends a request that needs the token, and asks for that until it is right. Returns whether it worked.
async function change(path) {
  for (let question = "This needs the station's token:"; ; question = "That token is wrong. Try again:") {
    const token = sessionStorage.getItem("token");
    const response = await fetch(path, {method: "POST", headers: token ? {Authorization: `Bearer ${token}`} : {}}).catch(() => null);
    if (response?.status !== 401) {
      if (!response?.ok) alert(`Nothing was changed: ${response ? (await response.json()).detail : "the station does not answer"}`);
      return response?.ok;
    }
    const given = await ask(question, {secret: true});
    if (!given) return false;
    sessionStorage.setItem("token", given.replace(/[^ -~]/g, "?"));
  }
}

async function mark(verdict) {
  const really = verdict.mark ? "" : verdict.outcome === "good" ? await ask("What type of defect does this part have?") : "good";
  if (!(really || verdict.mark) || !await change(`verdicts/${verdict.id}/mark?really=${encodeURIComponent(really)}`)) return;
  listed.filter(other => other.id === verdict.id).forEach(other => other.mark = really);
  drawHistory();
}

function drawHistory() {
  const shown = [...listed];
  $("history").replaceChildren();
  const head = add($("history"), "tr");
  for (const text of ["Time", "Verdict", "Part", "Class", "Score", ""]) add(head, "th", {}, text);
  shown.forEach((verdict, index) => {
    const row = add($("history"), "tr"), {label, style} = describe(verdict);
    add(row, "td", {}, localTime(verdict.time));
    const cell = add(row, "td");
    add(cell, "b", {class: style}, label);
    if (verdict.mark) add(cell, "div", {class: "quiet"}, `Marked as ${verdict.mark}`);
    for (const text of [verdict.part_id || verdict.path, verdict.class, verdict.score?.toFixed(3) ?? ""]) add(row, "td", {}, text);
    const actions = add(row, "td");
    add(actions, "button", {}, "View").onclick = () => openViewer(index, shown.length, other => describe(shown[other]));
    if (!isVideo && ["good", "defect", "bad picture"].includes(verdict.outcome)) {
      add(actions, "button", {}, verdict.mark ? "Remove the mark" : verdict.outcome === "good" ? "It has a defect" : "It is good").onclick = () => mark(verdict);
    }
  });
}

async function loadHistory(older = false) {
  const request = ++historyRequest, query = new URLSearchParams({search: $("search").value.trim(), outcome: $("outcome").value});
  if (older) query.set("before", listed.at(-1).id);
  const found = await fetch(`verdicts?${query}`).then(response => response.json()).catch(() => null);
  if (request !== historyRequest || !Array.isArray(found)) return;
  listed = older ? [...listed, ...found] : found;
  $("older").hidden = found.length < HISTORY_PAGE;
  drawHistory();
}

function drawLatest(item) {
  $("latest").className = `row ${item.style}`;
  $("latest-label").textContent = item.label;
  $("latest-lines").replaceChildren();
  for (const line of item.lines.filter(Boolean)) add($("latest-lines"), "div", {}, line);
  $("latest-picture").replaceChildren();
  if (item.picture) drawPicture($("latest-picture"), item).onclick = () => openViewer(0, 1, () => item);
}

function drawTrend(points) {
  const svg = $("trend"), width = svg.getBoundingClientRect().width, scored = points.filter(([ratio]) => ratio);
  const low = Math.min(0.8, ...scored.map(([ratio]) => ratio)), high = Math.min(2, Math.max(1.2, ...scored.map(([ratio]) => ratio)));
  const y = ratio => 140 - 130 * (Math.min(ratio, high) - low) / (high - low);
  svg.replaceChildren();
  for (const tick of [low, 1, high]) {
    add(svg, "line", {class: tick === 1 ? "cut" : "grid", x1: 34, x2: width, y1: y(tick), y2: y(tick)});
    add(svg, "text", {x: 0, y: y(tick) + 4}, tick.toFixed(2));
  }
  scored.forEach(([ratio, outcome], index) => {
    const cx = width - 6 - (scored.length - 1 - index) * (width - 46) / Math.max(scored.length - 1, 50);
    add(svg, "circle", {class: OUTCOMES[outcome][1], cx, cy: y(ratio), r: 2.5});
  });
}

function drawState({model, classes, types, counts, skipped, trend, alarms, events, updates}) {
  $("about").textContent = `Model ${model}, which knows ${classes.join(", ")}.${skipped ? ` ${skipped} frames were skipped.` : ""}`;
  for (const id of ["alarms", "counts", "events", "types"]) $(id).replaceChildren();
  for (const {text} of alarms) add($("alarms"), "div", {class: "notice"}, text);
  for (const [outcome, count] of Object.entries(counts).filter(([name]) => !isVideo || !["wrong product", "not inspected"].includes(name))) {
    const card = add($("counts"), "div", {}, OUTCOMES[outcome][0]);
    add(card, "br");
    add(card, "b", {}, count);
    add(card, "span", {class: "quiet"}, ` ${percent(count, sum(Object.values(counts)))}`);
  }
  for (const {time, text} of events) add($("events"), "div", {}, `${localTime(time)}: ${text}`);
  if (!events.length) $("events").textContent = "None so far.";
  for (const value of types) add($("types"), "option", {value});
  $("marked").textContent = updates.obstacle || (updates.busy ? "Making the new model. The line goes on meanwhile." : `Verdicts marked as wrong: ${updates.marked}`);
  $("learn").disabled = updates.obstacle || updates.busy || !updates.marked;
  $("back").disabled = updates.busy || !updates.can_go_back;
  $("figures").textContent = updates.figures && `What the last change did (before -> after):\n${updates.figures}`;
  drawTrend(trend);
}

async function refresh() {
  const text = await fetch("state", {signal: AbortSignal.timeout(4000)}).then(response => response.ok && response.text()).catch(() => false);
  $("offline").hidden = Boolean(text);
  document.body.classList.toggle("offline", !text);
  if (!text) {
    // An old "Good" must not stay on the screen as if it were about the part that is there now.
    drawLatest({label: "No connection", style: "unsure", lines: []});
    [latestId, lastState] = [undefined, ""];
  } else if (text !== lastState) {
    const state = JSON.parse(lastState = text), isStuck = state.alarms.some(({kind}) => ["store", "source"].includes(kind));
    const id = `${state.latest?.time} ${state.latest?.id} ${isStuck}`;
    drawState(state);
    if (id !== latestId) {
      const waiting = {label: isStuck ? "Not inspecting" : isVideo ? "No verdict yet" : "No part yet", style: isStuck ? "unsure" : "", lines: []};
      drawLatest(state.latest && !isStuck ? describe(state.latest) : waiting);
      // A row must not move away under the pointer.
      if (latestId === undefined || ($("follow").checked && !$("history").matches(":hover"))) loadHistory();
      latestId = id;
    }
  }
  setTimeout(refresh, 500);
}

// One at a time, so that the verdicts come in the order of the files.
async function inspect(files) {
  for (const file of files) {
    const body = new FormData();
    body.append("file", file);
    const response = await fetch("predict", {method: "POST", body}).catch(() => null);
    if (response?.ok) continue;
    const cause = response ? (await response.json()).detail : "the station does not answer";
    drawLatest({label: "Not inspected", style: "unsure", lines: [file.name, cause]});
  }
}

$("search").oninput = $("outcome").onchange = $("follow").onchange = () => loadHistory();
$("history").onmouseleave = () => $("follow").checked && !$("question").open && loadHistory();
$("older").onclick = () => {
  $("follow").checked = false;
  loadHistory(true);
};
$("learn").onclick = () => change("model/learn");
$("back").onclick = () => change("model/back");
$("file").onchange = ({target}) => {
  inspect([...target.files]);
  target.value = "";
};
for (const kind of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(kind, event => {
    event.preventDefault();
    document.body.classList.toggle("over", kind === "dragover");
    if (kind === "drop") inspect([...event.dataTransfer.files]);
  });
}
refresh();
