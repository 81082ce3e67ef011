//! Checks one call of an op against its reference and against dirty memory, and repairs it.

use lowtide_ops::Family;

use super::blank::{unwritten_finding, uses_blanks};
use super::decomposition::{Opinion, consult};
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
    /// The op has been found wrong before, so another fault needs no investigation.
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

impl Outcome {
    /// Whether something was wrong with the call.
    pub fn is_fault(&self) -> bool {
        matches!(self, Outcome::Repeated | Outcome::Found(..))
    }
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

    /// The call with its operands as they were before it ran.
    pub fn case(&self, call: &Call, operands: &[T]) -> Result<Case, T::Error> {
        let operands = operands.iter().enumerate().map(|(index, operand)| {
            let written = call.written.iter().position(|&written| written == index);
            let copy = written.map_or(&self.twins[index], |at| &self.originals[at]);
            copy.read(|view| Array::converted(view, operand.spec().clone()))
        });
        Ok(Case { call: call.clone(), operands: operands.collect::<Result<_, _>>()? })
    }
}

/// Judges a call that has made `actual`, and repairs it if that is due. `None` without a reference.
pub fn check<B: Bench>(
    bench: &mut B,
    call: &Call,
    operands: &[B::Tensor],
    brief: &Brief,
    copies: &Copies<B::Tensor>,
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
    copies: &'a Copies<B::Tensor>,
    actual: Live<B::Tensor>,
    reference: Live<B::Tensor>,
    tolerance: Tolerance,
}

