//! Running totals of the tape's bytes by [maker](crate::Makers), with a copy from the moment of the peak.

use lowtide_text::HolderKind;
use lowtide_units::Bytes;

/// The kinds of holder that the tape can attribute to a maker.
const KINDS: [HolderKind; 3] = [HolderKind::Saved, HolderKind::Root, HolderKind::InUse];

/// A maker, and how many of its bytes are held for one reason.
pub type Share = (u32, HolderKind, Bytes);

#[derive(Clone, Copy, Default)]
struct Totals {
    now: [Bytes; KINDS.len()],
    at_peak: [Bytes; KINDS.len()],
    has_changed: bool,
}

/// Taking the copy costs only as much as has changed since the last one.
#[derive(Default)]
pub struct Holdings {
    makers: Vec<Totals>,
    changed: Vec<usize>,
}

impl Holdings {
    /// The total to which a change is about to be made.
    pub(crate) fn total_mut(&mut self, maker: u32, kind: HolderKind) -> Option<&mut Bytes> {
        let maker = maker as usize;
        if maker >= self.makers.len() {
            self.makers.resize(maker + 1, Totals::default());
        }
        let totals = &mut self.makers[maker];
        if !std::mem::replace(&mut totals.has_changed, true) {
            self.changed.push(maker);
        }
        Some(&mut totals.now[KINDS.iter().position(|&own| own == kind)?])
    }

    pub(crate) fn mark_peak(&mut self) {
        for maker in self.changed.drain(..) {
            let totals = &mut self.makers[maker];
            (totals.at_peak, totals.has_changed) = (totals.now, false);
        }
    }

    /// The bytes that only the tape holds, and that it cannot make again.
    pub fn roots(&self) -> Bytes {
        let shares = self.makers.iter().flat_map(|totals| KINDS.into_iter().zip(totals.now));
        shares.filter(|share| share.0 == HolderKind::Root).map(|share| share.1).sum()
    }

    /// The shares as they are now.
    pub fn now(&self) -> Vec<Share> {
        self.shares(|totals| totals.now)
    }

    /// The shares as they were at the last [`crate::Tape::mark_peak`].
    pub fn at_peak(&self) -> Vec<Share> {
        self.shares(|totals| totals.at_peak)
    }

    fn shares(&self, read: impl Fn(&Totals) -> [Bytes; KINDS.len()]) -> Vec<Share> {
        let shares = (0..).zip(&self.makers).flat_map(|(maker, totals)| {
            KINDS.into_iter().zip(read(totals)).map(move |(kind, bytes)| (maker, kind, bytes))
        });
        shares.filter(|share| share.2 > Bytes::ZERO).collect()
    }
}
