//! Turns a wrong result into a finding: is it the kernel's arithmetic or its memory, and when?

use super::shrink::{Shrinker, prime};
use super::trial::distance;
use super::{Case, Lab, Mismatch, Outputs, Reproduction, Tolerance, Venue};
use crate::words::{contrast, count, relative, shape, without_overload};
use crate::{Array, Finding, Kind, Place};

/// Two runs agree if they are this much closer to each other than to the reference.
const AGREEMENT: f64 = 0.01;

const DISPUTED: &str = "the kernel gives this in float64 too, so nothing proves which of the two is \
    right, and repair leaves it alone; write this step with other ops; finding.save(dir) writes a \
    script for a bug report";
const WIDEN: &str = "give this op its inputs and weights in a wider dtype, or train around it with \
    audit(repair=True)";

/// A result that a [trial](super::Trial) found wrong.
#[allow(missing_docs)]
pub struct Fault<'a> {
    pub case: &'a Case,
    pub tolerance: &'a Tolerance,
    pub reference: &'a Outputs,
    pub outputs: &'a Outputs,
    pub mismatch: Mismatch,
    /// The step's own result was right: these outputs are from a run on dirty memory.
    pub is_latent: bool,
    pub is_repaired: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Nature {
    Steady,
    /// It depends on more than its inputs.
    Stale,
    /// It did not happen again.
    Fleeting,
    /// It shows only in long sums, and not in a wider dtype.
    ShortOfBits,
}

impl Fault<'_> {
    fn pick<'a>(&self, outputs: &'a Outputs) -> Option<&'a Array> {
        outputs.get(self.mismatch.output)?.as_ref()
    }

    fn are_close(&self, first: &Outputs, second: &Outputs) -> bool {
        let (Some(first), Some(second)) = (self.pick(first), self.pick(second)) else {
            return true;
        };
        let (values, dtype) = (first.view().values(), first.spec().dtype);
        first.spec().sizes == second.spec().sizes
            && distance(&values, &second.view().values(), dtype)
                <= AGREEMENT * self.mismatch.error.min(1.0)
    }

    /// Runs the case again on dirty memory, at once and then after a call of another shape.
    fn nature<L: Lab>(&self, lab: &mut L) -> Result<Nature, L::Error> {
        let again = lab.run(self.case, Venue::DirtyDevice)?;
        prime(lab, self.case)?;
        let reruns = [again, lab.run(self.case, Venue::DirtyDevice)?];
        let all_match = |outputs| reruns.iter().flatten().all(|it| self.are_close(it, outputs));
        Ok(match () {
            _ if self.is_latent => Nature::Stale,
            _ if all_match(self.outputs) => Nature::Steady,
            _ if all_match(self.reference) => Nature::Fleeting,
            _ => Nature::Stale,
        })
    }

    fn message(&self, nature: Nature) -> String {
        let Mismatch { output, error, wrong: (wrong, total), worst, .. } = self.mismatch;
        let reference = match self.case.call.is_decomposed {
            true => "PyTorch's decomposition of the op in float64",
            false => "a float64 CPU reference",
        };
        let is_alone = self.outputs.iter().flatten().count() == 1;
        let subject = if is_alone { "its result".into() } else { format!("its output {output}") };
        let sizes =
            |outputs| self.pick(outputs).map(|it| shape(&it.spec().sizes)).unwrap_or_default();
        let size = match worst.map(|(found, expected)| contrast(found, expected)) {
            None => format!(
                "{subject} has shape {}, not {}",
                sizes(self.outputs),
                sizes(self.reference)
            ),
            Some([found, expected]) => format!(
                "{subject} is off by {} from {reference}: {} of {} values are wrong, such as {found} for {expected}",
                relative(error),
                count(wrong),
                count(total),
            ),
        };
        match nature {
            _ if self.is_latent => format!(
                "it reads memory that it has not cleared; this step was lucky, but on dirty memory\n{size}"
            ),
            Nature::Stale => format!(
                "{size}\nthe same inputs give other results on other runs, so it depends on what a reused buffer held"
            ),
            Nature::Fleeting => format!("{size}\nit was right when run again on the same inputs"),
            Nature::ShortOfBits => format!(
                "{size}\nit keeps a long sum in {}, where small terms are rounded away",
                self.tolerance.precision.name()
            ),
            Nature::Steady => size,
        }
    }
}

fn help(op: &str, is_repaired: bool) -> String {
    let report = "finding.save(dir) writes a script for a bug report";
    let op = without_overload(op);
    if is_repaired {
        format!(
            "wrong results are being replaced; audit(repair=True, only=\"{op}\") checks just this op; {report}"
        )
    } else {
        format!(
            "the fault is in the kernel, not your model; audit(repair=True) trains around it; {report}"
        )
    }
}

/// Finds the fault's cause and trigger, and a small case that shows it. The phase is left unset.
pub fn investigate<L: Lab>(
    lab: &mut L,
    fault: Fault<'_>,
    place: Place,
) -> Result<(Finding, Reproduction), L::Error> {
    let mut nature = fault.nature(lab)?;
    let is_stale = nature == Nature::Stale;
    let (case, mismatch) = (fault.case.clone(), fault.mismatch.clone());
    let mut shrinker = Shrinker { lab, case, mismatch, tolerance: fault.tolerance, is_stale };
    let (triggers, needs_dtype) =
        if nature == Nature::Fleeting { (Vec::new(), false) } else { shrinker.run()? };
    if nature == Nature::Steady && needs_dtype && shrinker.mismatch.has_long_sums {
        nature = Nature::ShortOfBits;
    }
    let (kind, cause) = match nature {
        Nature::Steady => (Kind::Kernel, "wrong-result"),
        Nature::ShortOfBits => (Kind::Kernel, "low-precision-sum"),
        Nature::Fleeting => (Kind::Kernel, "intermittent"),
        Nature::Stale => (Kind::StaleMemory, "reused-buffer"),
    };
    let finding = Finding {
        inputs: fault.case.operands.iter().map(|it| it.spec().clone()).collect(),
        message: fault.message(nature),
        trigger: (!triggers.is_empty()).then(|| triggers.join("; ")),
        help: match nature {
            _ if fault.case.call.is_decomposed => DISPUTED.into(),
            Nature::ShortOfBits if !fault.is_repaired => WIDEN.into(),
            _ => help(&place.op, fault.is_repaired),
        },
        repaired: fault.is_repaired,
        ..Finding::new(kind, cause, place, fault.mismatch.error)
    };
    Ok((finding, Reproduction::new(shrinker.case, shrinker.mismatch.error, is_stale)))
}

/// The finding for a kernel that left `after` in an operand that it should only have read.
pub fn clobber_finding(
    case: Case,
    (operand, after): (usize, &Array),
    is_repaired: bool,
    place: Place,
) -> (Finding, Reproduction) {
    let before = case.operands[operand].view().values();
    let error = distance(&after.view().values(), &before, after.spec().dtype);
    let name = case.call.operand_name(operand);
    let finding = Finding {
        inputs: case.operands.iter().map(|it| it.spec().clone()).collect(),
        message: format!(
            "it changed its input `{name}` by {}, and should only read it",
            relative(error)
        ),
        help: help(&place.op, is_repaired),
        repaired: is_repaired,
        ..Finding::new(Kind::Kernel, "overwrites-input", place, error)
    };
    (finding, Reproduction::new(case, error, false))
}
