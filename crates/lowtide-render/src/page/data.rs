//! What the page's script is given. `trace.js` reads it.
//!
//! A *step* is a moment of a trace, counted from the first. Long columns hold differences, which
//! keeps a million events to a few bytes each.

use std::collections::BTreeMap;

use lowtide_timeline::{
    Action, Block, By, Frame, Kind, Labels, NameId, StackId, Trace, Usage, fatal_shortage, gaps,
    recomputed, shortages, usage,
};
use rustc_hash::FxHashMap;
use serde::Serialize;

use crate::Named;
use crate::palette::{self, css};
use crate::summary::fullest_moment;
use crate::words::{self, CACHE, CAUSES, HOW_TO_RECORD};

const GROUPINGS: [(&str, By); 6] = [
    ("kind", By::Kind),
    ("phase", By::Phase),
    ("module", By::Module),
    ("line", By::Line),
    ("library", By::LibraryLine),
    ("tensor", By::Tensor),
];

/// By grouping: name, at the peak, allocated, count, peak active, peak reserved.
type Tables = BTreeMap<&'static str, Vec<(String, [u64; 5])>>;

#[derive(Serialize)]
pub(super) struct Data<'a> {
    /// Name and colour.
    kinds: Vec<(&'static str, String)>,
    traces: Vec<TraceData<'a>>,
    /// For the files that have no trace.
    notes: Vec<String>,
}

#[derive(Serialize)]
struct TraceData<'a> {
    path: &'a str,
    /// The end of the path.
    file: &'a str,
    device: String,
    origin: &'static str,
    colour: String,
    /// Whether it stands for its file in the overlay.
    main: bool,
    has_history: bool,
    settings: &'a str,
    notes: Vec<String>,
    /// Name and meaning of each cause of the gap.
    causes: Vec<(&'static str, &'static str)>,
    steps: usize,
    peak_step: usize,
    fullest_step: usize,
    /// The last request that was never granted.
    fatal_step: Option<usize>,
    failures: Vec<Failure>,
    budget: Option<Budget<'a>>,
    #[serde(flatten)]
    history: History<'a>,
    blocks: Blocks,
    #[serde(flatten)]
    sites: Sites,
    usage: Tables,
    recomputed: Tables,
}

/// A request that was refused.
#[derive(Serialize)]
struct Failure {
    step: usize,
    size: u64,
    site: usize,
    is_survived: bool,
}

#[derive(Serialize)]
struct Budget<'a> {
    title: String,
    figures: &'a [(String, String)],
    marks: &'a [(String, u64)],
    tiled: &'a [(u64, String)],
}

#[derive(Default, Serialize)]
struct History<'a> {
    time_us: Changes,
    reserved: Changes,
    idle: Changes,
    other_streams: Changes,
    phases: Vec<(usize, &'a str)>,
}

/// A value at each step, as pairs of the steps since its last change and the amount of the change.
#[derive(Default, Serialize)]
#[serde(transparent)]
struct Changes {
    pairs: Vec<i64>,
    #[serde(skip)]
    last: (usize, u64),
}

/// Columns, in order of birth.
#[derive(Default, Serialize)]
struct Blocks {
    /// The steps since the previous block was born.
    born: Vec<usize>,
    /// In steps, or 0 if it never ends.
    life: Vec<usize>,
    size: Vec<u64>,
    rounding: Vec<u64>,
    site: Vec<usize>,
}

