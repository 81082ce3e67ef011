//! Will it fit, and if not, what would help?

use crate::cuda::{Refusal, Settings, Workload};
use crate::mps::{self, Bounds};
use crate::trace::{DeviceKind, Peaks, Trace};

const EXPANDABLE: &str = "expandable_segments:True";

/// The settings to suggest, the most commonly used first.
const CANDIDATES: [&str; 6] = [
    "",
    EXPANDABLE,
    "max_split_size_mb:512",
    "max_split_size_mb:128",
    "max_split_size_mb:32",
    "roundup_power2_divisions:8",
];

/// The answer for one trace at one capacity.
#[derive(Clone, Debug, PartialEq)]
pub struct Verdict {
    /// What was asked about.
    pub capacity: u64,
    /// The settings of the replay.
    pub settings: Settings,
    /// Whether every request is granted. On MPS, whether the upper bound fits.
    pub fits: bool,
    /// Of the whole trace: at `capacity` if its end is reached there, else at the smallest.
    pub peaks: Peaks,
    /// The least that works. On MPS, the upper bound.
    pub smallest_capacity: u64,
    /// How often the whole cache is released to make room.
    pub retries: u64,
    /// The first request that fails.
    pub failure: Option<Failure>,
    /// Whether the replay began from the recorded layout. If not, the opening was packed.
    pub keeps_layout: bool,
    /// For an MPS trace, which gets these in place of a replay.
    pub bounds: Option<Bounds>,
}

/// Where a replay ran out of memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Failure {
    /// The index of the event. None if the opening layout itself is too large.
    pub event: Option<usize>,
    /// The request and the allocator's state.
    pub refusal: Refusal,
}

/// Judges an MPS trace by its bounds, and any other by the CUDA model.
pub fn fits(trace: &Trace, capacity: u64, settings: &Settings) -> Verdict {
    let settings = settings.clone();
    if trace.device.kind == DeviceKind::Mps {
        let bounds = mps::bounds(trace);
        return Verdict {
            capacity,
            settings,
            fits: bounds.upper <= capacity,
            peaks: Peaks { active: bounds.lower, reserved: bounds.upper },
            smallest_capacity: bounds.upper,
            retries: 0,
            failure: None,
            keeps_layout: false,
            bounds: Some(bounds),
        };
    }
    let workload = Workload::new(trace, &settings);
    let replay = workload.run(capacity);
    let fits = replay.refusal.is_none();
    let (smallest_capacity, tightest) =
        workload.smallest_capacity(fits.then_some((capacity, replay)));
    Verdict {
        capacity,
        fits,
        peaks: if replay.finished { replay.peaks } else { tightest.peaks },
        smallest_capacity,
        retries: replay.retries,
        failure: replay.refusal.map(|refusal| Failure { event: replay.refused_at, refusal }),
        keeps_layout: workload.keeps_layout(),
        bounds: None,
        settings,
    }
}

/// What to try after a no.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Advice {
    /// The first of the usual settings under which it fits.
    pub settings: Option<Settings>,
    /// Whether the same settings fit if the opening's blocks lie close together.
    pub fits_if_packed: bool,
    /// Whether the requests alone are too much, however they are laid out.
    pub tensors_exceed: bool,
}

/// Tries the usual settings on a trace that does not fit.
pub fn advise(trace: &Trace, verdict: &Verdict) -> Advice {
    let (capacity, current) = (verdict.capacity, &verdict.settings);
    if verdict.failure.is_none() {
        return Advice::default();
    }
    if Workload::packed(trace, &Settings::default()).floor() > capacity {
        return Advice { tensors_exceed: true, ..Advice::default() };
    }
    let works = |workload: Workload| workload.probe(capacity).finished;
    let mut candidates = CANDIDATES.into_iter().map(Settings::recorded);
    Advice {
        settings: candidates.find(|other| other != current && works(Workload::new(trace, other))),
        fits_if_packed: verdict.keeps_layout && works(Workload::packed(trace, current)),
        tensors_exceed: false,
    }
}
