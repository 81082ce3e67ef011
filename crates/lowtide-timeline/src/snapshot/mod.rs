//! PyTorch's `_dump_snapshot`: the allocator's final state, and the latest events that led to it.
//!
//! The events may begin anywhere, and tell requested sizes only. `history` finds what was there
//! before them, and `sizes` the size of each block.

mod history;
mod records;
mod releases;
mod sizes;
mod stacks;

use std::collections::BTreeMap;

use crate::MIB;
use crate::cuda::Settings;
use crate::file::{MAX_EVENTS, Malformed};
use crate::pickle::{Pickle, Value};
use crate::roles;
use crate::timeline::{Origin, Timeline};
use crate::trace::{BlockId, Device, DeviceKind};

use history::History;
use records::Records;

const INCOMPLETE: &str = "Some events are missing from the snapshot (was skip_actions set?), so its \
                          figures are approximate.";

pub(crate) fn read(bytes: &[u8]) -> Result<Timeline, Malformed> {
    let (pickle, root) = Pickle::read(bytes)?;
    let list = |key| pickle.get(root, key).and_then(|value| pickle.list(value));
    // The oldest snapshots are a bare list of segments.
    let is_segment = |&item: &Value| pickle.get(item, "total_size").is_some();
    let bare = pickle.list(root).filter(|items| items.first().is_some_and(is_segment));
    let segments = list("segments").or(bare).ok_or_else(Pickle::foreign)?;
    let settings = settings(&pickle, root);

    let mut devices = BTreeMap::<u32, (Vec<Value>, &[Value])>::new();
    let mut n_records = 0;
    for &segment in segments {
        let number = |key| pickle.get(segment, key).and_then(|value| pickle.unsigned(value));
        number("total_size").ok_or_else(Pickle::foreign)?;
        devices.entry(number("device").unwrap_or(0) as u32).or_default().0.push(segment);
        let blocks = pickle.get(segment, "blocks").and_then(|blocks| pickle.list(blocks));
        n_records += 1 + blocks.map_or(0, <[_]>::len);
    }
    for (index, &events) in list("device_traces").unwrap_or_default().iter().enumerate() {
        let no_list =
            || Malformed::Damaged("device_traces holds something other than lists".into());
        let events = pickle.list(events).ok_or_else(no_list)?;
        if !events.is_empty() {
            devices.entry(index as u32).or_default().1 = events;
            n_records += events.len();
        }
    }
    if n_records > MAX_EVENTS || devices.len() > 1024 {
        return Err(Malformed::TooLong);
    }

    let mut records = Records::new(&pickle);
    let mut histories = Vec::new();
    for (index, (segments, events)) in devices {
        let mut history = History::new(Device { kind: DeviceKind::Cuda, index });
        for &event in events {
            history.add(records.event(event)?);
        }
        for segment in segments {
            history.add_final(records.segment(segment)?);
        }
        histories.push(history);
    }
    let stacks = records.into_stacks();
    drop(pickle);

    let mut timeline = Timeline { origin: Origin::Snapshot, ..Timeline::default() };
    let (mut labels, sites) = stacks.finish();
    let mut complete = true;
    for history in histories {
        let mut draft = history.finish(&settings);
        sizes::settle(&mut draft);
        releases::mark_emptied_caches(&mut draft, &sites);
        let site = |index: usize| sites[draft.facts[index].site.0 as usize];
        for (index, block) in draft.trace.blocks.iter_mut().enumerate() {
            (block.stack, block.op) = (site(index).stack, site(index).op);
        }
        roles::infer(&mut draft.trace, |BlockId(index)| site(index as usize).role, &mut labels);
        complete &= draft.complete;
        timeline.traces.push(draft.trace);
    }
    timeline.labels = labels;
    timeline.notes.extend((!complete).then(|| INCOMPLETE.into()));

    Ok(timeline)
}

/// The string holds only the settings last given, so the separate entries go on top of it.
fn settings(pickle: &Pickle, root: Value) -> Settings {
    let Some(dict) = pickle.get(root, "allocator_settings") else { return Settings::default() };
    let get = |key| pickle.get(dict, key);
    let text = get("PYTORCH_CUDA_ALLOC_CONF").and_then(|value| pickle.text(value));
    let mut settings = Settings::recorded(&text.unwrap_or_default());
    let mut pairs = Vec::new();
    if let Some(on) = get("expandable_segments").and_then(|value| pickle.unsigned(value)) {
        settings.expandable = on != 0;
    }
    let max_split = get("max_split_size").and_then(|value| pickle.unsigned(value));
    if let Some(bytes) = max_split.filter(|&bytes| bytes < 1 << 50) {
        pairs.push(format!("max_split_size_mb:{}", bytes / MIB));
    }
    if let Some(share) = get("garbage_collection_threshold").and_then(|value| pickle.float(value)) {
        pairs.push(format!("garbage_collection_threshold:{share}"));
    }
    if let Some(entries) = get("roundup_power2_divisions").and_then(|value| pickle.entries(value)) {
        let entries = entries.map(|(megabytes, count)| {
            format!(
                "{}:{}",
                String::from_utf8_lossy(megabytes),
                pickle.unsigned(count).unwrap_or(0)
            )
        });
        pairs.push(format!("roundup_power2_divisions:[{}]", entries.collect::<Vec<_>>().join(",")));
    }
    for pair in pairs {
        // A value that means "off", such as a threshold of 0, is not a valid setting.
        let _ = settings.set(&pair);
    }
    settings
}
