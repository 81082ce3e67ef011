//! What `lowtide report` prints.

use std::cmp::Reverse;
use std::time::Duration;

use lowtide_text::{Bytes, table};
use lowtide_timeline::{By, Kind, Labels, Level, Timeline, Trace, gaps, recomputed, usage};

use crate::Named;
use crate::words::{self, CACHE, CAUSES, HOW_TO_RECORD, paragraph, plain, tail};

/// The rows of each breakdown. The page has the rest.
const TOP: usize = 5;

/// Each file's peaks, what was live then and why more was reserved; then how the files compare.
pub fn summary(files: &[Named]) -> String {
    let mut parts = Vec::new();
    for file in files {
        let timeline = file.timeline;
        parts.push(format!("{}: {}", plain(file.name), words::origin(timeline.origin)));
        if timeline.traces.is_empty() {
            let text = format!("It holds no memory and no trace of allocations. {HOW_TO_RECORD}");
            parts.push(paragraph("note: ", &text));
        }
        for trace in &timeline.traces {
            parts.push(totals(trace));
            parts.extend(budget(trace, timeline));
            // A comparison should fit on a screen.
            if files.len() == 1 {
                parts.extend(holders(trace, &timeline.labels));
                parts.extend(recomputation(trace, &timeline.labels));
                parts.extend(tiling(trace, timeline));
                parts.extend(gap(trace));
            }
            parts.extend(notes(&words::remarks(trace, timeline)));
        }
        parts.extend(notes(&if files.len() == 1 {
            words::notes(timeline)
        } else {
            timeline.notes.clone()
        }));
    }
    if files.len() > 1 {
        parts.push(words::headlines(&words::shortened(files)).join("\n"));
    }
    parts.join("\n\n")
}

fn notes(notes: &[String]) -> Option<String> {
    let paragraphs: Vec<_> = notes.iter().map(|note| paragraph("note: ", note)).collect();
    (!notes.is_empty()).then(|| paragraphs.join("\n"))
}

fn totals(trace: &Trace) -> String {
    let mut title = trace.device.to_string();
    let peak = if trace.has_history() { "peak " } else { "" };
    if trace.has_history() {
        title += &format!(", {} events", trace.events.len() - trace.opening);
    }
    if let Some(last) = trace.events.last().filter(|last| last.time_us > 0) {
        title += &format!(" in {:.1?}", Duration::from_micros(last.time_us));
    }
    if !trace.settings.is_empty() {
        title += &format!(", with {}", plain(&trace.settings));
    }
    let row = |name, bytes| {
        vec![format!("{peak}{name}"), Bytes(bytes).to_string(), format!("{bytes} bytes")]
    };
    let peaks = trace.peaks();
    format!(
        "{title}\n{}",
        table([row("active", peaks.active), row("reserved", peaks.reserved)], &[1, 2])
    )
}

fn budget(trace: &Trace, timeline: &Timeline) -> Option<String> {
    let budget = timeline.budget_of(trace)?;
    let rows = budget.figures.iter().map(|(name, text)| vec![plain(name), plain(text)]);
    Some(format!("{}\n{}", words::budget_title(budget.steps), table(rows, &[])))
}

fn recomputation(trace: &Trace, labels: &Labels) -> Option<String> {
    let groups = [By::Module, By::Line].map(|by| recomputed(trace, labels, by));
    let groups = groups.iter().find(|groups| groups.iter().any(|it| !it.name.is_empty()))?;
    let total = groups.iter().fold(0u64, |total, group| total.saturating_add(group.allocated));
    let named = groups.iter().filter(|group| !group.name.is_empty()).take(TOP);
    let rows = named.map(|it| vec![Bytes(it.allocated).to_string(), tail(&it.name, 84)]);
    Some(format!(
        "lowtide recomputed {} in all. The most was in\n{}",
        Bytes(total),
        table(rows, &[0])
    ))
}

fn tiling(trace: &Trace, timeline: &Timeline) -> Option<String> {
    let tiled = &timeline.budget_of(trace).filter(|budget| !budget.tiled.is_empty())?.tiled;
    let rows = tiled.iter().map(|(bytes, text)| vec![Bytes(*bytes).to_string(), plain(text)]);
    Some(format!("lowtide tiled, in one step\n{}", table(rows, &[0])))
}

fn holders(trace: &Trace, labels: &Labels) -> Vec<String> {
    let Some((event, level)) = trace.peak_moment().filter(|(_, level)| level.active > 0) else {
        return Vec::new();
    };
    let row = |name: &str, bytes: u64| {
        let share = format!("{:.0}%", 100.0 * bytes as f64 / level.active as f64);
        vec![Bytes(bytes).to_string(), share, tail(name, 78)]
    };
    let mut sections = Vec::new();
    if level.by_kind[Kind::Other as usize] < level.active {
        let kinds = Kind::ALL.iter().zip(level.by_kind).filter(|&(_, bytes)| bytes > 0);
        sections.push(("kind", kinds.map(|(kind, bytes)| row(kind.name(), bytes)).collect()));
    }
    let groupings = [
        (By::Phase, "phase"),
        (By::Module, "module"),
        (By::Line, "source line"),
        (By::LibraryLine, "library line"),
        (By::Tensor, "tensor"),
    ];
    for (by, title) in groupings {
        let mut groups = usage(trace, labels, by);
        groups.retain(|group| group.at_peak > 0 && !group.name.is_empty());
        groups.truncate(TOP);
        let mut rows: Vec<_> = groups.iter().map(|group| row(&group.name, group.at_peak)).collect();
        let rest = level.active - groups.iter().map(|group| group.at_peak).sum::<u64>();
        if !groups.is_empty() {
            rows.extend((rest > 0).then(|| row("(the rest)", rest)));
            sections.push((title, rows));
        }
    }
    let when = if trace.has_history() {
        format!(" at the peak{}", words::during(trace, labels, event))
    } else {
        String::new()
    };
    let titled = sections.into_iter().enumerate().map(|(index, (title, rows))| {
        let start = if index == 0 { format!("Live{when}, by") } else { "By".into() };
        format!("{start} {title}\n{}", table(rows, &[0, 1]))
    });
    titled.collect()
}

/// Of the moments at which most is reserved, the first with most active.
pub(crate) fn fullest_moment(trace: &Trace) -> Option<(usize, Level)> {
    trace.moments().max_by_key(|(event, level)| (level.reserved, level.active, Reverse(*event)))
}

fn gap(trace: &Trace) -> Option<String> {
    let (event, level) = fullest_moment(trace)?;
    let gap = gaps(trace).nth(event)?;
    let causes = if trace.segments.is_empty() { &[CACHE][..] } else { &CAUSES };
    let rows = causes.iter().filter(|cause| (cause.bytes)(&gap) > 0).map(|cause| {
        let meaning = words::wrap(cause.meaning, 68).join("\n");
        vec![Bytes((cause.bytes)(&gap)).to_string(), cause.name.into(), meaning]
    });
    let rows: Vec<_> = rows.collect();
    let when =
        if trace.has_history() { "When reserved memory peaks, it" } else { "Reserved memory" };
    let excess = Bytes(level.reserved - level.active);
    (!rows.is_empty()).then(|| format!("{when} exceeds active by {excess}\n{}", table(rows, &[0])))
}
