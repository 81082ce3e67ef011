//! Mutated files are either refused, or go through every model and view without a panic.
//!
//! For a long run: `PROPTEST_CASES=1000000 cargo test -p lowtide-render --test fuzz`.

use std::cell::Cell;

use lowtide_render::{Named, page, summary, svg, verdict_text};
use lowtide_timeline::cuda::Settings;
use lowtide_timeline::{Timeline, fits, from_bytes, gaps, mps, to_bytes};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};

const FILES: [&[u8]; 6] = [
    include_bytes!("../../lowtide-timeline/tests/data/mock-gpu.pickle"),
    include_bytes!("../../lowtide-timeline/tests/data/mock-gpu-expandable.pickle"),
    include_bytes!("../../lowtide-timeline/tests/data/version-1.lowtide"),
    include_bytes!("../../lowtide-timeline/tests/data/profiler-trace.json"),
    b"[[-1,1,100,0],[5000,2,1024,4],[6000,3,-1024,4],[6000,3,1024,5],[8000,4,-1024,5]]",
    b"[[7,7,9],[[0,64,0,0,0,0,0,0,0],[0,64,0,0,0,512,0,0,0],[0,64,0,0,0,0,64,0,0]]]",
];

#[derive(Clone, Debug)]
enum Mutation {
    Set(u8),
    Cut(usize),
    Paste {
        from: Index,
        len: usize,
    },
    /// Keeps the syntax and changes the meaning of the next number. In JSON, `digits` replace a
    /// digit. In a pickle, the bits of `flips` change in one of its bytes.
    Number {
        digits: u64,
        byte: Index,
        flips: u8,
    },
}

fn mutation() -> impl Strategy<Value = Mutation> {
    let digits = (1..12_u32).prop_flat_map(|count| 0..10_u64.pow(count));
    let flips = prop_oneof![any::<u8>(), (0..8).prop_map(|bit| 1_u8 << bit)];
    prop_oneof![
        1 => any::<u8>().prop_map(Mutation::Set),
        1 => (0..40_usize).prop_map(Mutation::Cut),
        1 => (any::<Index>(), 0..80_usize).prop_map(|(from, len)| Mutation::Paste { from, len }),
        5 => (digits, any::<Index>(), flips)
            .prop_map(|(digits, byte, flips)| Mutation::Number { digits, byte, flips }),
    ]
}

fn mutate(bytes: &mut Vec<u8>, at: usize, mutation: Mutation) {
    let next = |wanted: fn(&u8) -> bool| bytes[at..].iter().position(wanted).map(|skip| at + skip);
    match mutation {
        Mutation::Set(byte) => bytes[at] = byte,
        Mutation::Cut(len) => _ = bytes.drain(at..bytes.len().min(at + len)),
        Mutation::Paste { from, len } => {
            let piece: Vec<_> =
                bytes.iter().skip(from.index(bytes.len())).take(len).copied().collect();
            bytes.splice(at..at, piece);
        }
        Mutation::Number { digits, .. } if matches!(bytes[0], b'{' | b'[') => {
            let Some(digit) = next(u8::is_ascii_digit) else { return };
            bytes.splice(digit..=digit, digits.to_string().bytes());
        }
        Mutation::Number { byte, flips, .. } => {
            let Some(code) = next(|byte| matches!(byte, b'J' | b'K' | b'h' | 0x8a)) else { return };
            let skip = match bytes[code] {
                b'J' => 1 + byte.index(4),
                0x8a => 2 + byte.index(6),
                _ => 1,
            };
            if let Some(byte) = bytes.get_mut(code + skip) {
                *byte ^= flips;
            }
        }
    }
}

/// Without `settings`, each trace is judged under its own.
fn exercise(timeline: &Timeline, n_files: usize, settings: Option<&str>, capacity: u64) {
    assert_eq!(from_bytes(&to_bytes(timeline)).as_ref(), Ok(timeline));
    let file = Named { name: "file", timeline };
    for view in [summary, page, svg] {
        assert!(!view(&[file, file][..n_files]).contains("NaN"));
    }
    for trace in &timeline.traces {
        for (level, gap) in trace.levels().zip(gaps(trace)) {
            assert_eq!(gap.idle + gap.split + gap.other_streams, level.reserved - level.active);
        }
        assert!(mps::bounds(trace).lower <= mps::bounds(trace).upper);
        let settings = settings.unwrap_or(&trace.settings);
        let verdict = fits(trace, capacity, &Settings::recorded(settings));
        assert!(!verdict.fits || verdict.smallest_capacity <= capacity);
        assert!(verdict_text(file, trace, &verdict).contains("note: "));
    }
}

#[test]
fn mutated_files_never_panic() {
    let (tried, accepted) = (Cell::new(0), Cell::new(0));
    proptest!(ProptestConfig::with_cases(2000), |(
        file in 0..FILES.len(),
        mutations in vec((any::<Index>(), mutation()), 1..5),
        n_files in 1..=2_usize,
        settings in select(&[None, Some(""), Some("expandable_segments:True")]),
        capacity_log2 in 20..36,
    )| {
        let mut bytes = FILES[file].to_vec();
        for (at, mutation) in mutations {
            if bytes.is_empty() {
                break;
            }
            let at = at.index(bytes.len());
            mutate(&mut bytes, at, mutation);
        }
        tried.set(tried.get() + 1);
        if let Ok(timeline) = from_bytes(&bytes) {
            accepted.set(accepted.get() + 1);
            exercise(&timeline, n_files, settings, 1_u64 << capacity_log2);
        }
    });
    let accepted = accepted.get();
    assert!(accepted > tried.get() / 10, "only {accepted} cases got past the reader");
}