/// What blocks share, with the text as indices into `strings`.
#[derive(Default, Serialize)]
struct Sites {
    /// Kind, line, module, tensor, op, the stack's index, and the library's line.
    sites: Vec<[usize; 7]>,
    stacks: Vec<Vec<usize>>,
    strings: Vec<String>,
    #[serde(skip)]
    site_ids: FxHashMap<(Kind, NameId, NameId, NameId, StackId), usize>,
    #[serde(skip)]
    stack_ids: FxHashMap<StackId, usize>,
    #[serde(skip)]
    string_ids: FxHashMap<Text, usize>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Text {
    Name(NameId),
    Frame(Frame),
}

/// `short` is `files` under their short names.
pub(super) fn of<'a>(files: &[Named<'a>], short: &[Named<'a>]) -> Data<'a> {
    let kinds =
        Kind::ALL.iter().zip(palette::KINDS).map(|(kind, colour)| (kind.name(), css(colour)));
    let mut data = Data { kinds: kinds.collect(), traces: Vec::new(), notes: Vec::new() };
    for (index, &file) in short.iter().enumerate() {
        let Some(main) = file.timeline.main_trace() else {
            data.notes.push(format!("{} has no trace of allocations. {HOW_TO_RECORD}", file.name));
            continue;
        };
        let of_trace = |trace| TraceData {
            path: files[index].name,
            ..trace_data(file, trace, std::ptr::eq(trace, main), palette::file(index))
        };
        data.traces.extend(file.timeline.traces.iter().map(of_trace));
    }
    data
}

fn trace_data<'a>(file: Named<'a>, trace: &'a Trace, main: bool, colour: u32) -> TraceData<'a> {
    let labels = &file.timeline.labels;
    let first = trace.first_moment();
    let causes = if trace.segments.is_empty() { &[CACHE][..] } else { &CAUSES };
    let mut sites = Sites::default();
    TraceData {
        path: file.name,
        file: file.name,
        device: trace.device.to_string(),
        origin: words::origin(file.timeline.origin),
        colour: css(colour),
        main,
        has_history: trace.has_history(),
        settings: &trace.settings,
        notes: [words::remarks(trace, file.timeline), words::notes(file.timeline)].concat(),
        causes: causes.iter().map(|cause| (cause.name, cause.meaning)).collect(),
        steps: (trace.events.len() - first).max(1),
        peak_step: trace.peak_moment().map_or(0, |(event, _)| event - first),
        fullest_step: fullest_moment(trace).map_or(0, |(event, _)| event - first),
        fatal_step: fatal_shortage(trace).map(|it| it.event.saturating_sub(first)),
        failures: failures(trace, labels, &mut sites),
        budget: file.timeline.budget_of(trace).map(|it| Budget {
            title: words::budget_title(it.steps),
            figures: &it.figures,
            marks: &it.marks,
            tiled: &it.tiled,
        }),
        history: history(trace, labels),
        blocks: blocks(trace, labels, &mut sites),
        sites,
        usage: tables(|by| usage(trace, labels, by)),
        recomputed: tables(|by| match by {
            By::Module | By::Line | By::LibraryLine => recomputed(trace, labels, by),
            _ => Vec::new(),
        }),
    }
}

fn tables(groups: impl Fn(By) -> Vec<Usage>) -> Tables {
    let row = |it: Usage| {
        (it.name, [it.at_peak, it.allocated, it.count, it.peak_active, it.peak_reserved])
    };
    GROUPINGS.map(|(key, by)| (key, groups(by).into_iter().map(row).collect())).into()
}

fn failures(trace: &Trace, labels: &Labels, sites: &mut Sites) -> Vec<Failure> {
    let failures = shortages(trace).into_iter().map(|it| Failure {
        step: it.event.saturating_sub(trace.first_moment()),
        size: trace[it.block].requested,
        site: sites.site(labels, &trace[it.block]),
        is_survived: it.is_survived,
    });
    failures.collect()
}

fn history<'a>(trace: &Trace, labels: &'a Labels) -> History<'a> {
    let mut history = History::default();
    let moments = trace.events.iter().zip(trace.levels()).zip(gaps(trace));
    for (step, ((event, level), gap)) in moments.skip(trace.first_moment()).enumerate() {
        history.time_us.set(step, event.time_us.clamp(history.time_us.last.1, 1 << 52));
        history.reserved.set(step, level.reserved);
        if !trace.segments.is_empty() {
            history.idle.set(step, gap.idle);
            history.other_streams.set(step, gap.other_streams);
        }
        if let Action::Phase(name) = event.action {
            history.phases.push((step, labels.text(name)));
        }
    }
    history
}

fn blocks(trace: &Trace, labels: &Labels, sites: &mut Sites) -> Blocks {
    let step = |event: usize| event.saturating_sub(trace.first_moment());
    let mut ends = vec![None; trace.blocks.len()];
    for (index, event) in trace.events.iter().enumerate() {
        if let Action::Defer(id) | Action::Free(id) = event.action {
            ends[id.0 as usize].get_or_insert(step(index));
        }
    }
    let (mut blocks, mut previous) = (Blocks::default(), 0);
    for (index, event) in trace.events.iter().enumerate() {
        let Action::Alloc(id) = event.action else { continue };
        let (block, born, end) = (&trace[id], step(index), ends[id.0 as usize]);
        if end.is_some_and(|end| end <= born) {
            continue;
        }
        blocks.born.push(born - std::mem::replace(&mut previous, born));
        blocks.life.push(end.map_or(0, |end| end - born));
        blocks.size.push(block.size);
        blocks.rounding.push(block.size.saturating_sub(block.requested));
        blocks.site.push(sites.site(labels, block));
    }
    blocks
}

impl Changes {
    fn set(&mut self, step: usize, value: u64) {
        let (last_step, last_value) = self.last;
        if value != last_value {
            self.pairs.extend([(step - last_step) as i64, value as i64 - last_value as i64]);
            self.last = (step, value);
        }
    }
}

impl Sites {
    fn site(&mut self, labels: &Labels, block: &Block) -> usize {
        let key = (block.kind, block.module, block.tensor, block.op, block.stack);
        if let Some(&id) = self.site_ids.get(&key) {
            return id;
        }
        let (kind, module, tensor, op, stack) = key;
        let line = labels.source(stack).map_or(Text::Name(op), Text::Frame);
        let library =
            labels.library_source(stack).map_or(Text::Name(NameId::default()), Text::Frame);
        let texts = [line, library, Text::Name(module), Text::Name(tensor), Text::Name(op)];
        let [line, library, module, tensor, op] = texts.map(|text| self.string(labels, text));
        let stack = self.stack(labels, stack);
        self.site_ids.insert(key, self.sites.len());
        self.sites.push([kind as usize, line, module, tensor, op, stack, library]);
        self.sites.len() - 1
    }

    fn stack(&mut self, labels: &Labels, stack: StackId) -> usize {
        let id = *self.stack_ids.entry(stack).or_insert(self.stacks.len());
        if id == self.stacks.len() {
            let frames = labels.frames(stack).iter();
            let frames = frames.map(|&frame| self.string(labels, Text::Frame(frame))).collect();
            self.stacks.push(frames);
        }
        id
    }

    fn string(&mut self, labels: &Labels, text: Text) -> usize {
        *self.string_ids.entry(text).or_insert_with(|| {
            self.strings.push(match text {
                Text::Name(name) => labels.text(name).into(),
                Text::Frame(frame) => labels.describe(frame),
            });
            self.strings.len() - 1
        })
    }
}
