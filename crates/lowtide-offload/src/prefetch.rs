//! Keeps copies of the tensors that are needed soonest in a *window* of the device's memory.

use lowtide_units::{Bytes, Nanos};
use rustc_hash::FxHashMap;

use crate::order::Order;
use crate::timeline::{Lane, Timeline};

/// The window holds one part in this many of what is streamed, which is two layers of most models.
const WINDOW_SHARE: u64 = 16;
/// But it holds so many typical tensors at least.
const FEWEST_TENSORS: u64 = 3;
/// Each use looks at most so far ahead.
const LOOKAHEAD: usize = 256;

/// What a tensor is known by from one iteration to the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Name {
    /// One that outlives the iteration, by its block.
    Lasting(u64),
    /// The n-th that the iteration has saved and moved.
    Saved(u32),
}

/// What to do at a use, in this order.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Transfers {
    /// Copies to let go.
    pub dropped: Vec<Name>,
    /// Copies to start.
    pub started: Vec<Name>,
}

/// The window for so many `streamed` bytes, in tensors of a `typical` size.
pub fn window_for(streamed: Bytes, typical: Bytes) -> Bytes {
    (streamed / WINDOW_SHARE).max(typical * FEWEST_TENSORS).min(streamed)
}

/// See the module's description.
#[derive(Default)]
pub struct Prefetcher {
    order: Order,
    window: Bytes,
    /// Each copy's size, and when it arrives.
    copies: FxHashMap<Name, (Bytes, Nanos)>,
    /// Rises with each use whose copy had been started, and falls with each other.
    hits: usize,
}

impl Prefetcher {
    /// An iteration begins, with a window of at `least` and at `most` so many bytes.
    pub fn begin(&mut self, least: Bytes, most: Bytes) {
        let (streamed, typical) = self.order.sizes();
        self.window = window_for(streamed, typical).max(least).min(most);
        self.hits = LOOKAHEAD / 4;
        self.order.begin();
    }

    /// The smallest window in which the last iteration's copies could overlap its kernels.
    pub fn least_window(&self) -> Bytes {
        self.order.sizes().1 * FEWEST_TENSORS
    }

    /// Returns the copies to let go.
    pub fn end(&mut self, is_whole: bool) -> Vec<Name> {
        self.order.end(is_whole);
        self.close()
    }

    /// Does without a window from here on. Returns the copies to let go.
    pub fn close(&mut self) -> Vec<Name> {
        self.window = Bytes::ZERO;
        self.copies.drain().map(|it| it.0).collect()
    }

    /// Its size.
    pub fn window(&self) -> Bytes {
        self.window
    }

    /// The part of the window that no copy takes now.
    pub fn unused(&self) -> Bytes {
        self.window.above(self.inside(self.copies.values().map(|it| it.0)))
    }

    /// A copy that is larger than the window is no part of it.
    fn inside(&self, sizes: impl Iterator<Item = Bytes>) -> Bytes {
        sizes.filter(|&it| it <= self.window).sum()
    }

    /// Whether a later use of `name` is expected to make a new copy.
    pub fn will_fetch_again(&self, name: Name) -> bool {
        self.order.comes_again(name) && !self.copies.contains_key(&name)
    }

    /// `name` is needed now. Tensors that are not `is_away` have nothing to fetch.
    pub fn note_use(
        &mut self,
        (name, bytes): (Name, Bytes),
        timeline: &mut Timeline,
        is_away: impl Fn(Name) -> bool,
    ) -> Transfers {
        self.order.note_use(name, bytes);
        let mut wanted = vec![(name, bytes)];
        let mut room = if bytes <= self.window { self.window - bytes } else { self.window };
        for (next, bytes) in self.order.coming(LOOKAHEAD) {
            if bytes > self.window || wanted.iter().any(|it| it.0 == next) || !is_away(next) {
                continue;
            }
            if bytes > room {
                break;
            }
            room -= bytes;
            wanted.push((next, bytes));
        }
        // Copies that are started on a wrong guess hold up the right ones.
        let is_missed = bytes <= self.window && !self.copies.contains_key(&name);
        self.hits = if is_missed { self.hits / 4 } else { (self.hits + 1).min(LOOKAHEAD / 4) };
        let missing = wanted.iter().filter(|it| !self.copies.contains_key(&it.0));
        let started = Vec::from_iter(missing.take(1 + self.hits).copied());
        let mut lacking = self.inside(started.iter().map(|it| it.1)).above(self.unused());
        let unwanted = self.copies.iter().filter(|copy| wanted.iter().all(|it| it.0 != *copy.0));
        let mut unwanted =
            Vec::from_iter(unwanted.map(|(&name, &(bytes, arrival))| (arrival, name, bytes)));
        unwanted.sort_unstable_by_key(|it| it.0);
        let mut dropped = Vec::new();
        for (_, name, bytes) in unwanted {
            if lacking > Bytes::ZERO || bytes > self.window || !is_away(name) {
                lacking = lacking.above(self.inside([bytes].into_iter()));
                dropped.extend(self.copies.remove(&name).map(|_| name));
            }
        }
        for &(name, bytes) in &started {
            self.copies.insert(name, (bytes, timeline.transfer(Lane::In, bytes)));
        }
        timeline.wait_until(self.copies[&name].1);
        Transfers { dropped, started: started.into_iter().map(|it| it.0).collect() }
    }

    /// Its copy has been let go, or was never made.
    pub fn forget(&mut self, name: Name) {
        self.copies.remove(&name);
    }
}
