//! Joins a profile with the CUDA allocator's own history.
//!
//! The profile knows whose each block is, and sees the whole run. The history knows segments,
//! streams and requested sizes, but holds only the latest events.

use lowtide_timeline::{Action, Device, DeviceKind, Labels, Timeline, Trace};
use rustc_hash::FxHashMap;

use crate::events::{Happening, STRETCH};
use crate::ledger::{Ledger, Phases, Record};
use crate::profile::Profile;

/// How many events to ask PyTorch to keep. Thinning spares the blocks of at least as many.
pub const HISTORY_EVENTS: usize = 4 * STRETCH;

const HOST: Device = Device { kind: DeviceKind::Cpu, index: 0 };

/// The timeline of `profile`, in which each trace of `history` stands in for the profile's own if
/// it has the same peaks.
/// The run `has_raised` if an exception has ended it.
pub fn refine(profile: &Profile, history: &Timeline, has_raised: bool) -> Timeline {
    let mut timeline = profile.timeline();
    for (ledger, trace) in profile.ledgers.iter().zip(&mut timeline.traces) {
        let Some(detailed) = history.traces.iter().find(|it| it.device == ledger.device) else {
            continue;
        };
        if detailed.peaks() != ledger.events.peaks() {
            trace.settings.clone_from(&detailed.settings);
            timeline.notes.push(format!(
                "PyTorch's history of {} no longer holds the peak, so segments, streams and \
                 rounding are not shown. Profile fewer steps to see them.",
                ledger.device
            ));
            continue;
        }
        let allocations = |trace: &Trace| {
            trace.events.iter().filter(|event| matches!(event.action, Action::Alloc(_))).count()
        };
        if allocations(detailed) < allocations(trace) {
            let note = format!("Only the end of this run is shown for {}.", ledger.device);
            timeline.notes.push(note + " It reaches the same peaks as the whole.");
        }
        *trace = labelled(detailed, ledger, &mut timeline.labels);
    }
    for trace in &mut timeline.traces {
        trace.is_recovered = !has_raised && profile.has_finished_steps(trace.device);
    }
    // Beside an accelerator, the host often has nothing but a few scalars.
    if timeline.traces.len() > 1 {
        timeline.traces.retain(|it| it.device != HOST || profile.peaks(HOST).active >= 1 << 20);
    }
    timeline.traces.sort_by_key(|trace| (trace.device == HOST, trace.device));
    timeline
}

/// Both lists end at the same moment, so blocks at one address pair off from the end.
fn labelled(detailed: &Trace, ledger: &Ledger, labels: &mut Labels) -> Trace {
    let mut ours = FxHashMap::<u64, Vec<&Record>>::default();
    for (_, happening) in ledger.events.all() {
        if let Happening::Alloc(serial) | Happening::Refuse(serial) = happening {
            let record = &ledger.records[serial];
            ours.entry(record.address).or_default().push(record);
        }
    }
    let mut records = vec![None; detailed.blocks.len()];
    for event in detailed.events.iter().rev() {
        let (id, address) = match event.action {
            Action::Alloc(id) => (id, detailed[id].address),
            Action::Refuse(id) => (id, Some(0)),
            _ => continue,
        };
        records[id.0 as usize] = address.and_then(|address| ours.get_mut(&address)?.pop());
    }

    let mut trace = Trace { events: Vec::new(), opening: 0, ..detailed.clone() };
    for (block, record) in trace.blocks.iter_mut().zip(&records) {
        let known = record.map(|record| record.block).unwrap_or_default();
        (block.kind, block.module, block.op) = (known.kind, known.module, known.op);
        (block.tensor, block.stack) = (known.tensor, known.stack);
    }
    let mut phases = Phases::default();
    for (index, event) in detailed.events.iter().enumerate() {
        if let Action::Alloc(id) | Action::Refuse(id) = event.action
            && let Some(record) = records[id.0 as usize].filter(|_| index >= detailed.opening)
        {
            phases.enter(record.phase, event.time_us, &mut trace, labels);
        }
        if !matches!(event.action, Action::Phase(_)) {
            trace.events.push(*event);
        }
        if index + 1 == detailed.opening {
            trace.end_opening();
        }
    }
    trace
}
