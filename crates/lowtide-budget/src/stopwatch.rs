//! Times a step in the same unit as its ops' costs.
//!
//! An op's cost is the least time that it has ever taken. Against the wall time of a step on a busy
//! machine, replays would look cheaper than they are.

use std::time::Instant;

use lowtide_units::Nanos;

/// A slower pace than this is one op's warm-up or a pause, which says nothing of the rest.
const SLOWEST_PACE: f64 = 2.0;

pub(crate) struct Stopwatch {
    started: Instant,
    /// What the ops so far took, and the least that they are known to take.
    taken: Nanos,
    least: Nanos,
}

impl Stopwatch {
    pub fn start() -> Stopwatch {
        Stopwatch { started: Instant::now(), taken: Nanos::ZERO, least: Nanos::ZERO }
    }

    pub fn note_op(&mut self, taken: Nanos, least: Nanos) {
        (self.taken, self.least) = (self.taken + taken, self.least + least);
    }

    /// The nanoseconds that would have passed if everything had run as fast as it can.
    pub fn at_best_pace(&self) -> Nanos {
        Nanos((self.started.elapsed().as_nanos() as f64 / self.pace()) as u64)
    }

    pub fn seconds(&self) -> f64 {
        self.started.elapsed().as_secs_f64()
    }

    fn pace(&self) -> f64 {
        self.taken.share_of(self.least).clamp(1.0, SLOWEST_PACE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pace_follows_the_ops_within_bounds() {
        let mut stopwatch = Stopwatch::start();
        assert_eq!(stopwatch.pace(), 1.0);
        stopwatch.note_op(Nanos(100), Nanos(100));
        stopwatch.note_op(Nanos(500), Nanos(300));
        assert_eq!(stopwatch.pace(), 1.5);
        stopwatch.note_op(Nanos(1_000_000), Nanos(100));
        assert_eq!(stopwatch.pace(), SLOWEST_PACE);
    }
}
