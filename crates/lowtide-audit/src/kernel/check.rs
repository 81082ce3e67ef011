//! Checks one call of an op against its reference and against dirty memory, and repairs it.

use lowtide_ops::Family;

use super::blank::{unwritten_finding, uses_blanks};
use super::investigate::clobber_finding;
use super::screen::are_equal;
use super::{Call, Case, Fault, Lab, Outputs, Reproduction, Tolerance, Trial, Venue, investigate};
use crate::{
    Array, Dtype, Finding, Phase, Place, Site, Spec, Tensor, Unchecked, Verdict, View, device_of,
};

/// As [`Outputs`], but live.
pub type Live<T> = Vec<Option<T>>;

/// The [`Lab`] of a call that has just run in the user's step.
pub trait Bench: Lab {
    /// The step's tensors.
    type Tensor: Tensor<Error = Self::Error>;

    /// Runs `call` on `operands`, which must be as `venue` needs them. `None` if the op refuses.
    fn run_on(
        &self,
        call: &Call,
        operands: &[Self::Tensor],
        venue: Venue,
    ) -> Result<Option<Live<Self::Tensor>>, Self::Error>;

    /// Whether the user lets `device` round the float32 inputs of products, or of convolutions.
    fn has_reduced_precision(&self, device: &str, convolves: bool) -> Result<bool, Self::Error>;

    /// Makes the call return a new tensor in place of `old`.
    fn replace(
        &mut self,
        old: &Self::Tensor,
        spec: Spec,
        values: View<'_>,
    ) -> Result<(), Self::Error>;

    /// Asked only for a finding.
    fn context(&self) -> Result<Context, Self::Error>;
}

/// What the step was doing when it made a call.
#[allow(missing_docs)]
pub struct Context {
    pub place: Place,
    pub in_backward: bool,
    pub in_optimizer: bool,
    pub is_grad_enabled: bool,
}

/// What a call is owed, and what is known about it beforehand.
pub struct Brief {
    pub(crate) repairs: bool,
    /// The op has been found wrong before, so a deviation needs no trial.
    pub(crate) is_culprit: bool,
    /// It is the step's first call with these shapes, which also gets the costlier checks.
    pub(crate) is_first: bool,
    /// Among those, it is run again on dirty memory.
    pub(crate) runs_dirty: bool,
    /// An operand with unwritten elements, and where it was allocated.
    pub(crate) blank: Option<(usize, Site)>,
}

/// How a check ended.
pub enum Outcome {
    /// The result agrees with the reference.
    Passed,
    /// The reference proves nothing.
    Skipped(Unchecked),
    /// A known culprit was wrong again.
    Repeated,
    /// A fault, with its script if it is the kernel's.
    Found(Box<Finding>, Option<Reproduction>),
}

/// What has to be copied before the op runs.
pub struct Copies<T> {
    /// The reference's operands.
    twins: Vec<T>,
    /// The operands that the op writes to, on the host, in the order of `Call::written`.
    originals: Vec<T>,
    /// The same again, laid out as the op had them, for the run on dirty memory.
    spares: Vec<T>,
}

impl<T: Tensor> Copies<T> {
    /// `copy` is given tensors, and makes a copy of each with the layout beside it.
    pub fn take(
        call: &Call,
        operands: &[T],
        brief: &Brief,
        copy: impl FnOnce(Vec<(&T, Spec)>) -> Result<Vec<T>, T::Error>,
    ) -> Result<Copies<T>, T::Error> {
        let written = || call.written.iter().map(|&index| &operands[index]);
        let twins = operands.iter().map(|it| (it, it.spec().for_reference()));
        let originals = written().map(|it| (it, Spec { device: None, ..it.spec().packed() }));
        let spares = written().filter(|_| brief.runs_dirty).map(|it| (it, it.spec().clone()));
        let mut twins = copy(twins.chain(originals).chain(spares).collect())?;
        let mut originals = twins.split_off(operands.len());
        let spares = originals.split_off(call.written.len());
        Ok(Copies { twins, originals, spares })
    }
}

/// Judges a call that has made `actual`, and repairs it if that is due. `None` without a reference.
pub fn check<B: Bench>(
    bench: &mut B,
    call: &Call,
    operands: &[B::Tensor],
    brief: &Brief,
    copies: Copies<B::Tensor>,
    actual: Live<B::Tensor>,
) -> Result<Option<Outcome>, B::Error> {
    let (inputs, outputs) =
        (operands.iter().map(Tensor::spec), actual.iter().flatten().map(Tensor::spec));
    if outputs.clone().next().is_none() {
        return Ok(None);
    }
    let call = call.with_result_dtype(inputs.clone(), outputs.clone());
    let reference = bench.run_on(&call, &copies.twins, Venue::Reference)?;
    let Some(reference) = reference.filter(|it| it.len() == actual.len()) else { return Ok(None) };

    let convolves = call.rule.family == Family::Convolution;
    let is_reduced = (convolves || call.rule.family == Family::Matmul)
        && inputs.clone().any(|spec| spec.dtype == Dtype::F32)
        && bench.has_reduced_precision(device_of(operands).unwrap_or("cpu"), convolves)?;
    let tolerance = Tolerance::new(&call, inputs, outputs, is_reduced.then_some(Dtype::Bf16));
    Check { bench, brief, call, operands, copies, actual, reference, tolerance }.judge().map(Some)
}

