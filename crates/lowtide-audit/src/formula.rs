//! Is the backward of a custom Function, or of a built-in op, the derivative of its forward?
//!
//! For random `u` and `v`, backward gives `u·Jv` and so does a central difference along `v`. The
//! second difference measures all that makes the latter unreliable: rounding, kinks and jumps. A
//! formula is wrong only if two step sizes agree with each other and none agrees with it.

use crate::words::{figure, relative};
use crate::{Array, Dtype, Finding, Kind, Place, Spec, Verdict};

/// Relative to each element, in the order of their chance to settle the matter.
const STEPS: [f64; 6] = [1e-5, 1e-3, 1e-4, 1e-2, 1e-7, 1e-9];
const DIRECTIONS: usize = 2;
/// The size of an error is measured along this many.
const MEASURED_DIRECTIONS: usize = 8;
/// Formulas with rounded constants are this close, relative to the size of the derivative.
const TOLERANCE: f64 = 3e-4;
/// A difference with more noise than this, relative to the derivative, says nothing.
const USELESS: f64 = 0.1;

/// Calls the Function on copies of its differentiable inputs. Each returns `None` if it cannot.
pub trait Function {
    /// What stops the check, such as an interrupt.
    type Error;

    /// Its differentiable outputs.
    fn forward(&mut self, inputs: &[&Array]) -> Result<Option<Vec<Array>>, Self::Error>;

    /// The gradient of each input, given those of the outputs.
    fn backward(
        &mut self,
        inputs: &[&Array],
        gradients: &[Array],
    ) -> Result<Option<Vec<Array>>, Self::Error>;

    /// The least precise floating-point type that any of its ops has made since the last call.
    fn take_precision(&mut self) -> Result<Dtype, Self::Error>;

    /// Turns `direction` so that an input stays where the formula claims to hold.
    fn constrain(&self, _input: usize, _direction: &mut [f64]) {}
}

/// Two values of one directional derivative.
#[derive(Clone, Debug, PartialEq)]
pub struct Disagreement {
    /// The index among the differentiable inputs.
    pub input: usize,
    backward: f64,
    difference: f64,
    error: f64,
}

/// A finite difference: its value, its uncertainty, and the size that such values typically have.
struct Estimate {
    value: f64,
    noise: f64,
    /// The part of the noise that comes from curvature, kinks and jumps.
    bend: f64,
    scale: f64,
}

fn flatten(arrays: &[Array]) -> Vec<f64> {
    arrays.iter().flat_map(|array| array.view().values()).collect()
}

fn norm(values: impl Iterator<Item = f64>) -> f64 {
    values.map(|value| value * value).sum::<f64>().sqrt()
}

/// Random numbers of size about 1, none near zero.
pub(crate) fn noise(random: &mut fastrand::Rng) -> f64 {
    let value = random.f64() * 2.0 - 1.0;
    value + 0.5_f64.copysign(value)
}

/// Checks `function` at `inputs`, in the widest dtype in which it computes the same thing.
pub fn check<F: Function>(
    function: &mut F,
    inputs: &[Array],
) -> Result<Verdict<Disagreement>, F::Error> {
    let forward = |function: &mut F, inputs: &[Array]| function.forward(&Vec::from_iter(inputs));
    let Some(native) = forward(function, inputs)? else { return Ok(Verdict::Unsure) };
    let (expected, epsilon) = (flatten(&native), function.take_precision()?.epsilon());
    let widenings: [fn(Dtype) -> Dtype; 3] =
        [Dtype::widened, |dtype| if dtype.is_half() { Dtype::F32 } else { dtype }, |dtype| dtype];
    let mut tried = Vec::new();
    for widen in widenings {
        let dtypes: Vec<_> = inputs.iter().map(|it| widen(it.spec().dtype)).collect();
        if tried == dtypes {
            continue;
        }
        let inputs: Vec<_> =
            inputs.iter().zip(&dtypes).map(|(it, &to)| it.map(to, |x| x)).collect();
        tried = dtypes;
        function.take_precision()?;
        let Some(outputs) = forward(function, &inputs)? else { continue };
        let centre = flatten(&outputs);
        // A raw kernel may take the wider bytes for its own dtype.
        let gap = norm(centre.iter().zip(&expected).map(|(a, b)| a - b).filter(|it| !it.is_nan()));
        let size = norm(expected.iter().copied().filter(|it| it.is_finite()));
        if centre.len() != expected.len() || gap > (8.0 * epsilon).max(1e-3) * size {
            continue;
        }
        let mut point = Point {
            function,
            inputs: &inputs,
            centre,
            weights: Vec::new(),
            epsilon,
            is_built_in: false,
        };
        if let Some(verdict) = point.check(&random_gradients(&outputs), DIRECTIONS)? {
            return Ok(verdict);
        }
    }
    Ok(Verdict::Unsure)
}

