//! Does a compiled region compute what its eager run does?
//!
//! Both run forward and backward on copies of the region's inputs. A difference counts only if it
//! is far beyond what rounding the inputs does to the eager run. The op to blame is found by
//! bisection, compiling ever shorter beginnings of the graph.

use crate::formula::{noise, random_gradients};
use crate::kernel::{gap, typical};
use crate::words::relative;
use crate::{Array, Dtype, Finding, Kind, Phase, Place, Spec, Unchecked};

/// A smaller relative difference may come from another order of summation.
const TOLERANCE: f64 = 1e-3;
/// A compiled region may be this many times further off than shaken inputs take the eager run.
const BEYOND_SHAKING: f64 = 4.0;

/// How a graph is run.
#[derive(Clone, Copy, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Way {
    Eager,
    Compiled,
}

/// One run of a graph.
pub struct Run {
    /// Its floating-point outputs, and after them the inputs that it may have written to.
    pub results: Vec<Array>,
    /// The indices of the results that have a derivative.
    pub differentiable: Vec<usize>,
    /// Those of its inputs, if it was given gradients.
    pub gradients: Vec<Array>,
    /// The least precise dtype that it was seen to compute in.
    pub precision: Dtype,
    /// Whether it was seen to draw random numbers.
    pub draws: bool,
}

/// A graph that Dynamo has captured.
pub trait Graph {
    /// What stops the check, such as an interrupt.
    type Error;

    /// Runs it on copies of its floating-point `inputs`, and then backward if there are `gradients`
    /// for its differentiable results. `None` if it cannot be run.
    fn run(
        &mut self,
        way: Way,
        inputs: &[Array],
        gradients: &[Array],
    ) -> Result<Option<Run>, Self::Error>;

    /// How many ops it has. 0 if its beginnings cannot be compiled.
    fn ops(&mut self) -> Result<usize, Self::Error>;

    /// From now on, it ends after this many ops.
    fn cut(&mut self, ops: usize) -> Result<(), Self::Error>;

    /// The op with this index, and the user's line for it, which is empty if the graph has none.
    fn place(&mut self, op: usize) -> Result<Place, Self::Error>;
}

/// How a comparison ended.
#[allow(missing_docs)]
pub enum Comparison {
    Same,
    Skipped(Unchecked),
    Differs { phase: Phase, error: f64 },
}

/// The root mean square of the difference, where `expected` is finite.
fn apart(found: &Array, expected: &Array) -> f64 {
    if found.spec().sizes != expected.spec().sizes {
        return f64::INFINITY;
    }
    let largest = found.spec().dtype.coarser(expected.spec().dtype).largest();
    let pairs = found.view().values().into_iter().zip(expected.view().values());
    let gaps = pairs.filter(|(_, it)| it.abs() < 1e20).map(|(a, b)| gap(a, b, largest).powi(2));
    (gaps.sum::<f64>() / expected.spec().elements().max(1) as f64).sqrt()
}

impl Run {
    fn tensors(&self) -> impl Iterator<Item = &Array> {
        self.results.iter().chain(&self.gradients)
    }
}

/// A tensor in which the two runs differ, by its index among [`Run::tensors`].
struct Difference {
    index: usize,
    gap: f64,
    size: f64,
}

