use lowtide_timeline::cuda::Settings;
use lowtide_timeline::fits;
use lowtide_timeline::mps::{Bounds, bounds};
use proptest::prelude::*;

use super::{MIB, requests, trace, trace_of};

#[test]
fn each_size_has_its_heap() {
    for (size, heap) in [(1, 8), (9, 32), (10, 1024), (512, 512), (601, 608)] {
        assert_eq!(
            bounds(&trace("mps", &[size])),
            Bounds { lower: size as u64 * MIB, upper: heap * MIB }
        );
    }
}

#[test]
fn the_upper_bound_decides() {
    let trace = trace("mps", &[100, 100, -1, 600]);
    let answer = |megabytes| fits(&trace, megabytes * MIB, &Settings::default());
    assert_eq!(answer(1024).bounds, Some(Bounds { lower: 700 * MIB, upper: 1024 * MIB }));
    assert!(answer(1024).fits && !answer(1023).fits);
}

proptest! {
    #[test]
    fn the_bounds_enclose_the_active_peak(requests in requests()) {
        let trace = trace_of(&requests);
        let Bounds { lower, upper } = bounds(&trace);
        prop_assert!(trace.peaks().active <= lower && lower <= upper);
    }
}
