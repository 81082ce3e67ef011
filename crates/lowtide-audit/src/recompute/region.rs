//! One call of PyTorch's checkpoint: is any harm done?

use super::align::{Piece, align};
use super::cause::{Cause, Divergence};
use super::diverge::{Runs, gap};
use super::{Action, Event, History, Origin, Seen, Stream};
use crate::words::shape;
use crate::{Finding, Place};

/// How a replay ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending<'a> {
    /// It returned, or stopped early on purpose.
    Normal,
    /// It raised an error with this message.
    Raised(&'a str),
}

/// A checkpointed function's first run, against which each replay is judged.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Region {
    pub first: Stream,
    pub is_reentrant: bool,
}

impl Region {
    /// Judges a replay.
    pub fn judge(&self, second: &Stream, ending: Ending) -> Option<Finding> {
        let runs = Runs { first: &self.first, second };
        let pieces = align(&self.first, second);
        let harm = self.harm(runs, &pieces, ending);
        let is_plain = |it: &Divergence| it.cause.is_definite() || harm > self.first.rounding();
        let found = (harm > 0.0).then(|| runs.first_divergence(&pieces)).flatten().filter(is_plain);
        let found = match ending {
            Ending::Raised(message) if message.contains("memory") => None,
            Ending::Raised(message) => found
                .filter(|it| self.was_reached(it, &pieces))
                .or_else(|| self.obstacle(&pieces, message)),
            Ending::Normal => {
                found.or_else(|| self.unfilled(second)).or_else(|| self.shared_cast())
            }
        };
        let error = match &found.as_ref()?.cause {
            Cause::SharedCast => crate::Dtype::Bf16.epsilon(),
            _ if harm > 0.0 => harm,
            _ => f64::INFINITY,
        };
        Some(found?.finding(&self.first, Some(&second.entry), error))
    }

