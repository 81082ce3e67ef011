//! Walks two aligned runs to the first difference that matters, and works out its cause.

use super::align::Piece;
use super::cause::{Cause, Divergence};
use super::{Action, Event, Origin, Seen, Stream};
use crate::finding::describe;
use crate::kernel::Arg;
use crate::words::relative;

/// A region's two runs.
#[derive(Clone, Copy)]
pub struct Runs<'a> {
    pub first: &'a Stream,
    pub second: &'a Stream,
}

/// The largest relative difference between what two events made.
pub fn gap(first: &Event, second: &Event) -> f64 {
    let pairs = first.products().iter().zip(second.products());
    pairs.map(|(a, b)| a.distance(b)).fold(0.0, f64::max)
}

fn difference(first: &Seen, second: &Seen) -> String {
    match first.distance(second) {
        f64::INFINITY => {
            format!(
                "is {} in the replay, but was {}",
                describe(&second.spec),
                describe(&first.spec)
            )
        }
        0.0 => "is another tensor in the replay".into(),
        distance => format!("differs by about {} in the replay", relative(distance)),
    }
}

fn result_difference(first: &Event, second: &Event) -> String {
    let pairs = first.products().iter().zip(second.products());
    let worst = pairs.max_by(|a, b| a.0.distance(a.1).total_cmp(&b.0.distance(b.1)));
    format!("its result {}", worst.map_or_else(|| "differs".into(), |(a, b)| difference(a, b)))
}

fn subject(event: &Event, operand: usize) -> String {
    match &event.call {
        Some(call) => format!("its input `{}`", call.operand_name(operand)),
        None => "a tensor that it needs for backward".into(),
    }
}

fn computes(event: &&&Event) -> bool {
    matches!(event.action, Action::Compute | Action::Import | Action::Compiled)
}

fn saves(events: &[&Event]) -> usize {
    events.iter().filter(|event| event.action == Action::Deliver).count()
}

