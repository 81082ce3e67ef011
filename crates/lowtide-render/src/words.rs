//! The sentences that several views share, and the escaping of users' text.

use lowtide_text::Bytes;
use lowtide_timeline::{
    Action, Block, Gap, Kind, Labels, Lack, NameId, Origin, Timeline, Trace, fatal_shortage,
    shortages,
};

use crate::Named;

pub const HOW_TO_RECORD: &str = "To record one, call torch.cuda.memory._record_memory_history() \
    before the steps and torch.cuda.memory._dump_snapshot(path) while it is still on; or run them \
    under lowtide.profile().";

const INFERRED: &str = "The file does not say what a block holds: kinds and phases are inferred \
    from call stacks and lifetimes.";

const OVER_LIMIT: &str = "The peak is above the budget's limit. Loading and evaluation are not \
    limited. An optimizer's step is limited only if its tensors can be offloaded.";

const PARTIAL: &str = "leaves out the tensors that were made before it began";

const NOTHING_MADE: &str = "Nothing was allocated inside the profile's block.";

/// One reason why more is reserved than tensors need.
pub struct Cause {
    pub name: &'static str,
    pub meaning: &'static str,
    pub bytes: fn(&Gap) -> u64,
}

pub const CAUSES: [Cause; 4] = [
    Cause {
        name: "idle cache",
        meaning: "Wholly free, and kept for reuse. It is given back when memory runs short, so a \
                  smaller card does not need it.",
        bytes: |gap| gap.idle,
    },
    Cause {
        name: "split segments",
        meaning: "Holes beside live tensors. Requests that fit can use them, but they cannot be \
                  given back. Expandable segments usually shrink this.",
        bytes: |gap| gap.split,
    },
    Cause {
        name: "other streams",
        meaning: "Cached for another stream or a private pool, or freed but still in use by \
                  another stream. The busiest stream cannot use it.",
        bytes: |gap| gap.other_streams,
    },
    Cause {
        name: "rounding",
        meaning: "Blocks are larger than their tensors. This comes on top of the gap, since it \
                  counts as active.",
        bytes: |gap| gap.rounding,
    },
];

/// The whole gap of a trace that has no segments.
pub const CACHE: Cause = Cause {
    name: "cached",
    meaning: "Held by the allocator or the driver beyond live tensors. This device does not tell \
              where blocks lie, so it cannot be split further.",
    bytes: |gap| gap.idle,
};

pub fn origin(origin: Origin) -> &'static str {
    match origin {
        Origin::Profile => "a lowtide profile",
        Origin::Estimate => "a lowtide estimate",
        Origin::Snapshot => "a PyTorch memory snapshot",
        Origin::Profiler => "an export of torch.profiler",
    }
}

/// What the files show, and which of them fell short of their need.
pub fn headlines(files: &[Named]) -> Vec<String> {
    let short = files.iter().filter(|file| ran_out(file));
    let warning = |file: &Named| {
        let name = if files.len() > 1 { plain(file.name) } else { "It".into() };
        format!("{name} ran out of memory, so it needs more than it shows.")
    };
    figures(files).into_iter().chain(short.map(warning)).collect()
}

fn ran_out(file: &Named) -> bool {
    file.timeline.main_trace().and_then(fatal_shortage).is_some()
}

