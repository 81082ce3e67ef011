//! Is PyTorch's derivative of a built-in op the true one?
//!
//! As the op runs, its formula gets a quick [check](crate::formula) on a sample of its operands.
//! One that fails is only a suspect, since the step may never use the part that is wrong. It is
//! tried in backward, with the gradients that the op really receives.

use lowtide_ops::Domain;

use crate::formula::{Disagreement, Function, check_as_is};
use crate::kernel::{Arg, Call, Case, LARGEST_WHOLE, Lab, Outputs, Venue, sample, undecided};
use crate::words::without_overload;
use crate::{Array, Dtype, Finding, Place, Spec, Verdict};

/// The quick check cuts larger operands down to about this many elements.
const SAMPLE: usize = 1 << 12;
/// Probabilities from a `log_softmax` in bfloat16 sum to 1 within this.
const NORMALIZED: f64 = 0.05;

/// A [`Lab`] that can run an op under autograd.
pub trait Autograd: Lab {
    /// For each of the [`Outputs`], whether it has a derivative if the `tracked` operands do.
    fn differentiable(
        &mut self,
        case: &Case,
        tracked: &[usize],
    ) -> Result<Option<Vec<bool>>, Self::Error>;

    /// The gradients of those operands, given the `gradients` of some of the outputs.
    fn gradients(
        &mut self,
        case: &Case,
        tracked: &[usize],
        gradients: &Outputs,
    ) -> Result<Option<Vec<Array>>, Self::Error>;
}

/// One call of an op whose derivative the step is going to take.
pub struct Derivative {
    /// The call, as it was before it ran.
    pub case: Case,
    /// The operands that need a gradient.
    pub tracked: Vec<usize>,
    /// The first operand is a leaf, or a rearranged one, so nothing keeps it normalized.
    pub is_free: bool,
}

/// Whether the call asks for the true derivative, and not for a deliberate change to it.
pub(crate) fn is_claimed(call: &Call) -> bool {
    let is_padded = matches!(call.arg("padding_idx"), Some(Arg::Int(0..)));
    call.rule.domain != Domain::Empty
        && call.arg("rounding_mode").is_none_or(|it| *it == Arg::None)
        && call.arg("scale_grad_by_freq") != Some(&Arg::Bool(true))
        && !(is_padded && without_overload(&call.rule.op) == "aten.embedding")
}

impl Derivative {
    /// The quick check. A suspect comes with the outputs that have a derivative.
    pub fn screen<L: Autograd>(&self, lab: &mut L) -> Result<Verdict<Vec<bool>>, L::Error> {
        let small = sample(&self.case, SAMPLE);
        let whole = Some(&self.case).filter(|it| it.largest_operand() <= LARGEST_WHOLE);
        for case in small.iter().chain(whole) {
            let Some(outputs) = lab.differentiable(&widened(case), &self.tracked)? else {
                continue;
            };
            if !outputs.contains(&true) {
                return Ok(Verdict::Right);
            }
            return Ok(match self.check(lab, widened(case), &outputs, None)? {
                Verdict::Right => Verdict::Right,
                Verdict::Unsure => Verdict::Unsure,
                Verdict::Wrong(_) => Verdict::Wrong(outputs),
            });
        }
        Ok(Verdict::Unsure)
    }

    /// Tries a suspect, with the `gradients` of its differentiable `outputs` if they are known.
    pub fn confirm<L: Autograd>(
        &self,
        lab: &mut L,
        outputs: &[bool],
        gradients: Option<&[Option<Array>]>,
        place: &Place,
    ) -> Result<Option<Finding>, L::Error> {
        let Case { call, operands } = &self.case;
        let wide = widened(&self.case);
        let decided =
            call.rule.picks_nearest.then(|| decided(lab, &wide, gradients)).transpose()?;
        let gradients = decided.as_ref().map(|it| &it[..]).or(gradients);
        let Verdict::Wrong(found) = self.check(lab, wide, outputs, gradients)? else {
            return Ok(None);
        };
        let argument = format!("`{}`", call.operand_name(self.tracked[found.input]));
        let inputs = operands.iter().map(|it| it.spec().clone()).collect();
        let help = match call.rule.domain {
            Domain::Normalized => "PyTorch's formula holds only for the result of a log_softmax; \
                 apply log_softmax over the classes just before this op"
                .into(),
            _ => format!(
                "PyTorch's derivative of this op does not hold for these arguments; write this step \
                 with other ops, or pass ignore=\"{}\" if you rely on it",
                without_overload(&place.op)
            ),
        };
        Ok(Some(found.finding(place.clone(), &argument, inputs, help)))
    }

