// The panel under the chart. Strings only ever become text nodes.

const FIRST_ROWS = 10;
const FIRST_FAILURES = 30;
const MORE_ROWS = 300;
const NAMELESS = {
  module: "(in no module, such as the loss and the temporaries of backward)",
  line: "(no line: made before recording began, or without a call stack)",
  library: "(not in a library)",
};

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

function swatch(colour) {
  const node = element("span", "swatch");
  node.style.background = colour;
  return node;
}

// The first `numbers` columns are numeric. `cells` makes a row of an item, when it is shown.
function table(className, titles, numbers, items, cells, firstRows = FIRST_ROWS) {
  const row = (tag, values) =>
    element(
      "tr",
      "",
      ...values.map((value, at) => element(tag, at < numbers ? "number" : "", value)),
    );
  const rows = (from, to) => items.slice(from, to).map((item) => row("td", cells(item)));
  const body = element("tbody", "", ...rows(0, firstRows));
  const head = titles.length ? [element("thead", "", row("th", titles))] : [];
  const box = element("div", "", element("table", className, ...head, body));
  const more = box.appendChild(element("button", "more"));
  const offer = () => {
    const left = items.length - body.rows.length;
    const all = left.toLocaleString("en");
    more.textContent = left > MORE_ROWS ? `Show ${MORE_ROWS} more of ${all}` : `Show ${all} more`;
    if (!left) more.remove();
  };
  more.onclick = () => {
    body.append(...rows(body.rows.length, body.rows.length + MORE_ROWS));
    offer();
  };
  offer();
  return box;
}

function nameOf(name, grouping) {
  return name || (NAMELESS[grouping] ?? "(not recorded)");
}

// A name that opens to show some lines and then the call stack of `site`.
function withStack(trace, name, site, ...lines) {
  const frames = trace.stacks[site[5]].map((index) => trace.strings[index]);
  const text = [...lines, ...frames].join("\n") || "No call stack was recorded.";
  return element("details", "", element("summary", "", ...name), element("pre", "", text));
}

// A group's name, which opens to tell of its largest block.
function groupName(trace, group, grouping) {
  const [kind, , module, tensor, op] = group.site;
  const name = [swatch(DATA.kinds[kind][1]), nameOf(group.name, grouping)];
  const facts = [tensor, module, op].map((index) => trace.strings[index]).filter(Boolean);
  const largest = [bytes(group.largest), trace.kindName(kind), ...facts].join(", ");
  return withStack(trace, name, group.site, `Largest block: ${largest}`);
}

function budgetFigures(trace, isNamed) {
  if (!trace.budget) return [];
  const { title, figures } = trace.budget;
  const figure = ([name, text]) =>
    element("div", name === name.toUpperCase() ? "refused" : "", element("dt", "", name), element("dd", "", text));
  return [
    element("h3", "", isNamed ? `${title} (${trace.file})` : title),
    element("dl", "figures", ...figures.map(figure)),
  ];
}

// The line and the module of a failed request, which open to show its call stack.
function failurePlace(trace, failure) {
  const site = trace.sites[failure.site];
  const [line, module] = [trace.strings[site[1]], trace.strings[site[2]]];
  return withStack(trace, [nameOf(line, "line"), module && `, in ${module}`], site);
}

function chosenFailure(trace) {
  const failure = trace.failures.find(({ step }) => step === trace.chosen);
  if (!failure) return [];
  const outcome = failure.is_survived ? "failed, and the step recovered" : "was not granted";
  const text = `Out of memory: a request for ${bytes(failure.size)} ${outcome}.`;
  const place = Object.assign(failurePlace(trace, failure), { open: true });
  return [element("div", "refused", element("p", "", text), place)];
}

