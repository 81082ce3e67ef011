// Wires the controls to the chart and the panels.

const byId = (id) => document.getElementById(id);
const chart = new Chart(byId("chart"));
const traces = DATA.traces.map((data) => new Trace(data));
// A press that moves no further than this is a click.
const DRAG_PIXELS = 4;
let drawPending = false;
let pressedAt = null;
let hasChosenGrouping = false;

function redraw() {
  byId("reset").disabled = chart.view[1] - chart.view[0] >= 1;
  if (drawPending) return;
  drawPending = true;
  requestAnimationFrame(() => {
    drawPending = false;
    chart.draw();
  });
}

function refresh() {
  const { value, text } = byId("grouping").selectedOptions[0];
  const goTo = (trace) => (step) => choose((it) => (it === trace ? step : it.chosen));
  byId("panels").replaceChildren(
    ...chart.traces.map((trace) => panel(trace, value, text, goTo(trace))),
  );
  redraw();
}

function choose(stepOf) {
  chart.traces.forEach((trace) => {
    trace.chosen = Math.max(0, Math.min(trace.steps - 1, stepOf(trace)));
  });
  const position = chart.position(chart.traces[0], chart.traces[0].chosen);
  const [from, to] = chart.view;
  if (position > to || position + 1 / chart.traces[0].steps < from) {
    chart.zoom(position - (to - from) / 2, position + (to - from) / 2);
  }
  refresh();
}

function legend(shown) {
  const entry = (colour, name) => element("span", "", swatch(colour), name);
  if (shown.length > 1) {
    const key = element("span", "faint", "solid: active, dashed: reserved");
    return [...shown.map((trace) => entry(trace.colour, `${trace.file}: peak ${bytes(trace.peak)}`)), key];
  }
  const kinds = DATA.kinds.flatMap(([, colour], kind) =>
    shown[0].byKind[kind] ? [entry(colour, shown[0].kindName(kind))] : [],
  );
  return [...kinds, entry("var(--cached)", "cached (reserved, not active)")];
}

function hasOneLine(trace) {
  const allocated = trace.usage.line.map(([, figures]) => figures[1]);
  const most = allocated.reduce((a, b) => Math.max(a, b), 0);
  return most > 0.9 * allocated.reduce((a, b) => a + b, 0);
}

function show(shown, tab) {
  for (const other of byId("tabs").children) other.setAttribute("aria-pressed", other === tab);
  const clocked = shown.every((trace) => trace.duration > 0);
  byId("axis-choice").hidden = !clocked;
  Object.assign(chart, {
    traces: shown,
    view: [0, 1],
    byTime: clocked && byId("axis").value === "time",
  });
  byId("legend").replaceChildren(...legend(shown));
  byId("budgets").replaceChildren(...shown.flatMap((trace) => budgetFigures(trace, shown.length > 1)));
  byId("to-fatal").hidden = shown.every((trace) => trace.fatal_step === null);
  const known = (key) => shown.some((trace) => trace.usage[key].some(([name]) => name));
  for (const option of byId("grouping").options) option.disabled = !known(option.value);
  // Under a trainer, one line of the user's makes nearly everything.
  if (!hasChosenGrouping) {
    const byLibrary = known("module") && known("library") && shown.every(hasOneLine);
    byId("grouping").value = byLibrary ? "module" : "line";
  }
  if (byId("grouping").selectedOptions[0].disabled) byId("grouping").value = "kind";
  refresh();
}

function makeTabs() {
  const mains = traces.filter((trace) => trace.main);
  const tabs = traces.map((trace) => [`${trace.file} (${trace.device})`, [trace]]);
  if (mains.length > 1) tabs.unshift(["Overlay", mains]);
  for (const [name, shown] of tabs) {
    const tab = byId("tabs").appendChild(element("button", "", name));
    tab.onclick = () => show(shown, tab);
  }
  byId("tabs").hidden = tabs.length === 1;
  byId("tabs").children[mains.length > 1 ? 0 : traces.indexOf(mains[0])].click();
}

