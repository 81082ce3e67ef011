//! The memory at a step's peak or at a refusal. A step notes only numbers; they are named when an
//! error is raised or a report is read.

use lowtide_tape::{Backend, Share, Tape};
use lowtide_text::{Activation, Census, Holders, LimitKind, Logits, OpSite, Stage};
use lowtide_units::Bytes;

use crate::logits;

/// See the module's description.
#[derive(Clone, Default)]
pub struct Moment {
    pub(crate) shares: Vec<Share>,
    pub(crate) total: Bytes,
    /// The bytes in use before the running work began.
    pub(crate) settled: Bytes,
    /// The bytes in use when the step began.
    pub(crate) baseline: Bytes,
    /// What of those had left the device by then, and what has left since.
    pub(crate) departed: Bytes,
    pub(crate) departed_since: Bytes,
    pub(crate) stage: Stage,
    /// That of the running op, or of the running node.
    pub(crate) maker: u32,
    /// The makers' clock when the step began.
    pub(crate) since: u64,
}

/// A moment in words.
pub(crate) struct Named {
    pub holders: Holders,
    pub logits: Option<Logits>,
    pub is_at_logits: bool,
    pub site: Option<OpSite>,
}

impl Moment {
    /// What held the memory that a limit of this `kind` counts.
    pub fn holders<B: Backend>(&self, tape: &Tape<B>, census: &Census, kind: LimitKind) -> Holders {
        let offset = if kind == LimitKind::Extra { self.baseline } else { Bytes::ZERO };
        self.name(tape, census, false).holders.above(offset)
    }

    /// Unless the `census` `is_of_now`, gradients and state may have come or gone since.
    pub(crate) fn name<B: Backend>(
        &self,
        tape: &Tape<B>,
        census: &Census,
        is_of_now: bool,
    ) -> Named {
        let (makers, backend) = (tape.makers(), tape.describer());
        let found = logits::find(makers, backend, self.since, &census.vocabularies);
        let mut holders = Holders::default();
        for &(maker, kind, bytes) in &self.shares {
            if found.makers.contains(&maker) {
                holders.logits += bytes;
                continue;
            }
            let site = makers.all().get(maker as usize).map(|it| it.site).unwrap_or_default();
            let group = backend.module_name(site.class).unwrap_or_else(|| match maker {
                0 => "outside any module".into(),
                _ => backend.describe(site).line,
            });
            let module = backend.module_name(site.module);
            holders.activations.push(Activation { kind, group, module, bytes });
        }

        let unnamed = self.total.above(holders.total());
        let baseline = self.baseline.above(self.departed);
        let (mut old, mut new) = (unnamed.min(baseline), unnamed.above(baseline));
        holders.weights = take(&mut old, census.weights);
        // State and gradients are made all at once, so either all or none are from before the step.
        let if_whole = |old: &mut Bytes, bytes| match bytes <= *old + bytes / 64 {
            true => take(old, bytes),
            false => Bytes::ZERO,
        };
        holders.state = if_whole(&mut old, census.state);
        // Before an update, few may be left because the others have been offloaded.
        if census.gradients > census.trained / 2 || (is_of_now && self.stage == Stage::Update) {
            holders.gradients = if_whole(&mut old, census.gradients);
        }
        holders.weights += take(&mut old, self.departed_since);
        holders.earlier = old;
        let gradients = match self.stage {
            _ if is_of_now => census.gradients,
            Stage::Update => census.trained,
            _ => Bytes::ZERO,
        };
        holders.gradients += take(&mut new, gradients.above(holders.gradients));
        if is_of_now || self.stage == Stage::Update {
            holders.state += take(&mut new, census.state.above(holders.state));
        }
        let is_at_logits = self.stage != Stage::Update && found.makers.contains(&self.maker);
        let rise = take(&mut new, self.total.above(self.settled));
        match self.stage {
            Stage::Backward if is_at_logits => holders.logits += new,
            Stage::Backward => holders.gradients += new,
            Stage::Forward => holders.unrecorded = new,
            Stage::Update => holders.workspace = new,
        }
        *if is_at_logits { &mut holders.logits } else { &mut holders.workspace } += rise;

        let maker = makers.all().get(self.maker as usize);
        let maker = maker.filter(|it| it.clock > self.since && self.stage != Stage::Update);
        let site = maker.map(|it| backend.describe(it.site));
        Named { holders, logits: found.largest, is_at_logits, site }
    }
}

/// Takes as much of `bytes` out of `pool` as it has.
fn take(pool: &mut Bytes, bytes: Bytes) -> Bytes {
    let taken = bytes.min(*pool);
    *pool -= taken;
    taken
}
