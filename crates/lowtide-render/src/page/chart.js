// The canvas. A position is a share of the whole horizontal axis, from 0 to 1.

const MARGIN = { left: 72, right: 12, top: 26, bottom: 60 };
const NARROW_PHASE = 24;
// A budget's mark is left out if it is more than so many times the peak, as an `auto` limit may be.
const MARK_REACH = 5;

class Chart {
  constructor(canvas) {
    this.canvas = canvas;
    this.pen = canvas.getContext("2d");
    this.traces = [];
    this.byTime = false;
    this.view = [0, 1];
  }

  get width() {
    return Math.max(1, this.canvas.clientWidth - MARGIN.left - MARGIN.right);
  }

  // A little beyond the last event, so that the final state shows.
  get duration() {
    return Math.max(...this.traces.map((trace) => trace.duration)) * 1.005;
  }

  position(trace, step) {
    return this.byTime ? trace.time_us[step] / this.duration : step / trace.steps;
  }

  stepAt(trace, position) {
    const time = position * this.duration;
    const step = this.byTime
      ? lastAtMost(trace.steps, (at) => trace.time_us[at], time)
      : Math.floor(position * trace.steps);
    return Math.max(0, Math.min(trace.steps - 1, step));
  }

  toX(position) {
    return MARGIN.left + ((position - this.view[0]) / (this.view[1] - this.view[0])) * this.width;
  }

  fromX(x) {
    return this.view[0] + ((x - MARGIN.left) / this.width) * (this.view[1] - this.view[0]);
  }

  toY(count) {
    return this.bottom - (count / this.ceiling) * (this.bottom - MARGIN.top);
  }

  zoom(from, to) {
    const finest = this.byTime
      ? 10 / this.duration
      : 8 / Math.max(...this.traces.map((it) => it.steps));
    const span = Math.min(1, Math.max(to - from, finest));
    const start = Math.max(0, Math.min(1 - span, (from + to - span) / 2));
    this.view = [start, start + span];
  }

  // A column of pixels shows its fullest step, so that no peak is lost however far out the view is.
  column(trace, x) {
    const first = this.stepAt(trace, this.fromX(x));
    const last = this.stepAt(trace, this.fromX(x + 1));
    let [step, reserved] = [first, 0];
    for (let at = first; at <= last; at++) {
      if (trace.active[at] > trace.active[step]) step = at;
      if (trace.reserved[at] > reserved) reserved = trace.reserved[at];
    }
    return { step, reserved };
  }

  draw() {
    const { canvas, pen } = this;
    const ratio = window.devicePixelRatio || 1;
    [canvas.width, canvas.height] = [canvas.clientWidth * ratio, canvas.clientHeight * ratio];
    pen.scale(ratio, ratio);
    pen.font = "12px system-ui, sans-serif";
    const style = getComputedStyle(canvas);
    this.colour = (name) => style.getPropertyValue(`--${name}`);
    this.bottom = canvas.clientHeight - MARGIN.bottom;

    const columns = this.traces.map((trace) => {
      const end = this.byTime
        ? this.toX((trace.duration * 1.005) / this.duration) - MARGIN.left
        : Infinity;
      const length = Math.max(0, Math.round(Math.min(this.width, end)));
      return Array.from({ length }, (_, x) => this.column(trace, MARGIN.left + x));
    });
    const fullest = columns.flat().reduce((most, it) => Math.max(most, it.reserved), 1024);
    const levels = this.levels().filter(({ count }) => count <= MARK_REACH * fullest);
    const highest = levels.reduce((most, it) => Math.max(most, it.count), fullest);
    this.ceiling = highest * 1.08;
    this.drawAxes(highest);
    pen.save();
    pen.beginPath();
    pen.rect(MARGIN.left, 0, this.width, canvas.clientHeight);
    pen.clip();
    if (this.traces.length === 1) this.drawKinds(this.traces[0], columns[0]);
    else this.traces.forEach((trace, index) => this.drawOutline(trace, columns[index]));
    this.traces.forEach((trace) => this.drawMarks(trace));
    this.drawLevels(levels);
    pen.restore();
  }

