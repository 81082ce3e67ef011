use lowtide_timeline::cuda::{Settings, UNLIMITED, lay_out};
use lowtide_timeline::{Action, Block, Gap, Lane, Trace, gaps};
use proptest::prelude::*;
use proptest::sample::select;

use super::{MIB, requests, trace, trace_of};

fn last_gap(trace: &Trace, settings: &str) -> Gap {
    gaps(&lay_out(trace, &Settings::parse(settings).unwrap(), UNLIMITED)).last().unwrap()
}

#[test]
fn each_cause_gets_its_bytes() {
    // A free segment of 300, and 30 in one of 100.
    let mut trace = trace("cuda", &[100, 300, -1, -2, 30]);
    let lane = Lane { stream: 1, pool: 0 };
    trace.alloc(0, Block { lane, ..Block::of(1000) });
    let expected =
        Gap { idle: 300 * MIB, split: 70 * MIB, other_streams: 2 * MIB - 1024, rounding: 24 };
    assert_eq!(last_gap(&trace, ""), expected);
    // Of 20 pages, the block lies in two.
    let paged = Gap { idle: 360 * MIB, split: 10 * MIB, ..expected };
    assert_eq!(last_gap(&trace, "expandable_segments:True"), paged);
}

#[test]
fn without_segments_all_is_idle() {
    let mut trace = trace("cpu", &[10]);
    trace.push(0, Action::Reserved(25 * MIB));
    assert_eq!(gaps(&trace).last(), Some(Gap { idle: 15 * MIB, ..Gap::default() }));
}

proptest! {
    #[test]
    fn idle_is_what_emptying_the_cache_gives_back(
        requests in requests(),
        text in select(&["", "expandable_segments:True"]),
    ) {
        let mut trace = trace_of(&requests);
        prop_assume!(!trace.events.is_empty());
        trace.blocks.iter_mut().for_each(|block| block.lane = Lane::default());
        trace.events.retain(|event| !matches!(event.action, Action::Defer(_)));
        let before = last_gap(&trace, text);
        trace.push(0, Action::EmptyCache);
        prop_assert_eq!(last_gap(&trace, text), Gap { idle: 0, ..before });
        prop_assert_eq!(before.other_streams, 0);
    }
}
