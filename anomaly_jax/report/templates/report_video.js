// Draws each video's timeline and its events, for the chosen threshold.
const EVENTS_PAGE = 20, shownEvents = data.timelines.map(() => EVENTS_PAGE);

function clockTime(seconds, digits = 1) {
  const rounded = +seconds.toFixed(digits), minutes = Math.floor(rounded / 60), pad = text => String(text).padStart(2, "0");
  const [whole, fraction] = (rounded % 60).toFixed(digits).split(".");
  return `${minutes >= 60 ? `${Math.floor(minutes / 60)}:${pad(minutes % 60)}` : minutes}:${pad(whole)}${fraction ? `.${fraction}` : ""}`;
}

// The model's own events, or else those that the timeline shows at the threshold that is being tried.
function eventsOf({events, peaks, times, span, event_rule: [pause, shortest]}, threshold) {
  if (!trials.size) return events.map(([start, end, score, kind]) => ({start, end, score, kind})).sort((a, b) => a.start - b.start);
  const found = [];
  peaks.forEach((score, index) => {
    if (score <= threshold) return;
    const start = times[index], end = times[span > 1 ? index + 1 : index], last = found.at(-1);
    const seconds = times[index + 1] - start;
    if (!last || start - last.end > pause) return found.push({start, end, score, seconds});
    Object.assign(last, {end, score: Math.max(score, last.score), seconds: last.seconds + seconds});
  });
  return found.filter(({seconds}) => seconds >= shortest - 1e-3);
}

function momentOf({moments}, {start, end, kind = ""}) {
  const inside = moments.filter(({seconds}) => start - 1e-3 <= seconds && seconds <= end + 1e-3);
  return inside.find(moment => moment.kind.startsWith("camera") === kind.startsWith("camera")) ?? inside[0];
}

function drawTimeline(svg, {peaks, times, span, frames, labelled}, threshold, events) {
  svg.replaceChildren();
  const width = svg.getBoundingClientRect().width - 56, length = Math.max(times.at(-1), 0.1);
  const top = 1.05 * Math.max(1.3 * threshold, ...peaks), bottom = 0.95 * Math.min(threshold, ...peaks);
  const x = seconds => 40 + width * seconds / length, y = score => 110 - 105 * Math.log(score / bottom) / Math.log(top / bottom);
  const timeOf = frame => times[frame >= frames ? peaks.length : Math.floor(frame / span)];
  const band = (start, end, more) => add(svg, "rect", {x: x(start), width: Math.max(2, x(end) - x(start)), ...more});
  for (const [start, stop] of labelled) band(timeOf(start), timeOf(stop), {class: "labelled", y: 5, height: 105});
  const steps = [0.5, 1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600], least = 70 * length / width;
  const step = steps.find(size => size >= least) ?? 3600 * Math.ceil(least / 3600);
  for (let seconds = 0; seconds <= length; seconds += step) {
    add(svg, "line", {class: "grid", x1: x(seconds), x2: x(seconds), y1: 5, y2: 120});
    add(svg, "text", {x: x(seconds), y: 135, "text-anchor": "middle"}, clockTime(seconds, step < 1 ? 1 : 0));
  }
  for (const score of [threshold, top / 1.05].filter((score, index) => !index || y(threshold) - y(score) > 14)) {
    add(svg, "text", {x: 36, y: y(score) + 4, "text-anchor": "end"}, +score.toPrecision(3));
  }
  add(svg, "line", {class: "cut", x1: x(0), x2: x(length), y1: y(threshold), y2: y(threshold)});
  add(svg, "polyline", {points: peaks.map((score, index) => `${x(times[index])},${y(score)}`).join(" ")});
  return events.map(({start, end}) => band(start, end, {class: "event", y: 112, height: 8}));
}

function drawEvent(parent, plot, event) {
  const moment = momentOf(plot, event), kind = event.kind || moment?.kind || "event", card = add(parent, "figure", {class: "event-card"});
  const caption = add(card, "figcaption");
  add(caption, "b", {class: "alarm"}, kind[0].toUpperCase() + kind.slice(1));
  add(caption, "span", {}, ` ${clockTime(event.start)} to ${clockTime(event.end)}, score ${event.score.toFixed(2)}`);
  if (!moment) return add(card, "p", {class: "quiet"}, "No picture was kept of this event.");
  add(card, "img", {src: moment.picture, alt: `The frame at ${clockTime(moment.seconds)}, with its heat map`});
  add(card, "img", {src: moment.clip, alt: "A short clip around that frame", loading: "lazy"});
}

function drawVideos() {
  const threshold = thresholdOf(names[0]);
  const counts = data.timelines.map((plot, index) => {
    const article = $(`video-${index}`), events = eventsOf(plot, threshold);
    const [list, more] = [article.querySelector(".events"), article.querySelector("button")];
    article.querySelector(".quiet").textContent = `${clockTime(plot.times.at(-1))}, ${plot.frames} frames. Events: ${events.length}`;
    list.replaceChildren();
    for (const event of events.slice(0, shownEvents[index])) drawEvent(list, plot, event);
    const showUpTo = count => {
      shownEvents[index] = Math.max(shownEvents[index], count);
      drawVideos();
    };
    more.hidden = events.length <= shownEvents[index];
    more.onclick = () => showUpTo(shownEvents[index] + 5 * EVENTS_PAGE);
    drawTimeline(article.querySelector("svg"), plot, threshold, events).forEach((mark, number) => mark.onclick = () => {
      showUpTo(number + 1);
      list.children[number].scrollIntoView({block: "center"});
    });
    return events.length;
  });
  const note = trials.size ? " at the threshold that you are trying. Their times are read from the plots, so they are approximate" : "";
  $("event-count").textContent = `Events: ${sum(counts)}${note}.`;
}

afterDrawing.push(drawVideos);