// The latest first. A row's button goes to its moment, and the list stays as long as it was.
function failureTable(trace, goTo) {
  if (!trace.failures.length) return [];
  const row = (failure) => {
    const { step, size, is_survived } = failure;
    const button = element("button", "", `event ${step.toLocaleString("en")}`);
    button.setAttribute("aria-pressed", step === trace.chosen);
    button.onclick = () => {
      trace.failuresShown = button.closest("tbody").rows.length;
      goTo(step);
    };
    const sizes = [size, trace.active[step], trace.reserved[step]].map(bytes);
    return [...sizes, button, is_survived ? "yes" : "no", failurePlace(trace, failure)];
  };
  const titles = ["asked for", "active", "reserved", "what was live", "recovered", "where"];
  const shown = Math.max(trace.failuresShown, FIRST_FAILURES);
  return [
    element("h3", "", `Failed requests: ${trace.failures.length.toLocaleString("en")}`),
    table("failures", titles, 5, [...trace.failures].reverse(), row, shown),
  ];
}

// Kinds, phases and tensors say nothing of a recomputed tensor, so those show its line.
function recomputedTable(trace, grouping, groupingName) {
  if (!trace.recomputed[grouping].length) [grouping, groupingName] = ["line", "source line"];
  const groups = trace.recomputed[grouping];
  if (!groups.length) return [];
  const total = groups.reduce((sum, [, figures]) => sum + figures[1], 0);
  const row = ([name, [, allocated, count]]) => [
    bytes(allocated),
    share(allocated, total),
    count.toLocaleString("en"),
    nameOf(name, grouping),
  ];
  return [
    element("h3", "", `What lowtide recomputed: ${bytes(total)} in all`),
    table("recomputed", ["size", "share", "tensors", groupingName], 3, groups, row),
  ];
}

function tiledTable(trace) {
  if (!trace.budget?.tiled.length) return [];
  const row = ([size, text]) => [bytes(size), text];
  return [
    element("h3", "", "What lowtide tiled"),
    table("tiled", ["size in a step", "shape, tile and place"], 1, trace.budget.tiled, row),
  ];
}

function share(part, whole) {
  return `${((100 * part) / (whole || 1)).toFixed(0)}%`;
}

function panel(trace, grouping, groupingName, goTo) {
  const step = trace.chosen;
  const [active, reserved] = [trace.active[step], trace.reserved[step]];
  const { groups, rounded } = trace.liveAt(step, grouping);
  let moment = step === trace.peak_step ? "At the peak" : "At the chosen moment";
  if (step === trace.fatal_step) moment = "At the last failed request";
  moment = trace.has_history ? `${moment} (${trace.describe(step)})` : "At the one moment recorded";
  const settings = trace.settings && `, with ${trace.settings}`;

  const amounts = trace.gapAt(step, rounded);
  const causes = trace.causes.map(([name, meaning], at) => [
    bytes(amounts[at]),
    name,
    element("span", "faint", meaning),
  ]);
  const liveRow = (group) => [
    bytes(group.bytes),
    share(group.bytes, active),
    group.count.toLocaleString("en"),
    groupName(trace, group, grouping),
  ];
  const usageRow = ([name, [atPeak, allocated, count, peakActive, peakReserved]]) => [
    bytes(atPeak),
    bytes(allocated),
    count.toLocaleString("en"),
    ...[peakActive, peakReserved].map((level) => (level ? bytes(level) : "")),
    nameOf(name, grouping),
  ];
  const usageTitles = [
    "at the peak",
    "allocated",
    "blocks",
    "most active",
    "most reserved",
    groupingName,
  ];
  const wholeRecording = [
    element("h3", "", "Over the whole recording"),
    table("usage", usageTitles, 5, trace.usage[grouping], usageRow),
    element(
      "p",
      "hint",
      "Most active and most reserved are the device's totals just after the row's allocations.",
    ),
  ];
  return element(
    "section",
    "panel",
    element("h2", "", `${trace.path} (${trace.device})`),
    element("p", "faint", trace.origin + settings),
    ...trace.notes.map((note) => element("p", "note", note)),
    element("p", "moment", `${moment}: ${bytes(active)} active, ${bytes(reserved)} reserved.`),
    ...chosenFailure(trace),
    element("h3", "", "What is live"),
    table("live", ["size", "share", "blocks", groupingName], 3, groups, liveRow),
    ...failureTable(trace, goTo),
    ...recomputedTable(trace, grouping, groupingName),
    ...tiledTable(trace),
    element("h3", "", `The gap between active and reserved: ${bytes(reserved - active)}`),
    table("gap", [], 1, causes, (cells) => cells),
    ...(trace.has_history ? wholeRecording : []),
  );
}