    /// The largest relative change in what backward receives or in the model's state.
    fn harm(&self, runs: Runs<'_>, pieces: &[Piece<'_>], ending: Ending) -> f64 {
        let Runs { first, second } = runs;
        // A reentrant first run has no graph, so what it leaves behind passes no gradient on.
        let loses_graph = self.is_reentrant && runs.leftovers().any(|it| it.history.is_trainable);
        if ending != Ending::Normal
            || loses_graph
            || first.deliveries().count() != second.deliveries().count()
        {
            return f64::INFINITY;
        }
        let delivered = first.deliveries().zip(second.deliveries()).map(|(a, b)| gap(a, b));
        let lasting = pieces.iter().filter_map(|piece| match piece {
            Piece::Pair(a, b) if self.is_reentrant && runs.swaps_weight(a, b).is_some() => {
                Some(f64::INFINITY)
            }
            Piece::Pair(a, b) => {
                let mut targets = a.targets().zip(b.targets());
                targets.any(|(old, new)| old.history.id == new.history.id).then(|| gap(a, b))
            }
            Piece::Apart(..) => None,
        });
        delivered.chain(lasting).fold(0.0, f64::max)
    }

    /// The events of the first run past the point at which the replay raised.
    fn unreached<'a, 'b>(pieces: &'b [Piece<'a>]) -> &'b [&'a Event] {
        match pieces.last() {
            Some(Piece::Apart(only_first, only_second)) if only_second.is_empty() => only_first,
            _ => &[],
        }
    }

    /// The ops that never ran because the replay raised are not why it did.
    fn was_reached(&self, divergence: &Divergence<'_>, pieces: &[Piece<'_>]) -> bool {
        let is_skipped = matches!(
            divergence.cause,
            Cause::Branch | Cause::Setting | Cause::HostGenerator | Cause::Autocast
        );
        !is_skipped || !Region::unreached(pieces).iter().any(|it| it.time == divergence.event.time)
    }

    /// Why a replay that had matched so far could not go on.
    fn obstacle<'a>(&'a self, pieces: &[Piece<'a>], message: &str) -> Option<Divergence<'a>> {
        let next = Region::unreached(pieces).iter().find(|it| it.action == Action::Compute);
        let writes_input = next.filter(|it| it.targets().any(|it| self.first.is_outside(it)));
        writes_input.map(|event| in_place_on_input(event)).or_else(|| {
            let (event, _) = self.cached_casts().next().filter(|_| message.contains("_to_copy"))?;
            let symptom = "the replay cast a weight that the first run did not, and raised".into();
            Some(Divergence {
                event: self.first.op_at(event),
                symptom,
                cause: Cause::AutocastCache,
            })
        })
    }

    /// The first run's uses of weights that autocast had cast earlier, and whether a region did.
    fn cached_casts(&self) -> impl Iterator<Item = (&Event, bool)> {
        self.first.reads().filter_map(|(event, tensor)| match tensor.history.origin {
            Origin::WeightCast { in_region } if self.first.is_outside(tensor) => {
                Some((event, in_region))
            }
            _ => None,
        })
    }

    fn shared_cast(&self) -> Option<Divergence<'_>> {
        let (event, _) =
            self.cached_casts().find(|&(_, in_region)| in_region && self.is_reentrant)?;
        let symptom =
            "the first run took this weight's cast from an earlier region; each replay casts anew";
        Some(Divergence {
            event: self.first.op_at(event),
            symptom: symptom.into(),
            cause: Cause::SharedCast,
        })
    }

    /// Finds a buffer that is saved first and filled afterwards, where the replay never got to.
    fn unfilled(&self, second: &Stream) -> Option<Divergence<'_>> {
        let saves = self.first.deliveries().zip(second.deliveries());
        let saved = saves.flat_map(|(a, b)| a.operands.iter().zip(&b.operands));
        let mut blank = saved.filter(|(old, new)| {
            old.history.origin == Origin::Blank && second.writer_of(new).is_none()
        });
        let event = blank.find_map(|(old, _)| self.first.writer_of(old))?;
        let symptom = "backward reads a tensor that the replay never filled".into();
        Some(Divergence { event, symptom, cause: Cause::EarlyStop })
    }

    /// Judges a first run that will have no replay, because none of its arguments needs a gradient.
    pub fn judge_frozen(&self) -> Option<Finding> {
        let (event, _) = self.first.reads().find(|(_, tensor)| tensor.needs_grad)?;
        let symptom = "it uses weights that need gradients, and they will get none".into();
        let divergence =
            Divergence { event: self.first.op_at(event), symptom, cause: Cause::FrozenInputs };
        Some(divergence.finding(&self.first, None, 1.0))
    }

    /// Explains why autograd would not start the replay. `now` gives a storage's present history.
    pub fn judge_refusal(&self, now: impl Fn(u64) -> Option<History>) -> Option<Finding> {
        let mut inputs =
            self.first.reads().filter(|(_, it)| self.first.is_outside(it) && !it.is_parameter);
        let divergence = inputs.find_map(|(event, tensor)| {
            if let Some(writer) = self.first.writer_of(tensor) {
                return Some(in_place_on_input(writer));
            }
            let (_, site) = now(tensor.history.id)?.write.filter(|it| it.0 >= self.first.start)?;
            let symptom = "its input was changed in place, so the replay cannot start".into();
            Some(Divergence {
                event: self.first.op_at(event),
                symptom,
                cause: Cause::ChangedInput(Some(site)),
            })
        });
        Some(divergence?.finding(&self.first, None, f64::INFINITY))
    }

    /// Judges the saved tensor with this number as backward takes it from the replay `second`.
    pub fn judge_unpacked(&self, second: &Stream, number: usize, tensor: &Seen) -> Option<Finding> {
        let save = second.deliveries().nth(number)?;
        let (time, writer) = tensor.history.write.clone().filter(|_| second.made(tensor))?;
        let error = save.operands.first()?.distance(tensor);
        let maker = tensor.history.birth.as_ref().and_then(|(born, _)| second.at(*born));
        let event =
            maker.filter(|it| it.site.location == save.site.location).unwrap_or(second.op_at(save));
        (time > save.time && error > 0.0).then(|| self.overwritten(second, event, writer, error))
    }

    /// Explains autograd's complaint that a tensor which a reentrant replay saved was modified.
    pub fn judge_complaint(&self, second: &Stream, complaint: &str) -> Option<Finding> {
        let is_named = |tensor: &&Seen| {
            second.made(tensor) && complaint.contains(&format!(" {}]", shape(&tensor.spec.sizes)))
        };
        let suspects = second.events.iter().filter_map(|writer| {
            let (born, _) = writer.targets().find(is_named)?.history.birth.as_ref()?;
            Some((second.at(*born)?, writer))
        });
        let squeezed = complaint.to_lowercase();
        let is_blamed = |maker: &Event| {
            let name = maker.site.op.split('.').nth(1).unwrap_or("").replace('_', "");
            squeezed.contains(&format!(" of {name}"))
        };
        let (maker, writer) = suspects.min_by_key(|(maker, _)| !is_blamed(maker))?;
        Some(self.overwritten(second, maker, writer.site.clone(), f64::INFINITY))
    }

    fn overwritten(
        &self,
        second: &Stream,
        event: &Event,
        writer: crate::Site,
        error: f64,
    ) -> Finding {
        let symptom = "a tensor that it needs for backward changed after it was saved".into();
        let divergence = Divergence { event, symptom, cause: Cause::Overwritten(writer) };
        divergence.finding(&self.first, Some(&second.entry), error)
    }

    /// The finding for a region at `place` that was not given the cache that its caller has.
    pub fn withheld_cache(place: Place) -> Finding {
        let symptom = "the region does not see the tokens that are already in the cache";
        Cause::CacheWithheld.finding(place, symptom, f64::INFINITY)
    }
}

fn in_place_on_input(event: &Event) -> Divergence<'_> {
    let symptom = "it writes to an input of the region, so the replay cannot repeat it".into();
    Divergence { event, symptom, cause: Cause::WritesInput }
}