function pointerX(event) {
  const x = event.clientX - chart.canvas.getBoundingClientRect().left;
  return Math.floor(Math.max(MARGIN.left, Math.min(MARGIN.left + chart.width - 1, x)));
}

function showTip(x) {
  const lines = chart.traces.flatMap((trace) => {
    const { step } = chart.column(trace, x);
    const totals = `${bytes(trace.active[step])} active, ${bytes(trace.reserved[step])} reserved`;
    if (chart.traces.length > 1) return [`${trace.file.slice(-40)}: ${totals}`];
    const kinds = trace.byKind.map(
      (levels, kind) => levels?.[step] && `${trace.kindName(kind)}: ${bytes(levels[step])}`,
    );
    return [trace.describe(step), totals, ...kinds.filter(Boolean).reverse()];
  });
  const tip = Object.assign(byId("tip"), { hidden: false, textContent: lines.join("\n") });
  const onRight = x > MARGIN.left + chart.width / 2;
  tip.style.left = `${onRight ? x - 12 - tip.offsetWidth : x + 12}px`;
}

function listenToPointer(canvas) {
  const endDrag = () => ([pressedAt, byId("selection").hidden] = [null, true]);
  canvas.onpointerdown = (event) => {
    if (event.button !== 0) return;
    pressedAt = pointerX(event);
    canvas.setPointerCapture(event.pointerId);
  };
  canvas.onpointermove = (event) => {
    const x = pointerX(event);
    showTip(x);
    if (pressedAt === null) return;
    byId("selection").hidden = false;
    const [left, width] = [Math.min(x, pressedAt), Math.abs(x - pressedAt)];
    Object.assign(byId("selection").style, { left: `${left}px`, width: `${width}px` });
  };
  canvas.onpointerup = (event) => {
    const [start, x] = [pressedAt, pointerX(event)];
    endDrag();
    if (start === null) return;
    if (Math.abs(x - start) <= DRAG_PIXELS) return choose((trace) => chart.column(trace, x).step);
    chart.zoom(chart.fromX(Math.min(start, x)), chart.fromX(Math.max(start, x) + 1));
    redraw();
  };
  canvas.onpointercancel = endDrag;
  canvas.onpointerleave = () => (byId("tip").hidden = true);
  canvas.ondblclick = zoomOut;
  canvas.addEventListener("wheel", onWheel, { passive: false });
}

// A plain scroll is left to the page.
function onWheel(event) {
  const [from, to] = chart.view;
  if (event.ctrlKey || event.metaKey) {
    const [at, factor] = [chart.fromX(pointerX(event)), Math.exp(event.deltaY / 300)];
    chart.zoom(at - (at - from) * factor, at + (to - at) * factor);
  } else if (event.shiftKey || Math.abs(event.deltaX) > Math.abs(event.deltaY)) {
    const shift = ((event.deltaX || event.deltaY) / chart.width) * (to - from);
    chart.zoom(from + shift, to + shift);
  } else {
    return;
  }
  event.preventDefault();
  redraw();
}

function zoomOut() {
  chart.zoom(0, 1);
  redraw();
}

function start() {
  byId("report").hidden = false;
  makeTabs();
  listenToPointer(chart.canvas);
  chart.canvas.onkeydown = (event) => {
    const move = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (!move) return;
    event.preventDefault();
    choose((trace) => trace.chosen + move);
  };
  byId("reset").onclick = zoomOut;
  byId("to-fatal").onclick = () => choose((trace) => trace.fatal_step ?? trace.chosen);
  byId("to-peak").onclick = () => choose((trace) => trace.peak_step);
  byId("to-reserved").onclick = () => choose((trace) => trace.fullest_step);
  byId("grouping").onchange = () => {
    hasChosenGrouping = true;
    refresh();
  };
  byId("axis").onchange = () => {
    chart.byTime = byId("axis").value === "time";
    zoomOut();
  };
  new ResizeObserver(redraw).observe(byId("plot"));
  matchMedia("(prefers-color-scheme: dark)").onchange = redraw;
}

byId("notes").append(...DATA.notes.map((note) => element("p", "note", note)));
if (traces.length) start();