impl<'a> Runs<'a> {
    /// The first difference that has a definite cause or is beyond rounding.
    pub fn first_divergence(self, pieces: &[Piece<'a>]) -> Option<Divergence<'a>> {
        let rounding = self.first.rounding();
        // The earliest difference since the values last agreed, and the earliest of all.
        let (mut suspect, mut earliest) = (None::<Divergence>, None);
        let mut is_shifted = false;
        for (index, piece) in pieces.iter().enumerate() {
            match piece {
                Piece::Apart(only_first, only_second) => {
                    let is_uneven = saves(only_first) != saves(only_second);
                    let is_tail = index + 1 == pieces.len() && only_second.is_empty();
                    if is_tail && !is_uneven {
                        break;
                    }
                    if self.first.is_selective && !is_uneven && only_second.is_empty() {
                        continue;
                    }
                    let found = self.apart(only_first, only_second);
                    if is_uneven && found.is_some() {
                        return suspect.or(found);
                    }
                    is_shifted |= is_uneven;
                    suspect = suspect.or(found);
                }
                Piece::Pair(a, b) if a.action == Action::View => {
                    suspect = suspect.or_else(|| self.changed_constant(a, b));
                }
                Piece::Pair(a, b) => {
                    let (gap, has_failed) = (gap(a, b), b.products().len() < a.products().len());
                    let is_large = gap > rounding;
                    let is_rerouted = is_shifted || self.swaps_weight(a, b).is_some();
                    if gap > 0.0 || has_failed || is_rerouted {
                        // Past a fork, events may be paired by accident.
                        let fork = suspect.clone().filter(|_| is_large);
                        let found = fork.or_else(|| self.changed_operand(a, b, is_shifted));
                        let found = found.or_else(|| self.changed_constant(a, b));
                        let found = found.or_else(|| is_large.then(|| self.on_its_own(a, b)));
                        if found.is_some() {
                            return found;
                        }
                    } else if a.action == Action::Compute {
                        earliest = earliest.or(suspect.take());
                    }
                }
            }
        }
        suspect.or(earliest)
    }

    /// What the replay reads that the first run made.
    pub fn leftovers(self) -> impl Iterator<Item = &'a Seen> {
        let reads = self.second.reads().map(|(_, tensor)| tensor);
        reads.filter(move |tensor| {
            self.first.made(tensor) && !matches!(tensor.history.origin, Origin::WeightCast { .. })
        })
    }

    /// An operand that was a stand-in the first time, and is the module's own parameter now.
    pub fn swaps_weight(self, a: &Event, b: &Event) -> Option<usize> {
        a.operands.iter().zip(&b.operands).position(|(old, new)| {
            let is_swapped = old.history.id != new.history.id && !old.is_parameter;
            is_swapped && new.is_parameter && old.needs_grad && self.first.is_outside(old)
        })
    }

    /// Explains ops that only one run has. `None` if they are only views and saves.
    fn apart(self, only_first: &[&'a Event], only_second: &[&'a Event]) -> Option<Divergence<'a>> {
        let (skipped, added) =
            (only_first.iter().find(computes), only_second.iter().find(computes));
        let event = *skipped.or(added)?;
        let symptom = match (skipped, added) {
            (Some(_), Some(other)) => {
                format!("the replay skipped it, and ran {} instead", self.in_replay(other))
            }
            (Some(_), None) => "the first run did this, and the replay skipped it".into(),
            _ => "the replay did this, and the first run did not".into(),
        };
        let is_made_here = |tensor: &&Seen| {
            let made = only_first.iter().flat_map(|event| &event.results);
            made.into_iter().any(|result| result.history.id == tensor.history.id)
        };
        let is_cast = |event: &&&Event| {
            let dtypes = event.operands.iter().chain(&event.results).map(|it| it.spec.dtype);
            event.call.as_ref().is_some_and(|call| call.rule.casts())
                && dtypes.into_iter().any(|it| it.is_half())
        };
        let mut ops = only_first.iter().chain(only_second).filter(computes);
        // Both runs passed through this line, and called other kernels there.
        let line_of = |run: &Stream, event: &Event| {
            Some(event.site.location.clone()).filter(|line| *line != run.entry.location)
        };
        let (own, other) =
            if skipped.is_some() { (self.first, self.second) } else { (self.second, self.first) };
        let line = line_of(own, event);
        let on_one_line = other.events.iter().any(|it| line_of(other, it) == line);
        let cause =
            match self.leftovers().find(is_made_here).and_then(|it| it.history.birth.clone()) {
                Some((_, site)) => Cause::CachedState(site),
                None if ops.all(|event| is_cast(&event)) => Cause::Autocast,
                None if self.first.draws_on_host => Cause::HostGenerator,
                None if on_one_line => Cause::Setting,
                None => Cause::Branch,
            };
        // The casts that autocast puts first say little about the line.
        let named = only_first.iter().filter(computes).find(|event| !is_cast(event));
        let named = named.filter(|it| it.site.location == event.site.location);
        Some(Divergence { event: named.copied().unwrap_or(event), symptom, cause })
    }

    fn in_replay(self, event: &Event) -> String {
        if event.site.location == self.second.entry.location {
            return event.site.op.clone();
        }
        format!("{} at {}", event.site.op, event.site.location)
    }