  // Each file's peak in an overlay, and otherwise a budget's limit and plain peak. Highest first.
  levels() {
    const [first, second] = this.traces;
    const levels = second
      ? this.traces.map((it) => ({ name: "peak", count: it.peak, colour: it.colour }))
      : (first.budget?.marks ?? []).map(([name, count]) => ({ name, count, colour: this.colour("ink") }));
    return levels.sort((a, b) => b.count - a.count);
  }

  // The labels keep clear of each other.
  drawLevels(levels) {
    const { pen } = this;
    let baseline = 0;
    pen.setLineDash([2, 3]);
    for (const { count, colour } of levels) {
      const y = Math.round(this.toY(count)) + 0.5;
      [pen.strokeStyle, pen.lineWidth] = [colour, 1];
      pen.beginPath();
      pen.moveTo(MARGIN.left, y);
      pen.lineTo(MARGIN.left + this.width, y);
      pen.stroke();
    }
    for (const { name, count, colour } of levels) {
      const text = `${name} ${bytes(count)}`;
      baseline = Math.max(this.toY(count) - 6, baseline + 16);
      pen.fillStyle = this.colour("paper");
      pen.fillRect(MARGIN.left + 2, baseline - 12, pen.measureText(text).width + 8, 16);
      [pen.textAlign, pen.fillStyle] = ["left", colour];
      pen.fillText(text, MARGIN.left + 6, baseline);
    }
  }

  label(text, x, y, align, colour = "faint") {
    [this.pen.textAlign, this.pen.fillStyle] = [align, this.colour(colour)];
    this.pen.fillText(text, x, y);
  }

  drawAxes(highest) {
    const { pen } = this;
    const tick = 2 ** Math.ceil(Math.log2(highest / 8));
    for (let count = 0; count <= this.ceiling; count += tick) {
      pen.fillStyle = this.colour("grid");
      pen.fillRect(MARGIN.left, Math.round(this.toY(count)), this.width, 1);
      this.label(bytes(count).replace(/\.0+ /, " "), MARGIN.left - 8, this.toY(count) + 4, "right");
    }
    const single = this.traces.length === 1;
    let [total, unit] = single ? [this.traces[0].steps, ""] : [100, "%"];
    if (this.byTime) [total, unit] = [this.duration / 1e6, " s"];
    let title = single ? "events, in order" : "share of each recording's events";
    if (this.byTime) title = "time since the recording began";
    this.label(title, MARGIN.left + this.width / 2, this.bottom + 55, "center");
    this.label("memory", MARGIN.left - 8, 12, "right");
    const rough = ((this.view[1] - this.view[0]) * total * 130) / this.width;
    const power = 10 ** Math.floor(Math.log10(rough));
    const round = [1, 2, 5, 10].map((it) => it * power).find((it) => it >= rough);
    const gap = unit ? round : Math.max(1, round);
    for (
      let index = Math.ceil((this.view[0] * total) / gap);
      index * gap < this.view[1] * total;
      index++
    ) {
      const text = (index * gap).toLocaleString("en", { maximumFractionDigits: 8 }) + unit;
      const x = this.toX((index * gap) / total);
      if (x < MARGIN.left + this.width - 20) this.label(text, x, this.bottom + 36, "center");
    }
  }

  trace(columns, value) {
    const { pen } = this;
    pen.beginPath();
    columns.forEach((column, x) => {
      const y = this.toY(value(column));
      pen.lineTo(MARGIN.left + x, y);
      pen.lineTo(MARGIN.left + x + 1, y);
    });
  }

  fill(columns, value, colour, opacity = 1) {
    const { pen } = this;
    this.trace(columns, value);
    pen.lineTo(MARGIN.left + columns.length, this.bottom);
    pen.lineTo(MARGIN.left, this.bottom);
    [pen.fillStyle, pen.globalAlpha] = [colour, opacity];
    pen.fill();
    pen.globalAlpha = 1;
  }

