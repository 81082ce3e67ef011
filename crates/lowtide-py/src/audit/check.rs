//! Checks one call of an op against its reference and against dirty memory, and repairs it.

use std::hash::{Hash, Hasher};

use lowtide_audit::kernel::{
    self, Call, Case, Fault, Reproduction, Tolerance, Trial, Venue, Verdict,
};
use lowtide_audit::{Array, Dtype, Finding, Place, Site, Spec, Unchecked};
use lowtide_ops::Family;
use pyo3::prelude::*;
use rustc_hash::FxHasher;

use super::bench::{Bench, device_of, to_arrays};
use super::held::Held;
use super::parsed::{Live, Parsed, substitute};
use super::scratch::Scratch;
use super::tools::{hidden, reading, use_tool};
use crate::torch::bindings;

/// What a call is owed, and what is known about it beforehand.
pub struct Brief {
    pub repairs: bool,
    /// The op has been found wrong before, so a deviation needs no trial.
    pub is_culprit: bool,
    /// It is the step's first call with these shapes, which also gets the costlier checks.
    pub is_first: bool,
    /// Among those, it is run again on dirty memory.
    pub runs_dirty: bool,
    /// An operand with unwritten elements, and where it was allocated.
    pub blank: Option<(usize, Site)>,
}

pub enum Outcome {
    Passed,
    Skipped(Unchecked),
    /// A known culprit was wrong again.
    Repeated,
    Found(Box<Finding>, Option<Reproduction>),
}

/// Equal for calls that take the same path through a kernel.
pub fn signature(parsed: &Parsed<'_>) -> u64 {
    let mut state = FxHasher::default();
    parsed.call.hash_path(&mut state);
    for Held { spec, .. } in &parsed.operands {
        (spec.dtype, &spec.sizes, &spec.strides, &spec.device).hash(&mut state);
    }
    state.finish()
}

/// What has to be copied before the op runs.
pub struct Copies<'py> {
    /// The reference's operands.
    twins: Vec<Held<'py>>,
    /// The operands that the op writes to, on the host, in the order of `Call::written`.
    originals: Vec<Held<'py>>,
    /// The same again, laid out as the op had them, for the run on dirty memory.
    spares: Vec<Held<'py>>,
}

impl<'py> Copies<'py> {
    pub fn take(
        py: Python<'py>,
        parsed: &Parsed<'py>,
        brief: &Brief,
        scratch: &mut Scratch,
    ) -> PyResult<Copies<'py>> {
        let written = || parsed.call.written.iter().map(|&index| &parsed.operands[index]);
        let twins = parsed.operands.iter().map(|it| (it, it.spec.for_reference()));
        let originals = written().map(|it| (it, Spec { device: None, ..it.spec.packed() }));
        let spares = written().filter(|_| brief.runs_dirty).map(|it| (it, it.spec.clone()));
        let wanted: Vec<_> = twins.chain(originals).chain(spares).collect();
        hidden(py, || {
            scratch.reset(py, wanted.iter().map(|(_, spec)| spec))?;
            let copy =
                |(source, spec): (&Held, Spec)| source.read(|it| scratch.hold(py, spec, it))?;
            let mut twins = wanted.into_iter().map(copy).collect::<PyResult<Vec<_>>>()?;
            let mut originals = twins.split_off(parsed.operands.len());
            let spares = originals.split_off(parsed.call.written.len());
            Ok(Copies { twins, originals, spares })
        })
    }
}

/// A call that has run, beside its reference.
pub struct Check<'a, 'py> {
    bench: Bench<'a, 'py>,
    brief: &'a Brief,
    call: Call,
    copies: Copies<'py>,
    actual: Live<'py>,
    reference: Live<'py>,
    tolerance: Tolerance,
}

fn pairs<'a, 'py>(
    first: &'a Live<'py>,
    second: &'a Live<'py>,
) -> impl Iterator<Item = (&'a Held<'py>, &'a Held<'py>)> {
    first.iter().zip(second).filter_map(|(a, b)| a.as_ref().zip(b.as_ref()))
}

