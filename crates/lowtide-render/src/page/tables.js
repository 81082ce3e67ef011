// The panel under the chart. Strings only ever become text nodes.

const FIRST_ROWS = 10;
const MOST_ROWS = 300;
const UNKNOWN = "(not recorded)";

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
function table(className, titles, numbers, items, cells) {
  const row = (tag, values) =>
    element(
      "tr",
      "",
      ...values.map((value, at) => element(tag, at < numbers ? "number" : "", value)),
    );
  const rows = (from, to) => items.slice(from, to).map((item) => row("td", cells(item)));
  const body = element("tbody", "", ...rows(0, FIRST_ROWS));
  const head = titles.length ? [element("thead", "", row("th", titles))] : [];
  const box = element("div", "", element("table", className, ...head, body));
  if (items.length > FIRST_ROWS) {
    const more = element(
      "button",
      "more",
      `Show ${Math.min(items.length, MOST_ROWS) - FIRST_ROWS} more`,
    );
    more.onclick = () => {
      body.append(...rows(FIRST_ROWS, MOST_ROWS));
      more.remove();
    };
    box.append(more);
  }
  return box;
}

// A group's name, which opens to tell of its largest block.
function groupName(trace, group) {
  const [kind, , module, tensor, op, stack] = group.site;
  const name = [swatch(DATA.kinds[kind][1]), group.name || UNKNOWN];
  const facts = [tensor, module, op].map((index) => trace.strings[index]).filter(Boolean);
  const lines = [
    `Largest block: ${[bytes(group.largest), trace.kindName(kind), ...facts].join(", ")}`,
  ];
  lines.push(...trace.stacks[stack].map((index) => trace.strings[index]));
  return element(
    "details",
    "",
    element("summary", "", ...name),
    element("pre", "", lines.join("\n")),
  );
}

function panel(trace, grouping, groupingName) {
  const step = trace.chosen;
  const [active, reserved] = [trace.active[step], trace.reserved[step]];
  const { groups, rounded } = trace.liveAt(step, grouping);
  let moment = step === trace.peak_step ? "At the peak" : "At the chosen moment";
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
    `${((100 * group.bytes) / (active || 1)).toFixed(0)}%`,
    group.count.toLocaleString("en"),
    groupName(trace, group),
  ];
  const usageRow = ([name, [atPeak, allocated, count, peakActive, peakReserved]]) => [
    bytes(atPeak),
    bytes(allocated),
    count.toLocaleString("en"),
    ...[peakActive, peakReserved].map((level) => (level ? bytes(level) : "")),
    name || UNKNOWN,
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
    element("h2", "", `${trace.file} (${trace.device})`),
    element("p", "faint", trace.origin + settings),
    ...trace.notes.map((note) => element("p", "note", note)),
    element("p", "moment", `${moment}: ${bytes(active)} active, ${bytes(reserved)} reserved.`),
    element("h3", "", "What is live"),
    table("live", ["size", "share", "blocks", groupingName], 3, groups, liveRow),
    element("h3", "", `The gap between active and reserved: ${bytes(reserved - active)}`),
    table("gap", [], 1, causes, (cells) => cells),
    ...(trace.has_history ? wholeRecording : []),
  );
}