/// Copies of live outputs.
pub fn to_arrays<T: Tensor>(live: &Live<T>) -> Result<Outputs, T::Error> {
    live.iter().map(|it| it.as_ref().map(T::to_array).transpose()).collect()
}

fn pairs<'a, T>(first: &'a Live<T>, second: &'a Live<T>) -> impl Iterator<Item = (&'a T, &'a T)> {
    first.iter().zip(second).filter_map(|(a, b)| a.as_ref().zip(b.as_ref()))
}

/// A call that has run, beside its reference.
struct Check<'a, B: Bench> {
    bench: &'a mut B,
    brief: &'a Brief,
    call: Call,
    operands: &'a [B::Tensor],
    copies: Copies<B::Tensor>,
    actual: Live<B::Tensor>,
    reference: Live<B::Tensor>,
    tolerance: Tolerance,
}

impl<B: Bench> Check<'_, B> {
    fn judge(mut self) -> Result<Outcome, B::Error> {
        let (looks_right, repairs) = (self.passes_screen(&self.actual)?, self.brief.repairs);
        if self.brief.is_culprit {
            let is_wrong = !looks_right || self.clobbered()?.is_some();
            if is_wrong && repairs {
                self.repair()?;
            }
            return Ok(if is_wrong { Outcome::Repeated } else { self.pass() });
        }
        if self.brief.is_first
            && let Some((operand, after)) = self.clobbered()?
        {
            let (place, phase) = self.locate()?;
            let (finding, script) =
                clobber_finding(self.case()?, (operand, &after), repairs, place);
            if repairs {
                self.repair()?;
            }
            return Ok(Outcome::Found(Box::new(Finding { phase, ..finding }), Some(script)));
        }
        // A kernel that reuses its output buffer overwrites the result each time that it runs.
        let kept = (!looks_right).then(|| to_arrays(&self.actual)).transpose()?;
        let dirty = if self.brief.runs_dirty { self.suspect_dirty_run(looks_right)? } else { None };
        if looks_right && dirty.is_none() && self.brief.blank.is_none() {
            return Ok(self.pass());
        }
        let kept = kept.map_or_else(|| to_arrays(&self.actual), Ok)?;
        let outcome = self.try_in_full(&kept, dirty);
        self.put_back(&kept)?;
        if repairs && matches!(&outcome, Ok(Outcome::Found(it, _)) if it.blames_kernel()) {
            self.repair()?;
        }
        outcome
    }

    fn passes_screen(&self, outputs: &Live<B::Tensor>) -> Result<bool, B::Error> {
        for (found, expected) in pairs(outputs, &self.reference) {
            if !found.resembles(expected, self.tolerance.usual(found.spec()))? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// A host kernel in double precision, or on integers, is its own reference.
    fn pass(&self) -> Outcome {
        let operands = self.operands.iter().zip(&self.copies.twins);
        let mut all = operands.chain(pairs(&self.actual, &self.reference));
        if all.any(|(a, b)| a.spec().dtype != b.spec().dtype || a.spec().device.is_some()) {
            Outcome::Passed
        } else {
            Outcome::Skipped(Unchecked::NoReference)
        }
    }

    fn locate(&self) -> Result<(Place, Phase), B::Error> {
        let Context { place, in_backward, in_optimizer, is_grad_enabled } = self.bench.context()?;
        if in_backward {
            return Ok((place, Phase::Backward));
        }
        let (mut is_tracked, mut writes_weight) = (false, false);
        for (index, operand) in self.operands.iter().enumerate() {
            is_tracked |= is_grad_enabled && operand.needs_grad()?;
            writes_weight |= operand.is_parameter()? && self.call.written.contains(&index);
        }
        // The first test finds updates written by hand, and the second leaves out a closure.
        let is_update = (writes_weight && place.module.is_none()) || (in_optimizer && !is_tracked);
        Ok((place, if is_update { Phase::Optimizer } else { Phase::Forward }))
    }

    fn try_in_full(
        &mut self,
        actual: &Outputs,
        dirty: Option<Outputs>,
    ) -> Result<Outcome, B::Error> {
        let (case, mut outcome) = (self.case()?, self.pass());
        let reference = to_arrays(&self.reference)?;
        if let Some((operand, source)) = &self.brief.blank
            && uses_blanks(self.bench, &case, *operand, &reference)?
        {
            let (place, phase) = self.locate()?;
            let finding = Finding { phase, ..unwritten_finding(&case, *operand, source, place) };
            return Ok(Outcome::Found(Box::new(finding), None));
        }
        let mut trial = Trial::new(&case, &reference, &self.tolerance);
        for (outputs, is_latent) in [(Some(actual), false), (dirty.as_ref(), true)] {
            let Some(outputs) = outputs else { continue };
            let mismatch = match trial.judge(self.bench, outputs)? {
                Verdict::Right => continue,
                Verdict::Unsure => {
                    outcome = Outcome::Skipped(Unchecked::IllConditioned);
                    continue;
                }
                Verdict::Wrong(mismatch) => mismatch,
            };
            let (case, tolerance, reference) = (&case, &self.tolerance, &reference);
            let (is_repaired, (place, phase)) = (self.brief.repairs, self.locate()?);
            let fault =
                Fault { case, tolerance, reference, outputs, mismatch, is_latent, is_repaired };
            let (finding, script) = investigate(self.bench, fault, place)?;
            return Ok(Outcome::Found(Box::new(Finding { phase, ..finding }), Some(script)));
        }
        Ok(outcome)
    }

    /// The call with its operands as they were before it ran.
    fn case(&self) -> Result<Case, B::Error> {
        let operands = self.operands.iter().enumerate().map(|(index, operand)| {
            let written = self.call.written.iter().position(|&written| written == index);
            let copy = written.map_or(&self.copies.twins[index], |at| &self.copies.originals[at]);
            copy.read(|view| Array::converted(view, operand.spec().clone()))
        });
        Ok(Case { call: self.call.clone(), operands: operands.collect::<Result<_, _>>()? })
    }

    /// The operands in storages that the op has no right to change, with their twins.
    fn read_only(&self) -> impl Iterator<Item = (usize, (&B::Tensor, &B::Tensor))> {
        let written = || self.call.written.iter().map(|&at| &self.operands[at]);
        let all = self.operands.iter().zip(&self.copies.twins).enumerate();
        all.filter(move |(_, (operand, _))| !operand.aliases(written()))
    }

    /// An operand that the kernel has changed and the reference has not.
    fn clobbered(&self) -> Result<Option<(usize, Array)>, B::Error> {
        for (index, (operand, twin)) in self.read_only() {
            if !operand.resembles(twin, self.tolerance.usual(operand.spec()))? {
                return Ok(Some((index, operand.to_array()?)));
            }
        }
        Ok(None)
    }

    /// Runs the op again on dirty memory, and returns the outputs unless they are clearly right.
    fn suspect_dirty_run(&self, looks_right: bool) -> Result<Option<Outputs>, B::Error> {
        let mut operands = self.operands.to_vec();
        for (&index, spare) in self.call.written.iter().zip(&self.copies.spares) {
            operands[index] = spare.clone();
        }
        let Some(dirty) = self.bench.run_on(&self.call, &operands, Venue::DirtyDevice)? else {
            return Ok(None);
        };
        if self.passes_screen(&dirty)? {
            return Ok(None);
        }
        let outputs = to_arrays(&dirty)?;
        for ((actual, again), reference) in self.actual.iter().zip(&dirty).zip(&self.reference) {
            if let (true, Some(actual), Some(reference)) = (looks_right, actual, reference)
                && actual.aliases(again)
            {
                reference.read(|values| actual.write(values))??;
            }
        }
        Ok(Some(outputs))
    }

    fn put_back(&self, kept: &Outputs) -> Result<(), B::Error> {
        for (live, kept) in self.actual.iter().zip(kept) {
            if let (Some(live), Some(kept)) = (live, kept)
                && !live.read(|now| are_equal(now, kept.view()))?
            {
                live.write(kept.view())?;
            }
        }
        Ok(())
    }

    /// Puts the reference's values in place of the kernel's.
    fn repair(&mut self) -> Result<(), B::Error> {
        for (_, (operand, twin)) in self.read_only() {
            if !operand.resembles(twin, 0.0)? {
                twin.read(|values| operand.write(values))??;
            }
        }
        for (actual, reference) in pairs(&self.actual, &self.reference) {
            let (found, expected) = (actual.spec(), reference.spec());
            let fits = found.sizes == expected.sizes;
            if fits && actual.aliases(self.operands) {
                reference.read(|values| actual.write(values))??;
                continue;
            }
            let layout = if fits { found } else { expected }.packed();
            let spec = Spec { dtype: found.dtype, device: found.device.clone(), ..layout };
            reference.read(|values| self.bench.replace(actual, spec, values))??;
        }
        Ok(())
    }
}