impl<'a, 'py> Check<'a, 'py> {
    /// Computes the reference. `None` if there is none.
    pub fn new(
        parsed: &'a Parsed<'py>,
        brief: &'a Brief,
        copies: Copies<'py>,
        result: &Bound<'py, PyAny>,
    ) -> PyResult<Option<Check<'a, 'py>>> {
        let py = result.py();
        let actual = reading(py, || parsed.defined_outputs(result, &parsed.operands))?;
        let Some(actual) = actual.filter(|it| it.iter().any(Option::is_some)) else {
            return Ok(None);
        };
        let outputs = || actual.iter().flatten().map(|output| &output.spec);
        let operands = parsed.operands.iter().map(|operand| &operand.spec);
        let bench = Bench { py, parsed, block_bytes: outputs().map(Spec::span_bytes).collect() };
        bench.wait_for(&parsed.operands)?;
        let call = parsed.call.with_result_dtype(operands.clone(), outputs());
        let reference = bench.run_on(&call, &copies.twins, Venue::Reference)?;
        let Some(reference) = reference.filter(|it| it.len() == actual.len()) else {
            return Ok(None);
        };

        let is_convolution = call.rule.family == Family::Convolution;
        let asked = (device_of(&parsed.operands).unwrap_or("cpu"), is_convolution);
        let is_reduced = (is_convolution || call.rule.family == Family::Matmul)
            && operands.clone().any(|spec| spec.dtype == Dtype::F32)
            && use_tool(py, |it| &it.has_reduced_precision, asked)?.is_truthy()?;
        let tolerance =
            Tolerance::new(&call, operands, outputs(), is_reduced.then_some(Dtype::Bf16));
        Ok(Some(Check { bench, brief, call, copies, actual, reference, tolerance }))
    }

    fn parsed(&self) -> &'a Parsed<'py> {
        self.bench.parsed
    }

    fn passes_screen(&self, outputs: &Live<'py>) -> PyResult<bool> {
        reading(self.bench.py, || {
            for (found, expected) in pairs(outputs, &self.reference) {
                if !found.resembles(expected, self.tolerance.usual(&found.spec))? {
                    return Ok(false);
                }
            }
            Ok(true)
        })
    }

    /// A host kernel in double precision, or on integers, is its own reference.
    fn pass(&self) -> Outcome {
        let operands = self.parsed().operands.iter().zip(&self.copies.twins);
        let is_other =
            |(a, b): (&Held, &Held)| a.spec.dtype != b.spec.dtype || a.spec.device.is_some();
        if operands.chain(pairs(&self.actual, &self.reference)).any(is_other) {
            Outcome::Passed
        } else {
            Outcome::Skipped(Unchecked::NoReference)
        }
    }

    /// Judges the call, and repairs `result` if that is due. `place` is asked only for a finding.
    pub fn judge(
        mut self,
        result: &mut Bound<'py, PyAny>,
        place: impl Fn() -> PyResult<Place>,
    ) -> PyResult<Outcome> {
        let looks_right = self.passes_screen(&self.actual)?;
        if self.brief.is_culprit {
            let is_wrong = !looks_right || self.clobbered()?.is_some();
            if is_wrong && self.brief.repairs {
                self.repair(result)?;
            }
            return Ok(if is_wrong { Outcome::Repeated } else { self.pass() });
        }
        if self.brief.is_first
            && let Some((operand, after)) = self.clobbered()?
        {
            let (case, repairs) = (self.case()?, self.brief.repairs);
            let (finding, script) =
                kernel::clobber_finding(case, (operand, &after), repairs, place()?);
            if repairs {
                self.repair(result)?;
            }
            return Ok(Outcome::Found(Box::new(finding), Some(script)));
        }
        // A kernel that reuses its output buffer overwrites the result each time that it runs.
        let kept = (!looks_right).then(|| to_arrays(self.bench.py, &self.actual)).transpose()?;
        let dirty = if self.brief.runs_dirty { self.suspect_dirty_run(looks_right)? } else { None };
        if looks_right && dirty.is_none() && self.brief.blank.is_none() {
            return Ok(self.pass());
        }
        let kept = kept.map_or_else(|| to_arrays(self.bench.py, &self.actual), Ok)?;
        let outcome = self.try_in_full(&kept, dirty, place);
        reading(self.bench.py, || self.put_back(&kept))?;
        if self.brief.repairs && matches!(&outcome, Ok(Outcome::Found(it, _)) if it.blames_kernel())
        {
            self.repair(result)?;
        }
        outcome
    }

    fn try_in_full(
        &mut self,
        actual: &kernel::Outputs,
        dirty: Option<kernel::Outputs>,
        place: impl Fn() -> PyResult<Place>,
    ) -> PyResult<Outcome> {
        let (case, mut outcome) = (self.case()?, self.pass());
        let reference = to_arrays(self.bench.py, &self.reference)?;
        if let Some((operand, source)) = &self.brief.blank
            && kernel::uses_blanks(&mut self.bench, &case, *operand, &reference)?
        {
            let finding = kernel::unwritten_finding(&case, *operand, source, place()?);
            return Ok(Outcome::Found(Box::new(finding), None));
        }
        let mut trial = Trial::new(&case, &reference, &self.tolerance);
        for (outputs, is_latent) in [(Some(actual), false), (dirty.as_ref(), true)] {
            let Some(outputs) = outputs else { continue };
            let mismatch = match trial.judge(&mut self.bench, outputs)? {
                Verdict::Right => continue,
                Verdict::Unsure => {
                    outcome = Outcome::Skipped(Unchecked::IllConditioned);
                    continue;
                }
                Verdict::Wrong(mismatch) => mismatch,
            };
            let (case, tolerance, reference) = (&case, &self.tolerance, &reference);
            let is_repaired = self.brief.repairs;
            let fault =
                Fault { case, tolerance, reference, outputs, mismatch, is_latent, is_repaired };
            let (finding, script) = kernel::investigate(&mut self.bench, fault, place()?)?;
            return Ok(Outcome::Found(Box::new(finding), Some(script)));
        }
        Ok(outcome)
    }