/// A sentence for one file, or for each file after the first.
fn figures(files: &[Named]) -> Vec<String> {
    let peaks = |file: &Named| file.timeline.main_trace().map(Trace::peaks).unwrap_or_default();
    let [first, others @ ..] = files else { return Vec::new() };
    let base = peaks(first);
    if others.is_empty() {
        let (active, reserved) = (Bytes(base.active), Bytes(base.reserved));
        return vec![match first.timeline.main_trace() {
            None => "No memory was recorded.".into(),
            Some(trace) if trace.lacks == Some(Lack::Reserved) => {
                format!("Peak on {}: {active} active.", trace.device)
            }
            Some(trace) if trace.has_history() => {
                format!("Peak on {}: {active} active, {reserved} reserved.", trace.device)
            }
            Some(trace) => {
                format!("Held on {}: {active} active, {reserved} reserved.", trace.device)
            }
        }];
    }
    let lacks = |file: &Named| file.timeline.main_trace().and_then(|trace| trace.lacks);
    let has_history = |file: &Named| file.timeline.main_trace().is_some_and(Trace::has_history);
    let is_partial = |file: &Named| lacks(file) == Some(Lack::OlderBlocks);
    let compare = |file: &Named| {
        let (before, after) = (plain(first.name), plain(file.name));
        let apart = |name, why| format!("{after} cannot be compared with {before}: {name} {why}.");
        let verb = match (has_history(first), has_history(file)) {
            _ if peaks(file).reserved == 0 => return apart(&after, "recorded nothing"),
            _ if base.reserved == 0 => return apart(&before, "recorded nothing"),
            (true, false) => return apart(&after, "recorded no allocation, so it has no peak"),
            (false, true) => return apart(&before, "recorded no allocation, so it has no peak"),
            _ if is_partial(file) && !is_partial(first) => return apart(&after, PARTIAL),
            _ if is_partial(first) && !is_partial(file) => return apart(&before, PARTIAL),
            (true, true) if ran_out(first) || ran_out(file) => "used",
            (true, true) => "needs",
            (false, false) => "holds",
        };
        let mut changes = change(base.active, peaks(file).active, "active memory");
        if ![lacks(first), lacks(file)].contains(&Some(Lack::Reserved)) {
            changes += &format!(" and {}", change(base.reserved, peaks(file).reserved, "reserved"));
        }
        format!("Compared with {before}, {after} {verb} {changes}.")
    };
    others.iter().map(compare).collect()
}

/// The files, each named by the shortest end of its path that tells it from the others.
pub fn shortened<'a>(files: &[Named<'a>]) -> Vec<Named<'a>> {
    let end = |path: &'a str, n_parts: usize| {
        path.rmatch_indices(['/', '\\']).nth(n_parts - 1).map_or(path, |(at, _)| &path[at + 1..])
    };
    let shorten = |file: &Named<'a>| {
        let is_unique = |&n_parts: &usize| {
            let mut others = files.iter().filter(|other| other.name != file.name);
            others.all(|other| end(other.name, n_parts) != end(file.name, n_parts))
        };
        let n_parts = (1..=file.name.len()).find(is_unique);
        Named { name: n_parts.map_or(file.name, |n_parts| end(file.name, n_parts)), ..*file }
    };
    files.iter().map(shorten).collect()
}

/// The title of what budgets did.
pub fn budget_title(steps: u64) -> String {
    format!("Under lowtide's budget: {steps} step{}", if steps == 1 { "" } else { "s" })
}

fn change(from: u64, to: u64, what: &str) -> String {
    if from == to {
        return format!("the same {what}");
    }
    let (amount, way) = (Bytes(from.abs_diff(to)), if to < from { "less" } else { "more" });
    if from == 0 {
        return format!("{amount} {way} {what}");
    }
    let percent = 100.0 * (to as f64 / from as f64 - 1.0);
    let digits = usize::from(!(1.0..=99.0).contains(&percent.abs()) && percent < 100.0);
    format!("{amount} {way} {what} ({percent:+.digits$}%)")
}

/// The timeline's own notes, and how its kinds came about.
pub fn notes(timeline: &Timeline) -> Vec<String> {
    let mut blocks = timeline.traces.iter().flat_map(|trace| &trace.blocks);
    let inferred = match timeline.origin {
        Origin::Snapshot => blocks.any(|it| it.kind != Kind::Other),
        Origin::Profiler => blocks.any(|it| it.kind != Kind::Other && it.op != NameId::default()),
        Origin::Profile | Origin::Estimate => false,
    };
    timeline.notes.iter().cloned().chain(inferred.then(|| INFERRED.into())).collect()
}