/// Checks `function` in the dtypes of `inputs`. `gradients` are those of its outputs, where `None`
/// stands for zeros. Without them, it is a quick look with random ones.
pub(crate) fn check_as_is<F: Function>(
    function: &mut F,
    inputs: &[Array],
    gradients: Option<&[Option<Array>]>,
) -> Result<Verdict<Disagreement>, F::Error> {
    let Some(outputs) = function.forward(&Vec::from_iter(inputs))? else {
        return Ok(Verdict::Unsure);
    };
    let fit = |(output, gradient): (&Array, &Option<Array>)| {
        let mut values = output.view().values();
        let given = gradient.as_ref().map_or(Vec::new(), |it| it.view().values());
        for (at, value) in values.iter_mut().enumerate() {
            *value = given.get(at).copied().filter(|_| value.is_finite()).unwrap_or(0.0);
        }
        Array::from_values(output.spec().row_major(), &values)
    };
    let (weights, directions) = match gradients {
        Some(given) => (outputs.iter().zip(given).map(fit).collect(), DIRECTIONS),
        None => (random_gradients(&outputs), 1),
    };
    let centre = flatten(&outputs);
    let mut point =
        Point { function, inputs, centre, weights: Vec::new(), epsilon: 0.0, is_built_in: true };
    Ok(point.check(&weights, directions)?.unwrap_or(Verdict::Unsure))
}

/// The same on every call, and zero where an output is not finite.
pub(crate) fn random_gradients(outputs: &[Array]) -> Vec<Array> {
    let mut random = fastrand::Rng::with_seed(0);
    let weigh = |output: &Array| {
        let dense = Array::converted(output.view(), output.spec().row_major());
        dense.map(output.spec().dtype, |it| if it.is_finite() { noise(&mut random) } else { 0.0 })
    };
    outputs.iter().map(weigh).collect()
}

struct Point<'a, F> {
    function: &'a mut F,
    inputs: &'a [Array],
    /// The outputs here, and the `u` that they are weighted with.
    centre: Vec<f64>,
    weights: Vec<f64>,
    epsilon: f64,
    /// The formula is PyTorch's, and is met with whatever values a step has.
    is_built_in: bool,
}

/// One input, and the gradient that backward gave for it.
struct Slope {
    input: usize,
    start: Vec<f64>,
    gradient: Vec<f64>,
}

impl Slope {
    /// They add up to the derivative along `direction`.
    fn terms(&self, direction: &[f64]) -> impl Iterator<Item = f64> {
        self.gradient.iter().zip(direction).filter(|(_, v)| **v != 0.0).map(|(g, v)| g * v)
    }
}