    /// The call with its operands as they were before it ran.
    fn case(&self) -> PyResult<Case> {
        let operands = self.parsed().operands.iter().zip(&self.copies.twins).enumerate();
        let before = |(index, (operand, twin)): (usize, (&Held, &Held))| {
            let written = self.call.written.iter().position(|&written| written == index);
            let copy = written.map_or(twin, |at| &self.copies.originals[at]);
            copy.read(|view| Array::converted(view, operand.spec.clone()))
        };
        let operands = reading(self.bench.py, || operands.map(before).collect())?;
        Ok(Case { call: self.call.clone(), operands })
    }

    /// The operands in storages that the op has no right to change, with their twins.
    fn read_only(&self) -> impl Iterator<Item = (usize, (&Held<'py>, &Held<'py>))> {
        let operands = &self.parsed().operands;
        let is_written =
            |it: &Held| self.call.written.iter().any(|&at| operands[at].storage.is(&it.storage));
        let all = operands.iter().zip(&self.copies.twins).enumerate();
        all.filter(move |(_, (operand, _))| !is_written(operand))
    }

    /// An operand that the kernel has changed and the reference has not.
    fn clobbered(&self) -> PyResult<Option<(usize, Array)>> {
        reading(self.bench.py, || {
            for (index, (operand, twin)) in self.read_only() {
                if !operand.resembles(twin, self.tolerance.usual(&operand.spec))? {
                    return Ok(Some((index, operand.to_array()?)));
                }
            }
            Ok(None)
        })
    }

    /// Runs the op again on dirty memory, and returns the outputs unless they are clearly right.
    fn suspect_dirty_run(&self, looks_right: bool) -> PyResult<Option<kernel::Outputs>> {
        let (py, mut operands) = (self.bench.py, self.parsed().operands.clone());
        for (&index, spare) in self.call.written.iter().zip(&self.copies.spares) {
            operands[index] = spare.clone();
        }
        let Some(dirty) = self.bench.run_on(&self.call, &operands, Venue::DirtyDevice)? else {
            return Ok(None);
        };
        if self.passes_screen(&dirty)? {
            return Ok(None);
        }
        let outputs = to_arrays(py, &dirty)?;
        for ((actual, again), reference) in self.actual.iter().zip(&dirty).zip(&self.reference) {
            if let (true, Some(actual), Some(again), Some(reference)) =
                (looks_right, actual, again, reference)
                && actual.storage.is(&again.storage)
            {
                hidden(py, || reference.read(|values| actual.write(values))?)?;
            }
        }
        Ok(Some(outputs))
    }

    fn put_back(&self, kept: &kernel::Outputs) -> PyResult<()> {
        for (live, kept) in self.actual.iter().zip(kept) {
            if let (Some(live), Some(kept)) = (live, kept)
                && !live.read(|now| kernel::are_equal(now, kept.view()))?
            {
                live.write(kept.view())?;
            }
        }
        Ok(())
    }

    /// Puts the reference's values in place of the kernel's.
    fn repair(&self, result: &mut Bound<'py, PyAny>) -> PyResult<()> {
        let (py, operands) = (self.bench.py, &self.parsed().operands);
        // The new results are the step's own memory, so a budget counts them.
        bindings(py)?.unseen(py, || {
            for (_, (operand, twin)) in self.read_only() {
                if !operand.resembles(twin, 0.0)? {
                    twin.read(|values| operand.write(values))??;
                }
            }
            for (actual, reference) in pairs(&self.actual, &self.reference) {
                let fits = actual.spec.sizes == reference.spec.sizes;
                if fits && operands.iter().any(|operand| operand.storage.is(&actual.storage)) {
                    reference.read(|values| actual.write(values))??;
                    continue;
                }
                let layout = if fits { &actual.spec } else { &reference.spec }.packed();
                let spec =
                    Spec { dtype: actual.spec.dtype, device: actual.spec.device.clone(), ..layout };
                let fresh = reference.read(|values| Held::new(py, spec, values))??;
                *result = substitute(result.clone(), &actual.tensor, &fresh.tensor)?;
            }
            Ok(())
        })
    }
}
