//! Decides whether a result that failed the screen is wrong, or only badly conditioned.
//!
//! An honest kernel returns the exact result for inputs that are off by rounding. So the reference
//! is run on such inputs, and how far each element moves is added to that element's allowance.
//! This covers cancellation, thresholds and ties without knowing anything about the op. What
//! an op's usual algorithm loses besides is measured on its decomposition, in the op's own dtype.

use lowtide_ops::Family;

use super::nearest::{has_ambiguous_scale, undecided};
use super::screen::{MASK, are_comparable};
use super::{Arg, Case, Lab, Outputs, Tolerance, Venue, screen};
use crate::{Array, Dtype, Verdict};

/// Elements this close in row-major order share a scale.
const NEIGHBOURS: usize = 32;
/// An allowance of more than this share of the result proves nothing.
const MEANINGLESS: f64 = 0.25;
/// No training notices a smaller relative error, even in float64.
const HARMLESS: f64 = 1e-9;
/// A device may be this much less accurate than the host is in the same dtype.
const BEYOND_HOST: f64 = 4.0;
/// However long its sums, a result may not lose this share of its norm, or one element that share.
const MOST_LOST: (f64, f64) = (0.05, 0.25);

/// How an output is wrong.
#[derive(Clone, Debug, PartialEq)]
pub struct Mismatch {
    /// Its index among the [`Outputs`].
    pub output: usize,
    /// The norm of the error over that of the reference.
    pub error: f64,
    /// How many components are beyond their allowance, and how many there are.
    pub wrong: (usize, usize),
    /// The worst of them, as found and as expected. `None` if the shapes differ.
    pub worst: Option<(f64, f64)>,
    /// Its sums are long enough for their rounding to be the cause.
    pub has_long_sums: bool,
}

#[derive(Clone, Copy)]
enum Probe {
    /// Each input moves up or down by about `roundings`. The opposite sign undoes every move.
    Shake { seed: u64, roundings: f64 },
    /// All of the first operand moves one way, which carries a quotient over any nearby step.
    Tilt { roundings: f64 },
    /// Scalars and wider operands are rounded to the working precision.
    Round,
    /// A bound that is 1 less a scalar is rounded to the working precision, perhaps to 1 itself.
    Complement,
    /// The op's decomposition runs in the same dtype.
    Decompose,
    /// Coordinates that lie on the border between two pixels fall on either side.
    Stretch,
    /// The host's own kernel runs in the same dtype.
    Host,
}

const PROBES: [Probe; 11] = [
    Probe::Shake { seed: 1, roundings: 1.0 },
    Probe::Round,
    Probe::Shake { seed: 1, roundings: -1.0 },
    Probe::Shake { seed: 2, roundings: 2.0 },
    Probe::Shake { seed: 2, roundings: -2.0 },
    Probe::Tilt { roundings: 1.0 },
    Probe::Tilt { roundings: -1.0 },
    Probe::Complement,
    Probe::Decompose,
    Probe::Stretch,
    Probe::Host,
];

/// A case, its reference, and what has been learnt of its conditioning.
pub struct Trial<'a> {
    case: &'a Case,
    reference: &'a Outputs,
    tolerance: Tolerance,
    /// For each output and component, the furthest that a probe has moved it.
    movement: Vec<Vec<f32>>,
    /// The same for the host's kernel, which may lose as much in a long sum and excuses no such loss.
    on_host: Vec<Vec<f32>>,
    /// The same for the decomposition, whose error is a sample of the kernel's and not of an input's.
    decomposed: Vec<Vec<f32>>,
    probes_run: usize,
}