impl<F: Function> Point<'_, F> {
    /// `None` if backward does not run in these dtypes.
    fn check(
        &mut self,
        weights: &[Array],
        directions: usize,
    ) -> Result<Option<Verdict<Disagreement>>, F::Error> {
        let mut random = fastrand::Rng::with_seed(1);
        let Some(gradients) = self.function.backward(&Vec::from_iter(self.inputs), weights)? else {
            return Ok(None);
        };
        self.weights = flatten(weights);
        self.epsilon = self.function.take_precision()?.epsilon();
        let is_finite = |array: &Array| array.view().values().iter().all(|it| it.is_finite());
        let mut verdict = Verdict::Right;
        for (input, gradient) in gradients.iter().enumerate() {
            // NaNs and infinities that the op was given are not its formula's fault.
            if self.is_built_in
                && !is_finite(gradient)
                && !(self.inputs.iter().all(is_finite)
                    && self.centre.iter().chain(&self.weights).all(|it| it.is_finite()))
            {
                verdict = Verdict::Unsure;
                continue;
            }
            let (start, gradient) = (self.inputs[input].view().values(), gradient.view().values());
            let slope = Slope { input, start, gradient };
            for attempt in 0..directions {
                // Along the gradient's own signs, a wrong factor cannot cancel out by chance.
                let direction = self.direction(&slope, attempt % 2 == 1, &mut random);
                match self.along(&slope, &direction)? {
                    Verdict::Right => {}
                    Verdict::Unsure => verdict = Verdict::Unsure,
                    Verdict::Wrong((_, difference))
                        if self.is_built_in
                            && self.is_rounding(&slope, &direction, weights, difference)? =>
                    {
                        verdict = Verdict::Unsure;
                    }
                    Verdict::Wrong((step, difference)) => {
                        let backward = slope.terms(&direction).sum();
                        let first = (backward, difference);
                        let error = self.error(&slope, step, first, &mut random)?;
                        let found = Disagreement { input, backward, difference, error };
                        return Ok(Some(Verdict::Wrong(found)));
                    }
                }
            }
        }
        Ok(Some(verdict))
    }

    /// Steps relative to each element keep signs, and keep zeros off the kinks that sit there.
    fn direction(&self, slope: &Slope, is_uphill: bool, random: &mut fastrand::Rng) -> Vec<f64> {
        let is_zero = slope.start.iter().all(|&value| value == 0.0);
        let step = |(&value, &gradient): (&f64, &f64)| {
            let step = match () {
                _ if is_zero => noise(random),
                _ if value.is_finite() => value.abs() * noise(random),
                _ => 0.0,
            };
            if is_uphill && gradient != 0.0 { step.copysign(gradient) } else { step }
        };
        let mut direction: Vec<_> = slope.start.iter().zip(&slope.gradient).map(step).collect();
        self.function.constrain(slope.input, &mut direction);
        direction
    }

    /// Whether a gradient misses `difference` by its own rounding, as where the true one is zero. It
    /// is then minute, or the slightest change to the inputs makes it wrong in another way.
    fn is_rounding(
        &mut self,
        slope: &Slope,
        direction: &[f64],
        weights: &[Array],
        difference: f64,
    ) -> Result<bool, F::Error> {
        let backward: f64 = slope.terms(direction).sum();
        let gap = (backward - difference).abs();
        let outputs = self.centre.iter().zip(&self.weights).filter(|(it, _)| it.abs() < 1e30);
        if gap < 1e-6 * norm(outputs.map(|(output, weight)| output * weight)) {
            return Ok(true);
        }
        let mut random = fastrand::Rng::with_seed(2);
        for _ in 0..4 {
            let shake =
                |it: &Array| it.map(it.spec().dtype, |x| x * (1.0 + 1e-12 * noise(&mut random)));
            let shaken: Vec<_> = self.inputs.iter().map(shake).collect();
            let Some(again) = self.function.backward(&Vec::from_iter(&shaken), weights)? else {
                return Ok(true);
            };
            let gradient = again[slope.input].view().values();
            let again: f64 = Slope { gradient, start: Vec::new(), ..*slope }.terms(direction).sum();
            if (again - backward).abs().min((again - difference).abs()) > gap / 10.0 {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// The norm of a wrong gradient's error over that of the right one, from several directions.
    fn error(
        &mut self,
        slope: &Slope,
        step: f64,
        first: (f64, f64),
        random: &mut fastrand::Rng,
    ) -> Result<f64, F::Error> {
        let mut pairs = vec![first];
        for _ in 1..MEASURED_DIRECTIONS {
            let direction = self.direction(slope, false, random);
            let estimate = self.difference(slope.input, &slope.start, &direction, step)?;
            pairs.extend(estimate.map(|it| (slope.terms(&direction).sum(), it.value)));
        }
        let error = norm(pairs.iter().map(|(a, b)| a - b)) / norm(pairs.iter().map(|(_, b)| *b));
        Ok(if error.is_nan() { f64::INFINITY } else { error })
    }

    /// Compares along one direction. A wrong formula comes with a step and its finite difference.
    fn along(&mut self, slope: &Slope, direction: &[f64]) -> Result<Verdict<(f64, f64)>, F::Error> {
        let (backward, size) = (slope.terms(direction).sum::<f64>(), norm(slope.terms(direction)));
        let size = if size.is_finite() { size } else { 0.0 };

        let (mut reliable, mut confirmed) = (Vec::<Estimate>::new(), None);
        for step in STEPS {
            let Some(estimate) = self.difference(slope.input, &slope.start, direction, step)?
            else {
                continue;
            };
            if (estimate.scale, estimate.bend, backward) == (0.0, 0.0, 0.0) && reliable.is_empty() {
                return Ok(Verdict::Right);
            }
            let scale = estimate.scale.max(size);
            let slack = estimate.noise + (TOLERANCE + 8.0 * self.epsilon) * scale;
            if estimate.noise > USELESS * scale {
                continue;
            }
            let fits = |value: f64| (estimate.value - value).abs() <= slack;
            if fits(backward) {
                // It cannot overrule a finer estimate that it fits as well.
                if reliable.iter().any(|other| fits(other.value)) {
                    continue;
                }
                return Ok(Verdict::Right);
            }
            // A step that spans whole periods of a sine finds almost no slope.
            let own = if self.is_built_in { USELESS * estimate.scale } else { f64::MAX };
            if estimate.bend > own {
                continue;
            }
            let near = own.min((estimate.value - backward).abs() / 10.0);
            if reliable.iter().any(|other| (other.value - estimate.value).abs() <= near) {
                confirmed.get_or_insert((step, estimate.value));
            }
            reliable.push(estimate);
        }
        Ok(confirmed.map_or(Verdict::Unsure, Verdict::Wrong))
    }

    fn difference(
        &mut self,
        input: usize,
        start: &[f64],
        direction: &[f64],
        step: f64,
    ) -> Result<Option<Estimate>, F::Error> {
        if step < 100.0 * self.epsilon {
            return Ok(None);
        }
        let mut sides = Vec::new();
        for step in [step, -step] {
            let values: Vec<_> = start.iter().zip(direction).map(|(x, v)| x + step * v).collect();
            let moved = Array::from_values(self.inputs[input].spec().clone(), &values);
            let mut inputs = Vec::from_iter(self.inputs);
            inputs[input] = &moved;
            let side = self.function.forward(&inputs)?.map(|outputs| flatten(&outputs));
            sides.extend(side.filter(|side| side.len() == self.centre.len()));
        }
        let [above, below] = &sides[..] else { return Ok(None) };
        let used = || (0..self.centre.len()).filter(|&at| self.weights[at] != 0.0);
        let slope = |at: usize| (above[at] - below[at]) / (2.0 * step);
        let bend = |at: usize| (above[at] + below[at] - 2.0 * self.centre[at]) / (2.0 * step);
        let weighted = |at: usize, value: f64| self.weights[at] * value;
        let moved = used().filter(|&at| self.centre[at].abs() < 1e30);
        let moved = moved.map(|at| weighted(at, self.centre[at]));
        let bend = 4.0 * norm(used().map(|at| weighted(at, bend(at))));
        let estimate = Estimate {
            value: used().map(|at| self.weights[at] * slope(at)).sum(),
            bend,
            noise: bend + self.epsilon * norm(moved) / step,
            scale: norm(used().map(|at| weighted(at, slope(at)))),
        };
        Ok((estimate.value + estimate.noise).is_finite().then_some(estimate))
    }
}

impl Disagreement {
    /// The finding for a formula at `place`, whose `argument` has the wrong gradient.
    pub fn finding(
        &self,
        place: Place,
        argument: &str,
        inputs: Vec<Spec>,
        help: String,
    ) -> Finding {
        let Disagreement { backward, difference, error, .. } = *self;
        let size = match (backward, difference) {
            _ if !backward.is_finite() => "not finite, although its derivative is".into(),
            (_, 0.0) => "not zero, although forward does not change with it".into(),
            (0.0, _) => "zero or missing, although forward changes with it".into(),
            _ => format!("off by {}", relative(error)),
        };
        Finding {
            inputs,
            message: format!(
                "the gradient of argument {argument} is {size}\nalong one direction, backward \
                 gives {} and a finite difference of forward gives {}",
                figure(backward),
                figure(difference),
            ),
            help,
            ..Finding::new(Kind::Formula, "wrong-derivative", place, error)
        }
    }
}
