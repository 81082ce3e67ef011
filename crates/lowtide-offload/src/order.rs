//! The order in which the last iteration used the tensors that are off the device.

use lowtide_units::Bytes;
use rustc_hash::FxHashMap;

use crate::prefetch::Name;

/// An iteration with more uses is not prefetched past them.
const MOST_USES: usize = 1 << 20;

#[derive(Default)]
pub(crate) struct Order {
    uses: Vec<(Name, Bytes)>,
    places: FxHashMap<Name, Vec<usize>>,
    /// The place of the use that is expected next.
    cursor: usize,
    /// The uses of the iteration in progress.
    recording: Option<Vec<(Name, Bytes)>>,
}

impl Order {
    pub fn begin(&mut self) {
        (self.cursor, self.recording) = (0, Some(Vec::new()));
    }

    /// An iteration that was cut short teaches nothing.
    pub fn end(&mut self, is_whole: bool) {
        self.cursor = 0;
        let Some(uses) = self.recording.take().filter(|_| is_whole) else { return };
        self.places.clear();
        for (place, &(name, _)) in uses.iter().enumerate() {
            self.places.entry(name).or_default().push(place);
        }
        self.uses = uses;
    }

    /// Goes to the nearest use of `name`, since a new plan may add or leave out some replays.
    pub fn note_use(&mut self, name: Name, bytes: Bytes) {
        if let Some(uses) = self.recording.as_mut().filter(|it| it.len() < MOST_USES) {
            uses.push((name, bytes));
        }
        let places = self.places.get(&name).map_or(&[][..], Vec::as_slice);
        let (behind, ahead) = places.split_at(places.partition_point(|&it| it < self.cursor));
        let behind = behind.last().map(|&place| (2 * (self.cursor - place), place));
        let ahead = ahead.first().map(|&place| (place - self.cursor, place));
        if let Some((_, place)) = ahead.into_iter().chain(behind).min() {
            self.cursor = place + 1;
        }
    }

    /// At most `count` uses each way. A saved value is fetched once, so one that has been passed
    /// over is still to come.
    pub fn coming(&self, count: usize) -> impl Iterator<Item = (Name, Bytes)> {
        let (behind, ahead) = self.uses.split_at(self.cursor);
        let behind = &behind[behind.len().saturating_sub(count)..];
        let passed = behind.iter().filter(|it| matches!(it.0, Name::Saved(_)));
        passed.chain(ahead.iter().take(count)).copied()
    }

    pub fn comes_again(&self, name: Name) -> bool {
        self.places.get(&name).and_then(|it| it.last()).is_some_and(|&it| it >= self.cursor)
    }

    /// The bytes of the distinct tensors, and the size of the one that has the middle byte of the uses.
    pub fn sizes(&self) -> (Bytes, Bytes) {
        let distinct = self.places.values().map(|places| self.uses[places[0]].1).sum();
        let mut sizes = Vec::from_iter(self.uses.iter().map(|it| it.1));
        sizes.sort_unstable();
        let mut left = sizes.iter().copied().sum::<Bytes>() / 2;
        let is_middle = |&size: &Bytes| {
            left = left.above(size);
            left == Bytes::ZERO
        };
        (distinct, sizes.into_iter().find(is_middle).unwrap_or_default())
    }
}
