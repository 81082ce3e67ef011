//! The answer to "will it fit?" for emulated steps.

use std::fmt;

use lowtide_text::Bytes;
use lowtide_timeline::cuda::{Settings, lay_out};
use lowtide_timeline::{Origin, Timeline, Trace, Verdict, fits};

use crate::emulate::{EMULATED, Emulator};
use crate::profile::Profile;

/// Emulated steps, run through the model of the CUDA allocator.
#[derive(Clone, Debug)]
pub struct Estimate {
    /// With the model's blocks and segments.
    pub timeline: Timeline,
    /// Whether they fit.
    pub verdict: Verdict,
    /// About the least total limit at which a budget could run them.
    pub floor: u64,
}

impl Estimate {
    /// `assumptions` are sentences about the user's code, to add to the emulator's own.
    pub fn new(
        profile: &Profile,
        emulator: &Emulator,
        capacity: u64,
        settings: &Settings,
        assumptions: Vec<String>,
    ) -> Result<Estimate, lowtide_plan::PlanError> {
        let mut timeline = Timeline { origin: Origin::Estimate, ..profile.timeline() };
        let mut requests = timeline.traces.pop().unwrap_or_else(|| Trace::new(EMULATED));
        requests.events.iter_mut().for_each(|event| event.time_us = 0);
        let verdict = fits(&requests, capacity, settings);
        // Like the verdict's peaks, the timeline of what does not fit is that of the least card.
        let room = if verdict.fits { capacity } else { verdict.smallest_capacity };
        let trace = Trace { capacity: Some(capacity), ..lay_out(&requests, settings, room) };
        timeline.notes.push(format!(
            "Estimated for {} with eager kernels, and not measured. The CUDA context and other \
             processes need room besides.",
            emulator.gpu()
        ));
        timeline.notes.extend(emulator.caveats().into_iter().chain(assumptions));
        timeline.traces = vec![trace];
        Ok(Estimate { timeline, floor: emulator.floor()?.min(verdict.peaks.active), verdict })
    }
}

impl fmt::Display for Estimate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Verdict { capacity, fits, peaks, smallest_capacity, .. } = self.verdict;
        let answer = if fits { "Fits" } else { "Does not fit" };
        writeln!(f, "{answer} in {}: it needs {}.", Bytes(capacity), Bytes(smallest_capacity))?;
        if self.floor + self.floor / 50 >= peaks.active {
            return write!(f, "A budget would not help: the peak is not made of activations.");
        }
        write!(f, "The lowest budget is about {}", Bytes(self.floor))?;
        f.write_str(match () {
            _ if fits => ".",
            // Reserved memory runs above active memory under a budget too.
            _ if self.floor + self.floor / 8 <= capacity => {
                ", so it should fit in Budget(\"auto\")."
            }
            _ if self.floor <= capacity => ", which leaves little room for fragmentation.",
            _ => ", so a budget alone is not enough.",
        })
    }
}
