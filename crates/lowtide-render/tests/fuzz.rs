//! Mutated files are either refused, or go through every model and view without a panic.
//!
//! For a long run: `LOWTIDE_FUZZ=1000000 cargo test -p lowtide-render --test fuzz`.

use fastrand::Rng;
use lowtide_render::{Named, page, summary, svg, verdict_text};
use lowtide_timeline::cuda::Settings;
use lowtide_timeline::{Timeline, fits, from_bytes, gaps, mps, to_bytes};

const SEEDS: [&[u8]; 3] = [
    include_bytes!("../../lowtide-timeline/tests/data/mock-gpu.pickle"),
    include_bytes!("../../lowtide-timeline/tests/data/mock-gpu-expandable.pickle"),
    include_bytes!("../../lowtide-timeline/tests/data/version-1.lowtide"),
];

fn mutate(rng: &mut Rng, bytes: &mut Vec<u8>) {
    let at = rng.usize(..bytes.len());
    let from = |wanted: fn(&u8) -> bool| bytes[at..].iter().position(wanted).map(|skip| at + skip);
    match rng.u32(..8) {
        0 => bytes[at] = rng.u8(..),
        1 => _ = bytes.drain(at..bytes.len().min(at + rng.usize(..40)).max(at)),
        2 => {
            let piece = bytes[rng.usize(..bytes.len())..].iter().take(rng.usize(..80));
            let piece: Vec<_> = piece.copied().collect();
            bytes.splice(at..at, piece);
        }
        // These keep the syntax and change the meaning: a number in JSON, or one in a pickle.
        _ if bytes.starts_with(b"{") => {
            let Some(digit) = from(u8::is_ascii_digit) else { return };
            let most = 10u64.pow(rng.u32(1..12));
            bytes.splice(digit..=digit, rng.u64(..most).to_string().bytes());
        }
        _ => {
            let Some(code) = from(|byte| matches!(byte, b'J' | b'K' | b'h' | 0x8a)) else { return };
            let skip = match bytes[code] {
                b'J' => rng.usize(1..5),
                0x8a => rng.usize(2..8),
                _ => 1,
            };
            if let Some(byte) = bytes.get_mut(code + skip) {
                *byte = if rng.bool() { rng.u8(..) } else { *byte ^ 1 << rng.u32(..8) };
            }
        }
    }
}

fn exercise(rng: &mut Rng, timeline: &Timeline) {
    assert_eq!(from_bytes(&to_bytes(timeline)).as_ref(), Ok(timeline));
    let file = Named { name: "file", timeline };
    for view in [summary, page, svg] {
        assert!(!view(&[file, file][..rng.usize(1..=2)]).contains("NaN"));
    }
    for trace in &timeline.traces {
        for (level, gap) in trace.levels().zip(gaps(trace)) {
            assert_eq!(gap.idle + gap.split + gap.other_streams, level.reserved - level.active);
        }
        assert!(mps::bounds(trace).lower <= mps::bounds(trace).upper);
        let settings = [&trace.settings, "", "expandable_segments:True"][rng.usize(..3)];
        let capacity = 1 << rng.u32(20..36);
        let verdict = fits(trace, capacity, &Settings::recorded(settings));
        assert!(!verdict.fits || verdict.smallest_capacity <= capacity);
        assert!(verdict_text(file, trace, &verdict).contains("note: "));
    }
}

#[test]
fn mutated_files_never_panic() {
    let cases = std::env::var("LOWTIDE_FUZZ").map_or(6000, |count| count.parse().unwrap());
    let mut accepted = 0;
    for case in 0..cases {
        let mut rng = Rng::with_seed(case);
        let mut bytes = SEEDS[case as usize % SEEDS.len()].to_vec();
        for _ in 0..rng.u32(1..5) {
            mutate(&mut rng, &mut bytes);
        }
        let run = move || from_bytes(&bytes).map(|it| exercise(&mut rng, &it)).is_ok();
        accepted +=
            u64::from(std::panic::catch_unwind(run).unwrap_or_else(|_| panic!("case {case}")));
    }
    assert!(accepted > cases / 10, "only {accepted} cases got past the reader");
}
