//! `export_memory_timeline`: the bytes of each category over time, with no blocks and no device.

use std::collections::BTreeSet;

use super::take_likeliest;
use crate::file::{MAX_EVENTS, MAX_SIZE, Malformed};
use crate::timeline::{Origin, Timeline};
use crate::trace::{Action, Block, BlockId, DeviceKind, Kind, Lack, Trace};

/// Parameters, optimizer state, inputs, temporaries, activations, gradients, autograd's own, unknown.
const KINDS: [Kind; 8] = [
    Kind::Weights,
    Kind::Optimizer,
    Kind::Other,
    Kind::Scratch,
    Kind::Activations,
    Kind::Gradients,
    Kind::Scratch,
    Kind::Other,
];
const PREEXISTING: u8 = 1;
const NEW_VERSION: u8 = 3;
/// CUDA's allocator rounds every block to this.
const CUDA_GRAIN: i64 = 512;

const NOTE: &str = "A memory timeline of torch.profiler holds only the bytes of each kind. Blocks \
    are inferred from their changes and the device from their sizes, and reserved memory is \
    unknown. A trace from export_chrome_trace tells more.";

/// A row of the raw form: nanoseconds, action, bytes and category.
pub(super) type Change = (i64, u8, i64, usize);
type Level = [i64; Kind::ALL.len()];

pub(super) fn from_changes(changes: &[Change]) -> Result<Timeline, Malformed> {
    let (mut builder, mut level) = (Builder::default(), Level::default());
    for &(nanos, action, bytes, category) in changes {
        let kind = KINDS.get(category).filter(|_| (1..=4).contains(&action));
        add(&mut level[*kind.ok_or_else(Malformed::other_json)? as usize], bytes)?;
        // The next row puts the same bytes into their new category.
        if action != NEW_VERSION || bytes >= 0 {
            builder.reach(level, (action != PREEXISTING).then_some(nanos / 1000))?;
        }
    }
    builder.finish()
}

/// Takes microseconds, and for each a row with an unused column and then the categories.
pub(super) fn from_levels(times: &[i64], rows: &[[i64; 9]]) -> Result<Timeline, Malformed> {
    if times.len() != rows.len() {
        return Err(Malformed::other_json());
    }
    // What was there already is given the time of the first event.
    let has_opening = times.get(1).is_none_or(|second| *second == times[0]);
    let mut builder = Builder::default();
    for (index, (&time, row)) in times.iter().zip(rows).enumerate() {
        let mut level = Level::default();
        for (kind, &bytes) in KINDS.iter().zip(&row[1..]) {
            add(&mut level[*kind as usize], bytes)?;
        }
        builder.reach(level, (index > 0 || !has_opening).then_some(time))?;
    }
    builder.finish()
}

fn add(total: &mut i64, bytes: i64) -> Result<(), Malformed> {
    let sum = total.checked_add(bytes).filter(|sum| sum.unsigned_abs() <= MAX_SIZE);
    *total = sum.ok_or_else(|| Malformed::Damaged("a size is impossibly large".into()))?;
    Ok(())
}

#[derive(Default)]
struct Builder {
    trace: Trace,
    level: Level,
    /// For each kind, the live blocks by size.
    live: [BTreeSet<(u64, BlockId)>; Kind::ALL.len()],
    began: Option<i64>,
    now: u64,
    has_odd_size: bool,
}

impl Builder {
    /// Frees and allocates until each kind is at `level`. With no `time`, it is before the start.
    fn reach(&mut self, mut level: Level, time: Option<i64>) -> Result<(), Malformed> {
        if let Some(time) = time {
            let since = time.saturating_sub(*self.began.get_or_insert(time));
            self.now = self.now.max(since.max(0) as u64);
            let growth = level.iter().sum::<i64>() - self.level.iter().sum::<i64>();
            self.has_odd_size |= growth > 0 && growth % CUDA_GRAIN != 0;
        }
        // A tensor may be freed under another category than it had. The total is still right.
        let mut debt: i64 = level.iter().map(|&bytes| (-bytes).max(0)).sum();
        for bytes in level.iter_mut().rev() {
            let paid = debt.min((*bytes).max(0));
            (*bytes, debt) = ((*bytes).max(0) - paid, debt - paid);
        }
        // Frees go first, so that there is no peak between two levels.
        for kind in Kind::ALL {
            while let excess @ 1.. = self.level[kind as usize] - level[kind as usize]
                && let Some(id) = take_likeliest(&mut self.live[kind as usize], excess as u64)
            {
                self.level[kind as usize] -= self.trace[id].size as i64;
                self.trace.push(self.now, Action::Free(id));
            }
        }
        for kind in Kind::ALL {
            if let lack @ 1.. = level[kind as usize] - self.level[kind as usize] {
                let id = self.trace.alloc(self.now, Block { kind, ..Block::of(lack as u64) });
                self.live[kind as usize].insert((lack as u64, id));
            }
        }
        self.level = level;
        if self.began.is_none() {
            self.trace.end_opening();
        }
        if self.trace.events.len() > MAX_EVENTS { Err(Malformed::TooLong) } else { Ok(()) }
    }

    fn finish(mut self) -> Result<Timeline, Malformed> {
        if self.trace.events.is_empty() {
            return Err(Malformed::NoMemoryEvents);
        }
        if self.trace.has_history() && !self.has_odd_size {
            self.trace.device.kind = DeviceKind::Cuda;
        }
        self.trace.lacks = Some(Lack::Reserved);
        let (origin, notes, traces) = (Origin::Profiler, vec![NOTE.into()], vec![self.trace]);
        Ok(Timeline { origin, notes, traces, ..Timeline::default() })
    }
}
