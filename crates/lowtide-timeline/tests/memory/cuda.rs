//! Agreement with the real allocator is tested in `tests/mockgpu/allocator.py`.

use lowtide_timeline::cuda::{
    Settings, SettingsError, UNLIMITED, lay_out, replay, smallest_capacity,
};
use lowtide_timeline::{Action, Block, Peaks, Timeline, advise, fits, from_bytes, to_bytes};
use proptest::prelude::*;
use proptest::sample::select;

use super::{MIB, requests, trace, trace_of};

const SETTINGS: [&str; 5] = [
    "",
    "expandable_segments:True",
    "max_split_size_mb:40",
    "roundup_power2_divisions:4",
    "garbage_collection_threshold:0.6,per_process_memory_fraction:0.8",
];

fn settings(text: &str) -> Settings {
    Settings::parse(text).unwrap()
}

#[test]
fn a_smaller_card_gets_by_through_releasing_its_cache() {
    let trace = trace("cuda", &[100, -1, 200, -2, 300]);
    let roomy = fits(&trace, 1024 * MIB, &Settings::default());
    assert_eq!(roomy.peaks, Peaks { active: 300 * MIB, reserved: 600 * MIB });
    assert_eq!((roomy.fits, roomy.retries, roomy.smallest_capacity), (true, 0, 300 * MIB));
    let tight = fits(&trace, 300 * MIB, &Settings::default());
    assert_eq!((tight.fits, tight.retries, tight.peaks.reserved), (true, 1, 300 * MIB));
}

#[test]
fn a_pinned_segment_fails_a_request_and_expandable_segments_help() {
    // 20 MiB stay at the front of a segment of 200.
    let trace = trace("cuda", &[200, -1, 20, 220]);
    let verdict = fits(&trace, 300 * MIB, &Settings::default());
    let failure = verdict.failure.unwrap();
    assert_eq!((failure.event, failure.refusal.largest_free), (Some(3), 180 * MIB));
    assert_eq!((verdict.fits, verdict.smallest_capacity), (false, 420 * MIB));
    assert_eq!(advise(&trace, &verdict).settings, Some(settings("expandable_segments:True")));
    assert!(advise(&trace, &fits(&trace, 238 * MIB, &Settings::default())).tensors_exceed);
}

#[test]
fn a_request_refused_in_the_recording_must_fit_too() {
    let mut trace = trace("cuda", &[100]);
    let refused = trace.add_block(Block::of(50 * MIB));
    trace.push(0, Action::Refuse(refused));
    trace.alloc(0, Block::of(20 * MIB));
    let verdict = fits(&trace, 120 * MIB, &Settings::default());
    assert_eq!((verdict.fits, verdict.smallest_capacity), (false, 150 * MIB));
    assert_eq!(verdict.peaks.active, 120 * MIB);
}

#[test]
fn an_opening_layout_is_kept_unless_the_settings_change() {
    let mut laid_out = lay_out(&trace("cuda", &[200, -1, 20]), &Settings::default(), UNLIMITED);
    // As if recording had begun after the first block's free.
    laid_out.events.drain(1..3);
    laid_out.end_opening();
    laid_out.alloc(0, Block::of(30 * MIB));
    let verdict = fits(&laid_out, 100 * MIB, &Settings::default());
    assert_eq!((verdict.failure.unwrap().event, verdict.smallest_capacity), (None, 200 * MIB));
    assert!(advise(&laid_out, &verdict).fits_if_packed);
    assert_eq!(smallest_capacity(&laid_out, &settings("expandable_segments:True")), 60 * MIB);
}

#[test]
fn a_long_trace_gets_a_capacity_that_works_and_is_close() {
    // The need grows all along, so no replay fails early and the search must economise.
    let script: Vec<_> = (1..=100_000).flat_map(|n| [11 + n / 50, -n]).collect();
    let trace = trace("cuda", &[&script[..], &[20, 2100]].concat());
    let smallest = smallest_capacity(&trace, &Settings::default());
    assert!(replay(&trace, &Settings::default(), smallest).finished);
    assert!(!replay(&trace, &Settings::default(), smallest / 100 * 99).finished);
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(50))]

    #[test]
    fn no_capacity_below_the_smallest_works(requests in requests(), text in select(&SETTINGS)) {
        let (trace, settings) = (trace_of(&requests), settings(text));
        prop_assume!(!trace.blocks.is_empty());
        let works = |&capacity: &u64| replay(&trace, &settings, capacity).refusal.is_none();
        let first = (1..).map(|pages| pages * 2 * MIB).find(works);
        prop_assert_eq!(Some(smallest_capacity(&trace, &settings)), first);
    }

    #[test]
    fn a_laid_out_trace_has_the_replays_peaks_and_survives_a_file(
        requests in requests(),
        text in select(&SETTINGS),
    ) {
        let (trace, settings) = (trace_of(&requests), settings(text));
        let capacity = smallest_capacity(&trace, &settings);
        let laid_out = lay_out(&trace, &settings, capacity);
        prop_assert_eq!(laid_out.peaks(), replay(&trace, &settings, capacity).peaks);
        prop_assert_eq!(laid_out.peaks(), replay(&laid_out, &settings, capacity).peaks);
        let timeline = Timeline { traces: vec![laid_out], ..Timeline::default() };
        prop_assert_eq!(from_bytes(&to_bytes(&timeline)), Ok(timeline));
    }
}

#[test]
fn settings_are_written_as_they_are_read() {
    let list = "roundup_power2_divisions:[256:1, 512:2, >:4], large_segment_size_mb:32";
    for text in SETTINGS.into_iter().chain([list]) {
        assert_eq!(settings(&settings(text).to_string()), settings(text));
    }
    assert_eq!(settings(" backend:native, pinned_num_register_threads:8,"), Settings::default());
    assert_eq!(
        Settings::recorded("from_the_future:[a,b],max_split_size_mb:40"),
        settings(SETTINGS[2])
    );
}

#[test]
fn bad_settings_name_their_key() {
    for text in ["expandable_segments", "expandable_segment:True", "a=b"] {
        assert!(matches!(Settings::parse(text), Err(SettingsError::Unknown(_))), "{text}");
    }
    for text in [
        "expandable_segments:true",
        "max_split_size_mb:19",
        "large_segment_size_mb:10",
        "garbage_collection_threshold:1",
        "per_process_memory_fraction:nan",
        "roundup_power2_divisions:3",
        "roundup_power2_divisions:[4:2",
        "backend:cudaMallocAsync",
    ] {
        let message = Settings::parse(text).unwrap_err().to_string();
        assert!(message.starts_with(&format!("{} cannot be", text.split(':').next().unwrap())));
    }
}