impl<'a> Trial<'a> {
    /// Runs nothing yet.
    pub fn new(case: &'a Case, reference: &'a Outputs, tolerance: &Tolerance) -> Trial<'a> {
        let movement = vec![Vec::new(); reference.len()];
        let (on_host, decomposed) = (movement.clone(), movement.clone());
        let tolerance = tolerance.knowing(case);
        Trial { case, reference, tolerance, movement, on_host, decomposed, probes_run: 0 }
    }

    /// Judges `outputs`, probing no more than it takes to excuse them.
    pub fn judge<L: Lab>(
        &mut self,
        lab: &mut L,
        outputs: &Outputs,
    ) -> Result<Verdict<Mismatch>, L::Error> {
        let mut verdict = Verdict::Right;
        for index in 0..outputs.len() {
            match self.judge_output(lab, outputs, index)? {
                Verdict::Right => {}
                Verdict::Unsure => verdict = Verdict::Unsure,
                wrong => return Ok(wrong),
            }
        }
        Ok(verdict)
    }

    /// Judges one of them.
    pub(crate) fn judge_output<L: Lab>(
        &mut self,
        lab: &mut L,
        outputs: &Outputs,
        output: usize,
    ) -> Result<Verdict<Mismatch>, L::Error> {
        let (Some(actual), Some(Some(reference))) = (&outputs[output], self.reference.get(output))
        else {
            return Ok(Verdict::Right);
        };
        if screen(actual.view(), reference.view(), self.tolerance.usual(actual.spec())) {
            return Ok(Verdict::Right);
        }
        if !are_comparable(actual.view(), reference.view()) {
            let (error, wrong) = (f64::INFINITY, (0, 0));
            let mismatch = Mismatch { output, error, wrong, worst: None, has_long_sums: false };
            return Ok(Verdict::Wrong(mismatch));
        }
        let (found, expected) = (actual.view().values(), reference.view().values());
        loop {
            match self.weigh(output, actual, &found, &expected) {
                Verdict::Wrong(_) if self.probe(lab)? => {}
                Verdict::Wrong(_) if self.may_overflow(&found, &expected) => {
                    return Ok(Verdict::Unsure);
                }
                verdict => return Ok(verdict),
            }
        }
    }

    /// Runs the next probe that applies. Returns whether there was one.
    fn probe<L: Lab>(&mut self, lab: &mut L) -> Result<bool, L::Error> {
        let Case { call, operands } = self.case;
        let Some(&probe) = PROBES.get(self.probes_run) else { return Ok(false) };
        self.probes_run += 1;
        let is_on_device = operands.iter().any(|it| it.spec().device.is_some());
        let as_peer = BEYOND_HOST / self.amplification();
        let (outputs, weight) = match probe {
            Probe::Decompose if call.rule.decomposes && !has_ambiguous_scale(self.case) => {
                (lab.run(&self.case.decomposed(), Venue::Host)?, BEYOND_HOST)
            }
            Probe::Host if is_on_device => (lab.run(self.case, Venue::Host)?, as_peer),
            Probe::Stretch if call.rule.picks_nearest => {
                let is_free = undecided(lab, self.case)?;
                let movement = self.movement.iter_mut().flat_map(|it| it.iter_mut().zip(&is_free));
                movement.filter(|(_, is_free)| **is_free).for_each(|(it, _)| *it = f32::INFINITY);
                return Ok(true);
            }
            Probe::Complement if !call.rule.clamps_near_one => return self.probe(lab),
            Probe::Decompose | Probe::Host | Probe::Stretch => return self.probe(lab),
            _ => (lab.run(&self.altered(probe), Venue::Reference)?, 1.0),
        };
        let record = match probe {
            Probe::Host => &mut self.on_host,
            Probe::Decompose => &mut self.decomposed,
            _ => &mut self.movement,
        };
        for (index, pair) in outputs.unwrap_or_default().iter().zip(self.reference).enumerate() {
            let (Some(moved), Some(reference)) = pair else { continue };
            if !are_comparable(moved.view(), reference.view()) {
                continue;
            }
            let (moved, expected) = (moved.view().values(), reference.view().values());
            record[index].resize(expected.len(), 0.0);
            for ((most, moved), expected) in record[index].iter_mut().zip(moved).zip(expected) {
                *most = most.max((weight * gap(moved, expected, f64::MAX)) as f32);
            }
        }
        Ok(true)
    }

    /// How many input roundings the kernel's own error may be worth, at the least.
    fn amplification(&self) -> f64 {
        if self.tolerance.precision.is_half() { 2.0 } else { 4.0 }
    }

    fn altered(&self, probe: Probe) -> Case {
        let (precision, call) = (self.tolerance.precision, &self.case.call);
        let epsilon = precision.epsilon();
        match probe {
            Probe::Shake { seed, roundings } => {
                let mut random = fastrand::Rng::with_seed(seed);
                let grid =
                    self.case.operands.len().checked_sub(1).filter(|_| call.rule.samples_grid);
                // Zeros are exact, and stay so unless they may be tied for first place.
                let tie = if call.rule.selects { Dtype::F32.underflow() } else { 0.0 };
                let operands = self.widened(|operand, value| {
                    let noise = random.f64() - 0.5;
                    // A grid's coordinates are added to 1, and round as that sum does.
                    let size =
                        if grid == Some(operand) { 2.0 + value.abs() } else { value.abs() + tie };
                    value
                        + roundings
                            * epsilon
                            * (noise + 0.5_f64.copysign(noise))
                            * size.min(f64::MAX)
                });
                Case { call: call.clone(), operands }
            }
            Probe::Tilt { roundings } => {
                let factor = |operand| if operand == 0 { 1.0 + roundings * epsilon } else { 1.0 };
                Case { call: call.clone(), operands: self.widened(|at, value| value * factor(at)) }
            }
            _ => {
                let round = |arg: &Arg| match arg {
                    Arg::Float(value) if matches!(probe, Probe::Complement) => {
                        Some(Arg::Float(1.0 - precision.round(1.0 - value)))
                    }
                    Arg::Float(value) => Some(Arg::Float(precision.round(*value))),
                    _ => None,
                };
                Case { call: call.map(round), operands: self.widened(|_, it| precision.round(it)) }
            }
        }
    }

    /// The operands in double precision, after `change` of an operand's index and a component.
    fn widened(&self, mut change: impl FnMut(usize, f64) -> f64) -> Vec<Array> {
        let widen = |(index, operand): (usize, &Array)| match operand.spec().dtype {
            dtype if dtype.rounds() => operand.map(dtype.widened(), |value| change(index, value)),
            _ => operand.clone(),
        };
        self.case.operands.iter().enumerate().map(widen).collect()
    }

    /// What the small results of an op that cancels are differences of.
    fn minuend(&self) -> f64 {
        let rule = &self.case.call.rule;
        match self.case.operands.first().map(Array::range) {
            _ if !rule.cancels => 0.0,
            Some((least, most)) if rule.is_backward => most.max(-least).max(0.0),
            _ => 1.0,
        }
    }

    fn weigh(
        &self,
        output: usize,
        actual: &Array,
        found: &[f64],
        expected: &[f64],
    ) -> Verdict<Mismatch> {
        let (dtype, precision) = (actual.spec().dtype, self.tolerance.precision);
        let read = |record: &[f32], at: usize| record.get(at).map_or(0.0, |&it| f64::from(it));
        let unstable = |at: usize| read(&self.decomposed[output], at);
        // A decomposition may keep its sums in as few bits, so it excuses only cancellation.
        let share = |at| if self.case.call.rule.cancels { unstable(at) / BEYOND_HOST } else { 0.0 };
        let moved = |at: usize| read(&self.movement[output], at).max(share(at));
        let movement =
            |at: usize| read(&self.movement[output], at).max(read(&self.on_host[output], at));
        let relative = self.tolerance.worst(actual.spec());
        let gain =
            (relative / precision.epsilon().max(f64::MIN_POSITIVE)).max(self.amplification());
        let relative = (relative + self.tolerance.drift(actual.spec())).max(HARMLESS);
        let spread = |at: usize| relative * expected[at].abs() + gain * movement(at) + unstable(at);
        let everywhere = typical((0..expected.len()).map(spread));
        let absolute = dtype.underflow().max(precision.underflow())
            + 8.0 * precision.epsilon() * self.minuend();

        let error = |at: usize| gap(found[at], expected[at], dtype.largest());
        let size = typical(expected.iter().copied());

        // The allowance grows with the number of terms, but a loss that matters is never excused.
        let has_long_sums = self.tolerance.has_long_sums(actual.spec());
        let shaken = typical((0..expected.len()).map(moved));
        let unexplained = |at: usize| (error(at) - 4.0 * moved(at) - absolute).max(0.0);
        let lost = typical((0..expected.len()).map(unexplained));
        let has_lost_much = lost > MOST_LOST.0 * size + 2.0 * shaken;
        let cap = |at: usize| match (has_long_sums, has_lost_much) {
            (false, _) => f64::INFINITY,
            (true, true) => MOST_LOST.0 * size + 4.0 * moved(at) + absolute,
            (true, false) => {
                MOST_LOST.1 * (expected[at].abs() + size) + 8.0 * (moved(at) + shaken) + absolute
            }
        };

        let (mut wrong, mut worst, mut most) = (0, None, 0.0);
        for start in (0..expected.len()).step_by(NEIGHBOURS) {
            let near = start..expected.len().min(start + NEIGHBOURS);
            let shared = typical(near.clone().map(spread)).max(everywhere) + absolute;
            for at in near {
                let error = error(at);
                let allowance = match dtype.rounds() {
                    true if expected[at].is_finite() => (spread(at) + shared).min(cap(at)),
                    true => gain * movement(at) + unstable(at),
                    false if movement(at) > 0.0 => f64::INFINITY,
                    false => 0.0,
                };
                wrong += usize::from(error > allowance);
                if error > allowance && error > most {
                    (most, worst) = (error, Some((found[at], expected[at])));
                }
            }
        }
        if wrong == 0 {
            let proves_nothing = dtype.rounds() && everywhere > MEANINGLESS * size;
            return if proves_nothing { Verdict::Unsure } else { Verdict::Right };
        }
        let error = distance(found, expected, dtype);
        let wrong = (wrong, expected.len());
        Verdict::Wrong(Mismatch { output, error, wrong, worst, has_long_sums })
    }

    /// Kernels differ in what they make of NaNs and infinities, and in where they overflow.
    fn may_overflow(&self, found: &[f64], expected: &[f64]) -> bool {
        let (family, precision) = (self.case.call.rule.family, self.tolerance.precision);
        let is_finite = |values: &[f64]| values.iter().all(|value| value.is_finite());
        if family == Family::Copy {
            return false;
        }
        if self.case.call.is_decomposed && !(is_finite(found) && is_finite(expected)) {
            return true;
        }
        // Past this, a product of a few operands may not fit. Kernels compute float16 in float32.
        let limit = match precision {
            Dtype::F16 if !is_finite(found) => precision.largest().sqrt(),
            _ => Dtype::F32.largest().powf(0.25),
        };
        let is_huge = |operand: &Array| {
            // Huge negative numbers alone are masks, and common in healthy steps.
            let (least, most) = operand.range();
            operand.spec().dtype.rounds()
                && (most > limit || (least < -limit && least > -MASK && !is_finite(found)))
        };
        let is_near_the_top = |(found, expected): (&f64, &f64)| {
            !found.is_finite() && expected.abs() > precision.largest() / 1e3
        };
        expected.iter().any(|value| value.is_nan())
            || found.iter().zip(expected).any(is_near_the_top)
            || self.case.operands.iter().any(is_huge)
    }
}

/// How far apart two numbers are, in a type where everything from `largest` up is infinite.
pub(crate) fn gap(first: f64, second: f64, largest: f64) -> f64 {
    match (first.clamp(-largest, largest) - second.clamp(-largest, largest)).abs() {
        gap if !gap.is_nan() => gap,
        _ if first.is_finite() || second.is_finite() => f64::INFINITY,
        _ => 0.0,
    }
}

/// The root mean square, leaving out masks.
pub(crate) fn typical(values: impl ExactSizeIterator<Item = f64>) -> f64 {
    let count = values.len().max(1) as f64;
    let squares = values.filter(|value| value.abs() < MASK * 1e-10).map(|value| value * value);
    (squares.sum::<f64>() / count).sqrt()
}

/// The norm of the difference over that of `expected`.
pub(crate) fn distance(found: &[f64], expected: &[f64], dtype: Dtype) -> f64 {
    let gaps = found.iter().zip(expected).map(|(a, b)| gap(*a, *b, dtype.largest()).powi(2));
    match (gaps.sum::<f64>() / expected.len().max(1) as f64).sqrt() {
        0.0 => 0.0,
        error => error / typical(expected.iter().copied()),
    }
}