/// Compares the two ways of running `graph`.
pub fn compare<G: Graph>(graph: &mut G, inputs: &[Array]) -> Result<Comparison, G::Error> {
    let skipped = Ok(Comparison::Skipped(Unchecked::Compiled));
    // The eager run goes first, because only there can an op with side effects be stopped.
    let Some(mut eager) = graph.run(Way::Eager, inputs, &[])? else { return skipped };
    let outputs = Vec::from_iter(eager.differentiable.iter().map(|&at| eager.results[at].clone()));
    let gradients = random_gradients(&outputs);
    if !gradients.is_empty() {
        let Some(whole) = graph.run(Way::Eager, inputs, &gradients)? else { return skipped };
        eager = whole;
    }
    let compiled = graph.run(Way::Compiled, inputs, &gradients)?;
    let Some(compiled) = compiled.filter(|it| it.tensors().count() == eager.tensors().count())
    else {
        return skipped;
    };
    let epsilon = eager.precision.epsilon();
    let measure = |(index, (found, expected)): (usize, (&Array, &Array))| {
        let size = typical(expected.view().values().into_iter());
        let allowed = TOLERANCE.max(2.0 * epsilon) * size + expected.spec().dtype.underflow();
        Some(Difference { index, gap: apart(found, expected), size }).filter(|it| it.gap > allowed)
    };
    let pairs = compiled.tensors().zip(eager.tensors());
    let mut open: Vec<_> = pairs.enumerate().filter_map(measure).collect();
    // Compilers draw their random numbers in another way.
    if eager.draws && !open.is_empty() {
        return Ok(Comparison::Skipped(Unchecked::Random));
    }
    let (found, expected) = (Vec::from_iter(compiled.tensors()), Vec::from_iter(eager.tensors()));
    let mut is_sure = true;
    let roundings = if eager.precision.is_half() { 1.0 } else { 8.0 };
    for (seed, sign) in [(1, 1.0), (1, -1.0), (2, 1.0), (2, -1.0)] {
        if open.is_empty() {
            break;
        }
        let mut random = fastrand::Rng::with_seed(seed);
        let mut shake = |arrays: &[Array]| -> Vec<Array> {
            let one = |it: &Array| {
                let step = sign * roundings * epsilon;
                it.map(it.spec().dtype, |value| value * (1.0 + step * noise(&mut random)))
            };
            arrays.iter().map(one).collect()
        };
        let Some(shaken) = graph.run(Way::Eager, &shake(inputs), &shake(&gradients))? else {
            return skipped;
        };
        let shaken = Vec::from_iter(shaken.tensors());
        open.retain(|it| {
            let moved =
                shaken.get(it.index).map_or(f64::INFINITY, |own| apart(own, expected[it.index]));
            let is_excused = it.gap <= BEYOND_SHAKING * moved;
            is_sure &= !(is_excused && it.gap > 0.25 * it.size);
            !is_excused
        });
    }
    // The eager run may be the less accurate one, as where it keeps a long sum in 16 bits.
    let widen = |arrays: &[Array]| -> Vec<Array> {
        let wider = |dtype: Dtype| if dtype.is_half() { Dtype::F32 } else { dtype.widened() };
        arrays.iter().map(|it| it.map(wider(it.spec().dtype), |value| value)).collect()
    };
    if !open.is_empty()
        && let Some(precise) = graph.run(Way::Eager, &widen(inputs), &widen(&gradients))?
    {
        let precise = Vec::from_iter(precise.tensors());
        open.retain(|&Difference { index, .. }| {
            precise.get(index).is_none_or(|precise| {
                apart(found[index], precise) > 2.0 * apart(expected[index], precise)
            })
        });
    }
    let phase = if has_only_gradients(&open, &eager) { Phase::Backward } else { Phase::Forward };
    let in_phase =
        open.iter().filter(|it| phase == Phase::Backward || it.index < eager.results.len());
    Ok(match in_phase.map(|it| it.gap / it.size).reduce(f64::max) {
        Some(error) => Comparison::Differs { phase, error },
        None if eager.results.is_empty() => Comparison::Skipped(Unchecked::NoReference),
        None if is_sure => Comparison::Same,
        None => Comparison::Skipped(Unchecked::IllConditioned),
    })
}

fn has_only_gradients(differences: &[Difference], run: &Run) -> bool {
    differences.iter().all(|it| it.index >= run.results.len())
}

/// The first op of a graph that [differs](Comparison::Differs) with which the difference shows.
pub fn blame<G: Graph>(graph: &mut G, inputs: &[Array]) -> Result<Option<Place>, G::Error> {
    let (mut good, mut bad) = (0, graph.ops()?);
    let mut is_reproduced = bad == 1;
    while good + 1 < bad {
        let middle = good.midpoint(bad);
        graph.cut(middle)?;
        match compare(graph, inputs)? {
            Comparison::Differs { .. } => (bad, is_reproduced) = (middle, true),
            Comparison::Skipped(Unchecked::Compiled) => return Ok(None),
            _ => good = middle,
        }
    }
    // The last op is not to blame for a fault that no new compilation has.
    if !is_reproduced && bad > 0 {
        graph.cut(bad)?;
        is_reproduced = matches!(compare(graph, inputs)?, Comparison::Differs { .. });
    }
    is_reproduced.then(|| graph.place(bad - 1)).transpose()
}

/// The finding for the region that is called at `region`, and for the op to blame if it is known.
pub fn finding(
    region: &Place,
    op: Option<Place>,
    (phase, error): (Phase, f64),
    inputs: Vec<Spec>,
) -> Finding {
    let subject = if phase == Phase::Backward { "a gradient" } else { "a result" };
    let mut message = format!(
        "{subject} of the compiled region at {} is off by {} from its eager run",
        region.location,
        relative(error)
    );
    let remedy = match op {
        Some(_) => {
            message += "\ncompiled up to just before this op, the region agrees with its eager run";
            "move this op into a function under @torch.compiler.disable"
        }
        None => "run this region without torch.compile",
    };
    let mut place = op.unwrap_or_else(|| region.clone());
    if place.location.is_empty() {
        place.location.clone_from(&region.location);
    }
    Finding {
        phase,
        inputs,
        message,
        help: format!("{remedy}, and report the difference to PyTorch"),
        ..Finding::new(Kind::Compiled, "differs-from-eager", place, error)
    }
}
