//! The address ranges that are reserved at one moment.

use std::collections::BTreeMap;

use crate::trace::Segment;

/// Disjoint segments. An expandable one may be released in other pieces than it was reserved in.
#[derive(Debug, Default)]
pub(crate) struct Ranges(BTreeMap<u64, Segment>);

impl Ranges {
    /// Adds `segment` in place of whatever it overlaps.
    pub fn insert(&mut self, segment: Segment) {
        self.remove(&segment);
        if segment.size > 0 {
            self.0.insert(segment.address, segment);
        }
    }

    /// Cuts `gone` out, and returns the bytes of it that were there.
    pub fn remove(&mut self, gone: &Segment) -> u64 {
        let mut removed = 0;
        while let Some((_, &hit)) = self.0.range(..gone.end()).next_back()
            && hit.end() > gone.address
            && gone.size > 0
        {
            self.0.remove(&hit.address);
            removed += hit.end().min(gone.end()) - hit.address.max(gone.address);
            if hit.address < gone.address {
                self.0.insert(hit.address, Segment { size: gone.address - hit.address, ..hit });
            }
            if hit.end() > gone.end() {
                let rest = Segment { address: gone.end(), size: hit.end() - gone.end(), ..hit };
                self.0.insert(rest.address, rest);
            }
        }
        removed
    }

    pub fn containing(&self, address: u64) -> Option<&Segment> {
        let (_, segment) = self.0.range(..=address).next_back()?;
        (address < segment.end()).then_some(segment)
    }

    /// In order of address.
    pub fn iter(&self) -> impl Iterator<Item = &Segment> {
        self.0.values()
    }
}
