//! The exact text that users see.

use insta::assert_snapshot;
use lowtide_render::{Named, summary, verdict_json, verdict_text};
use lowtide_timeline::cuda::Settings;
use lowtide_timeline::{Action, Block, BlockId, Device, Timeline, Trace, fits, from_bytes};

const MIB: u64 = 1 << 20;

fn profile() -> Timeline {
    from_bytes(include_bytes!("../../lowtide-timeline/tests/data/version-1.lowtide")).unwrap()
}

/// A small block that pins a large segment, then a request of `last` MiB.
fn fragmented(device: &str, last: u64) -> Timeline {
    let mut timeline = Timeline::default();
    let mut trace = Trace::new(Device::parse(device).unwrap());
    trace.alloc(0, Block::of(200 * MIB));
    trace.push(0, Action::Free(BlockId(0)));
    trace.alloc(0, Block::of(20 * MIB));
    trace.push(0, Action::Phase(timeline.labels.name("forward")));
    trace.alloc(0, Block { module: timeline.labels.name("head"), ..Block::of(last * MIB) });
    timeline.traces.push(trace);
    timeline
}

fn answer(device: &str, capacity: u64) -> String {
    let timeline = &fragmented(device, 220);
    let verdict = fits(&timeline.traces[0], capacity * MIB, &Settings::default());
    let text = verdict_text(Named { name: "step", timeline }, &timeline.traces[0], &verdict);
    format!("{text}\n{}", verdict_json(&verdict))
}

#[test]
fn a_summary() {
    assert_snapshot!(summary(&[Named { name: "step.lowtide", timeline: &profile() }]));
}

#[test]
fn a_comparison() {
    let (before, after) = (fragmented("cpu", 780), fragmented("cpu", 280));
    let files = [("before", &before), ("after", &after), ("again", &before)];
    assert_snapshot!(summary(&files.map(|(name, timeline)| Named { name, timeline })));
}

#[test]
fn a_no() {
    assert_snapshot!(answer("cuda", 300));
}

#[test]
fn a_yes_from_the_cpu() {
    assert_snapshot!(answer("cpu", 4096));
}

#[test]
fn bounds_on_mps() {
    assert_snapshot!(answer("mps", 512));
}
