// One device's history as arrays with an entry for each step. data.rs writes the input.

const DATA = JSON.parse(document.getElementById("data").textContent);
const UNITS = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];

function bytes(count) {
  let unit = 0;
  while (unit < UNITS.length - 1 && count >= 1024 ** (unit + 1)) unit++;
  return `${(count / 1024 ** unit).toFixed(unit > 2 ? 2 : Math.min(unit, 1))} ${UNITS[unit]}`;
}

function accumulate(values) {
  for (let index = 1; index < values.length; index++) values[index] += values[index - 1];
  return values;
}

function fromChanges(pairs, steps) {
  const values = new Float64Array(steps);
  for (let index = 0, step = 0; index < pairs.length; index += 2) {
    step += pairs[index];
    values[step] += pairs[index + 1];
  }
  return accumulate(values);
}

// The last index in 0..length at which a rising key is at most `limit`, or -1.
function lastAtMost(length, key, limit) {
  let [low, high] = [0, length];
  while (low < high) {
    const middle = (low + high) >>> 1;
    if (key(middle) <= limit) low = middle + 1;
    else high = middle;
  }
  return low - 1;
}

class Trace {
  constructor(data) {
    Object.assign(this, data);
    for (const key of ["time_us", "reserved", "idle", "other_streams"]) {
      this[key] = fromChanges(data[key], this.steps);
    }
    const { life, size, site } = this.blocks;
    this.born = accumulate(Uint32Array.from(this.blocks.born));
    // Null for a kind that never occurs.
    this.byKind = DATA.kinds.map(() => null);
    for (let block = 0; block < size.length; block++) {
      const levels = (this.byKind[this.sites[site[block]][0]] ??= new Float64Array(this.steps));
      levels[this.born[block]] += size[block];
      if (life[block]) levels[this.born[block] + life[block]] -= size[block];
    }
    this.active = new Float64Array(this.steps);
    for (const levels of this.byKind.filter(Boolean)) {
      accumulate(levels);
      for (let step = 0; step < this.steps; step++) this.active[step] += levels[step];
    }
    this.duration = this.time_us[this.steps - 1];
    this.peak = this.active[this.peak_step];
    this.failuresShown = 0;
    this.chosen = this.fatal_step ?? this.peak_step;
  }

  kindName(kind) {
    const alone = this.byKind.filter(Boolean).length === 1 && kind === DATA.kinds.length - 1;
    return alone ? "active" : DATA.kinds[kind][0];
  }

  phaseAt(step) {
    const index = lastAtMost(this.phases.length, (at) => this.phases[at][0], step);
    return index < 0 ? "" : this.phases[index][1];
  }

  describe(step) {
    const parts = [`event ${step.toLocaleString("en")}`];
    if (this.duration) parts.push(`${(this.time_us[step] / 1e6).toFixed(4)} s`);
    return [...parts, this.phaseAt(step)].filter(Boolean).join(", ");
  }

  // The groups of blocks that are live at `step`, largest first, and their total rounding.
  liveAt(step, grouping) {
    const { life, size, site, rounding } = this.blocks;
    const column = { line: 1, module: 2, tensor: 3, library: 6 }[grouping];
    const groups = new Map();
    let rounded = 0;
    for (let block = 0; block < size.length && this.born[block] <= step; block++) {
      if (life[block] && this.born[block] + life[block] <= step) continue;
      const facts = this.sites[site[block]];
      let name;
      if (grouping === "phase") name = this.phaseAt(this.born[block]);
      else name = column ? this.strings[facts[column]] : this.kindName(facts[0]);
      let group = groups.get(name);
      if (!group) groups.set(name, (group = { name, bytes: 0, count: 0, largest: -1 }));
      group.bytes += size[block];
      group.count++;
      if (size[block] > group.largest) [group.largest, group.site] = [size[block], facts];
      rounded += rounding[block];
    }
    return { groups: [...groups.values()].sort((a, b) => b.bytes - a.bytes), rounded };
  }

  // The bytes of each of `this.causes`.
  gapAt(step, rounded) {
    const gap = this.reserved[step] - this.active[step];
    if (this.causes.length === 1) return [gap];
    const [idle, other] = [this.idle[step], this.other_streams[step]];
    return [idle, gap - idle - other, other, rounded];
  }
}