    /// Looks for a tensor from outside the region that is no longer what it was.
    fn changed_operand(self, a: &'a Event, b: &Event, is_shifted: bool) -> Option<Divergence<'a>> {
        let event = self.first.op_at(a);
        let pairs = || a.operands.iter().zip(&b.operands).enumerate();
        let has_changed = |(index, (old, new)): &(usize, (&Seen, &Seen))| {
            let is_outside = self.first.is_outside(old) || self.second.is_outside(new);
            (is_outside && old.distance(new) > 0.0) || self.swaps_weight(a, b) == Some(*index)
        };
        if let Some((index, (old, new))) = pairs().find(has_changed) {
            let symptom = format!("{} {}", subject(a, index), difference(old, new));
            return Some(Divergence { event, symptom, cause: self.why_changed(old, new) });
        }
        let is_switched =
            |(_, (old, new)): &(usize, (&Seen, &Seen))| old.needs_grad != new.needs_grad;
        let (index, (old, _)) = pairs().find(is_switched).filter(|_| is_shifted)?;
        let symptom = format!("{} needs a gradient in only one of the runs", subject(a, index));
        let is_cast = matches!(old.history.origin, Origin::WeightCast { .. });
        let cause = if is_cast { Cause::AutocastCache } else { Cause::ChangedRequiresGrad };
        Some(Divergence { event, symptom, cause })
    }

    fn why_changed(self, old: &Seen, new: &Seen) -> Cause {
        let is_region_line = |(born, site): &&(u64, crate::Site)| {
            *born >= self.first.start && self.first.events.iter().any(|it| it.site == *site)
        };
        if old.history.id == new.history.id {
            let write = new.history.write.as_ref().filter(|(time, _)| *time >= self.first.start);
            return match self.first.writer_of(old) {
                Some(writer) => Cause::SideEffect(writer.site.clone()),
                None => Cause::ChangedInput(write.map(|(_, site)| site.clone())),
            };
        }
        match (new.history.origin, new.history.birth.as_ref().filter(is_region_line)) {
            (Origin::WeightCast { .. }, _) if old.spec.dtype == new.spec.dtype => {
                Cause::ChangedInput(None)
            }
            _ if old.spec.dtype != new.spec.dtype => Cause::Autocast,
            (_, Some((_, site))) => Cause::CachedState(site.clone()),
            _ => Cause::SwappedInput,
        }
    }

    fn host_cause(self) -> Cause {
        if self.first.draws_on_host { Cause::HostGenerator } else { Cause::HostValue }
    }

    /// Looks for a number that Python passed differently.
    fn changed_constant(self, a: &'a Event, b: &Event) -> Option<Divergence<'a>> {
        let (old, new) = a.call.as_ref().zip(b.call.as_ref())?;
        let text = |arg: &Arg| arg.source(&|_| "tensor".into());
        let mut pairs = old.args.iter().zip(&new.args);
        // Flags such as `train` follow the grad mode, which is off in a reentrant first run.
        let is_number = |arg: &Arg| matches!(arg, Arg::Int(_) | Arg::Float(_));
        let is_large = gap(a, b) > self.first.rounding();
        let ((parameter, was), (_, is)) = pairs.find(|(a, b)| {
            a.0 == b.0 && text(&a.1) != text(&b.1) && (is_large || a.1.any(&is_number))
        })?;
        let name = &old.rule.parameters[*parameter];
        let symptom = format!("`{name}` is {} in the replay, but was {}", text(is), text(was));
        let cause = match was {
            Arg::Dtype(_) => Cause::Autocast,
            Arg::Bool(_) => Cause::Setting,
            _ => self.host_cause(),
        };
        Some(Divergence { event: a, symptom, cause })
    }

    /// Explains an op whose arguments seem to agree, and whose results do not.
    fn on_its_own(self, a: &'a Event, b: &Event) -> Divergence<'a> {
        let dtypes =
            |event: &Event| Vec::from_iter(event.products().iter().map(|it| it.spec.dtype));
        let cause = match &a.call {
            _ if a.action == Action::Import => self.host_cause(),
            _ if dtypes(a) != dtypes(b) => Cause::Autocast,
            Some(call)
                if call.draws() && call.arg("generator").is_some_and(|it| *it != Arg::None) =>
            {
                Cause::PrivateGenerator
            }
            Some(call) if call.draws() => Cause::DefaultGenerator,
            _ if self.first.draws_on_host => Cause::HostGenerator,
            _ if self.first.events.iter().any(|it| it.action == Action::Compiled) => {
                Cause::Recompiled
            }
            _ => Cause::Nondeterministic,
        };
        Divergence { event: self.first.op_at(a), symptom: result_difference(a, b), cause }
    }
}
