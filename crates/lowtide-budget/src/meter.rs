//! Reads a device's memory use, and remembers what work has taken.

use lowtide_tape::Turnover;
use lowtide_units::{Bytes, Digest};
use rustc_hash::FxHashMap;

use crate::trace::Signature;

/// Measurements are forgotten when there are this many, as with ever new shapes.
const MOST_MEASUREMENTS: usize = 1 << 16;

/// Work that is so many times larger is other work, which only looks alike.
const MOST_SCALING: u64 = 16;

/// A device's memory use.
#[derive(Clone, Copy, Debug)]
pub struct Reading {
    /// In use now.
    pub now: Bytes,
    /// The most in use since the last reading.
    pub peak: Bytes,
    /// If the gauge misses what happens between readings: the most that it could have missed.
    pub bound: Option<Bytes>,
}

impl Reading {
    fn plus(self, bytes: Bytes) -> Reading {
        let bound = self.bound.map(|it| it + bytes);
        Reading { now: self.now + bytes, peak: self.peak + bytes, bound }
    }
}

/// Takes a reading, and starts the next one's peak.
pub type Gauge<E> = Box<dyn FnMut() -> Result<Reading, E> + Send>;

pub(crate) struct Meter<E> {
    gauge: Gauge<E>,
    /// Gradients that the gauge cannot see.
    unseen: Bytes,
    /// What offloading holds in reserve, which counts as in use but is no part of a true peak.
    padding: Bytes,
    /// The last reading, with the peak of them all.
    overall: Reading,
    /// What the tape had allocated and freed by that reading. `None` if others may have since.
    turnover: Option<Turnover>,
}

impl<E> Meter<E> {
    pub fn new(mut gauge: Gauge<E>) -> Result<Self, E> {
        let now = gauge()?.now;
        Ok(Meter {
            gauge,
            unseen: Bytes::ZERO,
            padding: Bytes::ZERO,
            overall: Reading { now, peak: now, bound: None },
            turnover: None,
        })
    }

    pub fn read(&mut self) -> Result<Reading, E> {
        let seen = (self.gauge)()?;
        self.turnover = None;
        Ok(self.note(seen.plus(self.unseen)))
    }

    /// For a gauge that is slow to read. Unless others may have allocated since the last reading,
    /// this works out the next from the tape's `turnover`, as long as it is at `most` so high.
    pub fn reckon(&mut self, turnover: Turnover, most: Option<Bytes>) -> Result<Reading, E> {
        let since = |then: Turnover| {
            (self.overall.now + turnover.made + then.freed).above(then.made + turnover.freed)
        };
        let reading = match self.turnover.map(since).filter(|&now| most.is_none_or(|it| now <= it))
        {
            Some(now) => self.note(Reading { now, peak: now, bound: None }),
            None => self.read()?,
        };
        self.turnover = Some(turnover);
        Ok(Reading { bound: None, ..reading })
    }

    /// Others may have allocated.
    pub fn distrust_reckoning(&mut self) {
        self.turnover = None;
    }

    fn note(&mut self, reading: Reading) -> Reading {
        self.overall = Reading { peak: reading.peak.max(self.overall.peak), ..reading };
        reading.plus(self.padding)
    }

    /// Whether the last reading had a [bound](Reading::bound).
    pub fn has_bounds(&self) -> bool {
        self.overall.bound.is_some() && self.turnover.is_none()
    }

    /// Forgets the peak so far.
    pub fn restart(&mut self) -> Result<(), E> {
        let now = (self.gauge)()?.now;
        self.overall = Reading { now, peak: now, bound: None };
        Ok(())
    }

    pub fn padding(&self) -> Bytes {
        self.padding
    }

    pub fn set_padding(&mut self, bytes: Bytes) {
        self.padding = bytes;
    }

    pub fn set_unseen(&mut self, bytes: Bytes) {
        self.unseen = bytes;
    }

    pub fn now(&self) -> Bytes {
        self.overall.now + self.padding
    }

    pub fn peak(&self) -> Bytes {
        self.overall.peak
    }
}

/// What has been measured, for each kind of work.
#[derive(Default)]
pub(crate) struct Measurements<T>(FxHashMap<Digest, T>);

impl<T: Copy> Measurements<T> {
    pub fn get(&self, work: Digest) -> Option<T> {
        self.0.get(&work).copied()
    }

    /// Combines `new` with what was known, and returns the result.
    pub fn merge(&mut self, work: Digest, new: T, combine: fn(T, T) -> T) -> T {
        if self.0.len() >= MOST_MEASUREMENTS {
            self.0.clear();
        }
        *self.0.entry(work).and_modify(|old| *old = combine(*old, new)).or_insert(new)
    }
}

/// The work that took more than was expected, with its size and its growth the last time it did.
/// The estimate would be as wrong at a shape that has not been measured.
#[derive(Default)]
pub(crate) struct Underestimates(Measurements<(Bytes, Bytes)>);

impl Underestimates {
    pub fn note(&mut self, work: Signature, growth: Bytes) {
        self.0.merge(work.structure, (work.size, growth), |_, new| new);
    }

    /// What `work` takes if it grows in proportion to its size.
    pub fn scaled(&self, work: Signature) -> Bytes {
        let known = self.0.get(work.structure);
        let known =
            known.filter(|&(size, _)| size > Bytes::ZERO && work.size / MOST_SCALING <= size);
        known.map_or(Bytes::ZERO, |(size, growth)| {
            Bytes((growth.0 as f64 * work.size.share_of(size)).ceil() as u64)
        })
    }
}