    fn check<L: Autograd>(
        &self,
        lab: &mut L,
        case: Case,
        outputs: &[bool],
        gradients: Option<&[Option<Array>]>,
    ) -> Result<Verdict<Disagreement>, L::Error> {
        let inputs: Vec<_> = self.tracked.iter().map(|&at| case.operands[at].clone()).collect();
        check_as_is(&mut AsFunction { lab, of: self, case, outputs }, &inputs, gradients)
    }
}

/// `case` as the reference is given it.
fn widened(case: &Case) -> Case {
    let place = |it: &Array| Array::converted(it.view(), it.spec().for_reference());
    Case { call: case.call.for_reference(), operands: case.operands.iter().map(place).collect() }
}

/// The gradient of a nearest-neighbour resampling, less the elements on a border between pixels.
/// Forward and backward may round those differently.
fn decided<L: Lab>(
    lab: &mut L,
    case: &Case,
    gradients: Option<&[Option<Array>]>,
) -> Result<[Option<Array>; 1], L::Error> {
    let given = gradients.and_then(|it| Some(it.first()?.as_ref()?.view().values()));
    let keep = |(at, is_undecided): (usize, bool)| match &given {
        _ if is_undecided => 0.0,
        Some(given) => given[at],
        None => 1.0,
    };
    let values: Vec<_> = undecided(lab, case)?.into_iter().enumerate().map(keep).collect();
    Ok([Some(Array::from_values(Spec::dense(Dtype::F64, &[values.len()]), &values))])
}

/// The op as a function from its tracked operands to its differentiable outputs.
struct AsFunction<'a, L> {
    lab: &'a mut L,
    of: &'a Derivative,
    case: Case,
    outputs: &'a [bool],
}

impl<L> AsFunction<'_, L> {
    fn at(&self, inputs: &[&Array]) -> Case {
        let operands = self.case.operands.iter().enumerate().map(|(index, operand)| {
            self.of.tracked.iter().position(|&it| it == index).map_or(operand, |at| inputs[at])
        });
        Case { call: self.case.call.clone(), operands: operands.cloned().collect() }
    }
}

impl<L: Autograd> Function for AsFunction<'_, L> {
    type Error = L::Error;

    fn forward(&mut self, inputs: &[&Array]) -> Result<Option<Vec<Array>>, L::Error> {
        let all = self.lab.run(&self.at(inputs), Venue::Host)?;
        let is_plain = |it: &Array| !it.spec().is_conj && !it.spec().is_neg;
        Ok(all.and_then(|all| {
            let wanted = all.into_iter().zip(self.outputs).filter(|(_, is_wanted)| **is_wanted);
            wanted.map(|(output, _)| output.filter(is_plain)).collect()
        }))
    }

    fn backward(
        &mut self,
        inputs: &[&Array],
        gradients: &[Array],
    ) -> Result<Option<Vec<Array>>, L::Error> {
        let mut given = gradients.iter().cloned();
        let all = self.outputs.iter().map(|&it| if it { given.next() } else { None }).collect();
        self.lab.gradients(&self.at(inputs), &self.of.tracked, &all)
    }

    fn take_precision(&mut self) -> Result<Dtype, L::Error> {
        Ok(self.case.operands.iter().map(|it| it.spec().dtype).fold(Dtype::F64, Dtype::coarser))
    }

    fn constrain(&self, input: usize, direction: &mut [f64]) {
        let operand = &self.case.operands[self.of.tracked[input]];
        let spec = operand.spec();
        let Some(&width) = spec.sizes.last().filter(|_| spec.elements() > 0) else { return };
        match self.case.call.rule.domain {
            Domain::Symmetric => symmetrize(direction, width, direction.len() / spec.elements()),
            Domain::Normalized if !self.of.is_free => {
                keep_normalized(direction, &operand.view().values(), width);
            }
            _ => {}
        }
    }
}

/// Makes matrices Hermitian. Each element has `parts` components, of which the second is imaginary.
fn symmetrize(matrices: &mut [f64], width: usize, parts: usize) {
    for matrix in matrices.chunks_exact_mut(width * width * parts) {
        let old = matrix.to_vec();
        for (at, value) in matrix.iter_mut().enumerate() {
            let (row, column, part) = (at / parts / width, at / parts % width, at % parts);
            let mirrored = old[(column * width + row) * parts + part];
            *value += if part == 0 { mirrored } else { -mirrored };
        }
    }
}

/// Rows of log-probabilities that sum to 1 go on doing so. Other rows move freely.
fn keep_normalized(direction: &mut [f64], logarithms: &[f64], width: usize) {
    for (direction, row) in direction.chunks_mut(width).zip(logarithms.chunks(width)) {
        let total: f64 = row.iter().map(|it| it.exp()).sum();
        if (total - 1.0).abs() <= NORMALIZED {
            let gain: f64 = direction.iter().zip(row).map(|(step, it)| step * it.exp()).sum();
            direction.iter_mut().for_each(|step| *step -= gain / total);
        }
    }
}