  stroke(columns, value, colour, dash = []) {
    const { pen } = this;
    this.trace(columns, value);
    [pen.strokeStyle, pen.lineWidth] = [colour, 1.5];
    pen.setLineDash(dash);
    pen.stroke();
  }

  drawKinds(trace, columns) {
    this.fill(columns, (it) => it.reserved, this.colour("cached"));
    for (let kind = DATA.kinds.length - 1; kind >= 0; kind--) {
      if (!trace.byKind[kind]) continue;
      const below = trace.byKind.slice(0, kind + 1).filter(Boolean);
      const height = ({ step }) => below.reduce((sum, levels) => sum + levels[step], 0);
      this.fill(columns, height, DATA.kinds[kind][1]);
    }
    this.stroke(columns, (it) => it.reserved, this.colour("faint"));
    this.drawPhases(trace);
  }

  // Phases that are too short to name share a band, as backward and recomputation do.
  // Recomputation is a part of backward, so it is named last.
  drawPhases(trace) {
    const right = MARGIN.left + this.width;
    const xOf = (phase) => (phase ? this.toX(this.position(trace, phase[0])) : right);
    const bands = [];
    trace.phases.forEach((phase, index) => {
      const from = Math.max(MARGIN.left, xOf(phase));
      const to = Math.min(right, xOf(trace.phases[index + 1]));
      if (to < from) return;
      const [last, narrow] = [bands.at(-1), to - from < NARROW_PHASE];
      if (narrow && last?.narrow) last.to = to;
      else bands.push({ from, to, narrow, names: new Set() });
      if (phase[1]) bands.at(-1).names.add(phase[1]);
    });
    for (const { from, to, names } of bands.filter(
      (band) => band.names.size && band.to > band.from + 2,
    )) {
      this.pen.fillStyle = this.colour("grid");
      this.pen.fillRect(from, this.bottom + 3, to - from - 1, 17);
      const fits = (text) => this.pen.measureText(text).width < to - from - 4;
      const sorted = [...names].sort((a, b) => (a === "recompute") - (b === "recompute"));
      const text = [sorted.join(", "), `${sorted[0]}…`].find(fits);
      if (text) this.label(text, (from + to) / 2, this.bottom + 16, "center");
    }
  }

  drawOutline(trace, columns) {
    const active = ({ step }) => trace.active[step];
    this.fill(columns, active, trace.colour, 0.16);
    this.stroke(columns, active, trace.colour);
    this.stroke(columns, (it) => it.reserved, trace.colour, [6, 4]);
  }

  drawMarks(trace) {
    const { pen } = this;
    const middle = this.byTime ? 0 : 0.5 / trace.steps;
    const xOf = (step) => this.toX(this.position(trace, step) + middle);
    const refusals = new Set(trace.failures.map(({ step }) => Math.round(xOf(step))));
    pen.fillStyle = this.traces.length === 1 ? this.colour("alarm") : trace.colour;
    refusals.forEach((x) => pen.fillRect(x, MARGIN.top, 1, this.bottom - MARGIN.top));
    const last = [...refusals].findLast((x) => x <= MARGIN.left + this.width);
    // In an overlay, the labels would run into each other.
    if (last >= MARGIN.left && this.traces.length === 1) {
      const align = last > MARGIN.left + 100 ? "right" : "left";
      this.label("out of memory", last, MARGIN.top - 5, align, "alarm");
    }
    const x = xOf(trace.chosen);
    pen.fillStyle = this.traces.length === 1 ? this.colour("ink") : trace.colour;
    pen.fillRect(x - 0.5, MARGIN.top, 1, this.bottom - MARGIN.top);
    pen.beginPath();
    pen.arc(x, this.toY(trace.active[trace.chosen]), 4, 0, 2 * Math.PI);
    pen.fill();
  }
}
