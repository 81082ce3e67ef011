//! Running totals of the tape's bytes by module, with a copy from the moment of the peak.

use lowtide_text::HolderKind;
use lowtide_units::Bytes;

/// The kinds of holder that the tape can attribute to a module.
const KINDS: [HolderKind; 3] = [HolderKind::Saved, HolderKind::Root, HolderKind::InUse];

#[derive(Clone, Copy, Default)]
struct Totals {
    now: [Bytes; KINDS.len()],
    at_peak: [Bytes; KINDS.len()],
    has_changed: bool,
}

/// Taking the copy costs only as much as has changed since the last one.
#[derive(Default)]
pub struct Holdings {
    modules: Vec<Totals>,
    changed: Vec<usize>,
}

impl Holdings {
    /// The total to which a change is about to be made.
    pub(crate) fn total_mut(&mut self, module: u32, kind: HolderKind) -> Option<&mut Bytes> {
        let module = module as usize;
        if module >= self.modules.len() {
            self.modules.resize(module + 1, Totals::default());
        }
        let totals = &mut self.modules[module];
        if !std::mem::replace(&mut totals.has_changed, true) {
            self.changed.push(module);
        }
        Some(&mut totals.now[KINDS.iter().position(|&own| own == kind)?])
    }

    pub(crate) fn mark_peak(&mut self) {
        for module in self.changed.drain(..) {
            let totals = &mut self.modules[module];
            (totals.at_peak, totals.has_changed) = (totals.now, false);
        }
    }

    /// The bytes that only the tape holds, and that it cannot make again.
    pub fn roots(&self) -> Bytes {
        let shares = self.modules.iter().flat_map(|totals| KINDS.into_iter().zip(totals.now));
        shares.filter(|share| share.0 == HolderKind::Root).map(|share| share.1).sum()
    }

    /// Module, kind and bytes, as they were at the last [`crate::Tape::mark_peak`].
    pub fn at_peak(&self) -> impl Iterator<Item = (u32, HolderKind, Bytes)> + '_ {
        let shares = (0..).zip(&self.modules).flat_map(|(module, totals)| {
            KINDS.into_iter().zip(totals.at_peak).map(move |(kind, bytes)| (module, kind, bytes))
        });
        shares.filter(|share| share.2 > Bytes::ZERO)
    }
}