impl<B: Bench> Check<'_, B> {
    fn judge(mut self) -> Result<Outcome, B::Error> {
        let Brief { is_first, is_culprit, .. } = *self.brief;
        let looks_right = self.passes_screen(&self.actual)?;
        // A kernel that reuses its output buffer overwrites the result each time that it runs.
        let kept = (!looks_right).then(|| to_arrays(&self.actual)).transpose()?;
        if (is_first || is_culprit)
            && let Some((operand, after)) = self.clobbered()?
        {
            return self.blame_for_input(operand, &after, kept);
        }
        let dirty = if self.brief.runs_dirty { self.suspect_dirty_run(looks_right)? } else { None };
        let mut outcome = self.pass();
        if !looks_right || dirty.is_some() || self.brief.blank.is_some() {
            let kept = kept.map_or_else(|| to_arrays(&self.actual), Ok)?;
            let tried = self.try_in_full(&kept, dirty);
            self.put_back(&kept)?;
            let proven;
            (outcome, proven) = tried?;
            self.repair(&proven)?;
        }
        if (is_first || is_culprit) && self.call.rule.decomposes && !outcome.is_fault() {
            return self.try_decomposition(outcome);
        }
        Ok(outcome)
    }

    fn blame_for_input(
        &mut self,
        operand: usize,
        after: &Array,
        suspect: Option<Outputs>,
    ) -> Result<Outcome, B::Error> {
        let (case, repairs) = (self.case()?, self.brief.repairs);
        if repairs {
            for (_, (operand, twin)) in self.read_only() {
                if !operand.resembles(twin, 0.0)? {
                    twin.read(|values| operand.write(values))??;
                }
            }
            if let Some(outputs) = suspect {
                let reference = to_arrays(&self.reference)?;
                let mut trial = Trial::new(&case, &reference, &self.tolerance);
                let proven = self.proven_wrong(&mut trial, &outputs)?;
                self.repair(&proven)?;
            }
        }
        if self.brief.is_culprit {
            return Ok(Outcome::Repeated);
        }
        let (place, phase) = self.locate()?;
        let (finding, script) = clobber_finding(case, (operand, after), repairs, place);
        Ok(Outcome::Found(Box::new(Finding { phase, ..finding }), Some(script)))
    }

    fn passes_screen(&self, outputs: &Live<B::Tensor>) -> Result<bool, B::Error> {
        for (found, expected) in pairs(outputs, &self.reference) {
            if !found.resembles(expected, self.tolerance.usual(found.spec()))? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// A host kernel on contiguous doubles or integers is its own reference.
    fn pass(&self) -> Outcome {
        let is_result_narrow = |it: &B::Tensor| it.spec().dtype != it.spec().dtype.widened();
        let mut results = self.actual.iter().flatten();
        if self.operands.iter().all(|it| it.spec().is_as_for_reference())
            && !results.any(|it| is_result_narrow(it) || it.spec().device.is_some())
        {
            Outcome::Skipped(Unchecked::NoReference)
        } else {
            Outcome::Passed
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

    /// Also returns the outputs that are to be replaced.
    fn try_in_full(
        &mut self,
        actual: &Outputs,
        dirty: Option<Outputs>,
    ) -> Result<(Outcome, Vec<usize>), B::Error> {
        let (case, mut outcome) = (self.case()?, self.pass());
        let reference = to_arrays(&self.reference)?;
        if let Some((operand, source)) = &self.brief.blank
            && uses_blanks(self.bench, &case, *operand, &reference)?
        {
            let (place, phase) = self.locate()?;
            let finding = Finding { phase, ..unwritten_finding(&case, *operand, source, place) };
            return Ok((Outcome::Found(Box::new(finding), None), Vec::new()));
        }
        let tolerance = &self.tolerance.clone();
        let mut trial = Trial::new(&case, &reference, tolerance);
        for (outputs, is_latent) in [(Some(actual), false), (dirty.as_ref(), true)] {
            let Some(outputs) = outputs else { continue };
            match trial.judge(self.bench, outputs)? {
                Verdict::Right => {}
                Verdict::Unsure => outcome = Outcome::Skipped(Unchecked::IllConditioned),
                Verdict::Wrong(mismatch) => {
                    let proven = self.proven_wrong(&mut trial, actual)?;
                    let (case, reference, is_repaired) = (&case, &reference, self.brief.repairs);
                    let fault = Fault {
                        case,
                        tolerance,
                        reference,
                        outputs,
                        mismatch,
                        is_latent,
                        is_repaired,
                    };
                    return Ok((self.blame(fault)?, proven));
                }
            }
        }
        Ok((outcome, Vec::new()))
    }

    /// Nothing is repaired on a decomposition's word alone: the fault may as well be its own.
    fn try_decomposition(&mut self, so_far: Outcome) -> Result<Outcome, B::Error> {
        let case = self.case()?;
        let reference = &match (consult(self.bench, &case)?, &so_far) {
            (Opinion::Differs(outputs), _) => outputs,
            (Opinion::Agrees, Outcome::Skipped(Unchecked::NoReference)) => {
                return Ok(Outcome::Passed);
            }
            _ => return Ok(so_far),
        };
        let (case, tolerance) = (&case.decomposed(), &self.tolerance.for_decomposition());
        let outputs = &to_arrays(&self.actual)?;
        let verdict = Trial::new(case, reference, tolerance).judge(self.bench, outputs)?;
        let Verdict::Wrong(mismatch) = verdict else { return Ok(so_far) };
        let (is_latent, is_repaired) = (false, false);
        let outcome = self.blame(Fault {
            case,
            tolerance,
            reference,
            outputs,
            mismatch,
            is_latent,
            is_repaired,
        });
        self.put_back(outputs)?;
        outcome
    }

    fn blame(&mut self, fault: Fault<'_>) -> Result<Outcome, B::Error> {
        if self.brief.is_culprit {
            return Ok(Outcome::Repeated);
        }
        let (place, phase) = self.locate()?;
        let (finding, script) = investigate(self.bench, fault, place)?;
        Ok(Outcome::Found(Box::new(Finding { phase, ..finding }), Some(script)))
    }

    /// Each output has to be proven wrong by itself, even if the op is a known culprit.
    fn proven_wrong(
        &mut self,
        trial: &mut Trial,
        actual: &Outputs,
    ) -> Result<Vec<usize>, B::Error> {
        let mut proven = Vec::new();
        for output in (0..actual.len()).filter(|_| self.brief.repairs) {
            if let Verdict::Wrong(_) = trial.judge_output(self.bench, actual, output)? {
                proven.push(output);
            }
        }
        Ok(proven)
    }

    fn case(&self) -> Result<Case, B::Error> {
        self.copies.case(&self.call, self.operands)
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

    /// Puts the reference's values in place of the kernel's, in these outputs.
    fn repair(&mut self, outputs: &[usize]) -> Result<(), B::Error> {
        for &at in outputs {
            let (Some(actual), Some(reference)) = (&self.actual[at], &self.reference[at]) else {
                continue;
            };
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
