//! Times a block in the same unit as its ops' costs.
//!
//! An op's cost is the least time that it has ever taken. Against the wall time of a step on a busy
//! machine, replays would look cheaper than they are.

use std::time::Instant;

/// A slower pace than this is one op's warm-up or a pause, which says nothing of the rest.
const SLOWEST_PACE: f64 = 2.0;

pub(crate) struct Stopwatch {
    started: Instant,
    /// What the ops so far took, and the least that they are known to take.
    taken: u64,
    least: u64,
}

impl Stopwatch {
    pub fn start() -> Stopwatch {
        Stopwatch { started: Instant::now(), taken: 0, least: 0 }
    }

    pub fn note_op(&mut self, taken: u64, least: u64) {
        (self.taken, self.least) = (self.taken + taken, self.least + least);
    }

    /// The nanoseconds that would have passed if everything had run as fast as it can.
    pub fn at_best_pace(&self) -> u64 {
        (self.started.elapsed().as_nanos() as f64 / self.pace()) as u64
    }

    fn pace(&self) -> f64 {
        (self.taken as f64 / self.least.max(1) as f64).clamp(1.0, SLOWEST_PACE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pace_follows_the_ops_within_bounds() {
        let mut stopwatch = Stopwatch::start();
        assert_eq!(stopwatch.pace(), 1.0);
        stopwatch.note_op(100, 100);
        stopwatch.note_op(500, 300);
        assert_eq!(stopwatch.pace(), 1.5);
        stopwatch.note_op(1_000_000, 100);
        assert_eq!(stopwatch.pace(), SLOWEST_PACE);
    }
}