/// What a reader must know to judge a trace's figures.
pub fn remarks(trace: &Trace, timeline: &Timeline) -> Vec<String> {
    let mut remarks = Vec::new();
    if !trace.has_history() && timeline.origin == Origin::Profile {
        remarks.push(NOTHING_MADE.into());
    } else if !trace.has_history() {
        remarks.push(format!(
            "There is no trace of allocations, so these are the totals of one moment, not peaks. \
             {HOW_TO_RECORD}"
        ));
    }
    let opening = trace.opening_level();
    if trace.has_history() && opening.reserved > 0 {
        remarks.push(format!(
            "The recording began mid-run, with {} already active. It does not show what came \
             before, which may have had a higher peak.",
            Bytes(opening.active)
        ));
    }
    let marks = timeline.budget_of(trace).map_or(&[][..], |budget| &budget.marks);
    if marks.iter().any(|(name, bytes)| name == "limit" && trace.peaks().active > *bytes) {
        remarks.push(OVER_LIMIT.into());
    }
    remarks.extend(out_of_memory(trace, &timeline.labels));
    remarks
}

fn out_of_memory(trace: &Trace, labels: &Labels) -> Option<String> {
    let all = shortages(trace);
    let last = fatal_shortage(trace).or(all.last().copied())?;
    let times = if all.len() == 1 { String::new() } else { format!(" {} times, last", all.len()) };
    let (block, capacity) = (&trace[last.block], trace.capacity);
    let capacity = capacity.map(|bytes| format!(" The allocator could use {}.", Bytes(bytes)));
    Some(format!(
        "It ran out of memory{times} when it asked for {}{}.{}{}",
        Bytes(block.requested),
        place(block, labels),
        if last.is_survived { " The step recovered each time." } else { "" },
        capacity.unwrap_or_default()
    ))
}

/// ` at train.py:12 (step), in layers.0.mlp, for addmm`, as far as that is known.
pub fn place(block: &Block, labels: &Labels) -> String {
    let line = labels.source(block.stack).map(|frame| labels.describe(frame)).unwrap_or_default();
    let parts = [("at", &*line), ("in", labels.text(block.module)), ("for", labels.text(block.op))];
    let known = parts.iter().filter(|(_, text)| !text.is_empty());
    known.map(|(word, text)| format!(" {word} {}", plain(text))).collect::<Vec<_>>().join(",")
}

/// ` during forward`, if the event lies in a phase.
pub fn during(trace: &Trace, labels: &Labels, event: usize) -> String {
    let phase = trace.events[..=event].iter().rev().find_map(|event| match event.action {
        Action::Phase(name) => Some(labels.text(name)),
        _ => None,
    });
    let phase = phase.filter(|phase| !phase.is_empty());
    phase.map(|phase| format!(" during {}", plain(phase))).unwrap_or_default()
}

/// Users' text without the characters that would steer a terminal, or that XML forbids.
pub fn plain(text: &str) -> String {
    let steers = |c: char| {
        c.is_control()
            || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{fffe}' | '\u{ffff}')
    };
    text.chars().map(|c| if steers(c) { char::REPLACEMENT_CHARACTER } else { c }).collect()
}

/// The end of a long name, which is the telling part of a path.
pub fn tail(text: &str, most: usize) -> String {
    match text.chars().count().checked_sub(most) {
        None | Some(0) => plain(text),
        Some(excess) => format!("…{}", plain(&text.chars().skip(excess + 1).collect::<String>())),
    }
}

/// For the text or a quoted attribute of HTML or XML.
pub fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}

/// Breaks at spaces into lines of at most `width` characters, where the words allow.
pub fn wrap(text: &str, width: usize) -> Vec<String> {
    let mut lines: Vec<String> = Vec::new();
    for word in text.split(' ') {
        match lines.last_mut() {
            Some(line) if line.chars().count() + 1 + word.chars().count() <= width => {
                line.push(' ');
                line.push_str(word);
            }
            _ => lines.push(word.into()),
        }
    }
    lines
}

/// A paragraph for a terminal, hanging from a label such as `note: `.
pub fn paragraph(label: &str, text: &str) -> String {
    let indent = format!("\n{}", " ".repeat(label.len()));
    format!("{label}{}", wrap(&plain(text), 100 - label.len()).join(&indent))
}
