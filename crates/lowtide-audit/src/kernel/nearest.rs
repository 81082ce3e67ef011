//! Nearest-neighbour resampling rounds a coordinate down. Where that is a whole number, the pixel
//! depends on how the scale was rounded, and float32 and float64 are both right.

use super::{Arg, Case, Lab, Venue};
use crate::Dtype;

/// For each element of the result, whether rounding the scales can change where it comes from.
pub fn undecided<L: Lab>(lab: &mut L, case: &Case) -> Result<Vec<bool>, L::Error> {
    // The real pixels may be equal by chance.
    let mut random = fastrand::Rng::with_seed(0);
    let operands = case.operands.iter().map(|it| it.map(Dtype::F64, |_| random.f64()));
    let mut case = Case { call: case.call.clone(), operands: operands.collect() };
    let (scales, mut sides) = (inexact_scales(&case), Vec::new());
    for direction in [-4.0, 4.0] {
        for &(parameter, scale) in &scales {
            let stretched = scale * (1.0 + direction * Dtype::F32.epsilon());
            case.call = case.call.with(parameter, Arg::Float(stretched));
        }
        let outputs = lab.run(&case, Venue::Reference)?.unwrap_or_default();
        sides.push(outputs.iter().flatten().next().map_or(Vec::new(), |it| it.view().values()));
    }
    Ok(sides[0].iter().zip(&sides[1]).map(|(below, above)| below != above).collect())
}

/// Whether a dimension ends up the same size or twice it, although its scale is not 1 or 2. Kernels
/// then go by the sizes and decompositions by the scale.
pub fn has_ambiguous_scale(case: &Case) -> bool {
    scales(case).iter().any(|it| it.given != it.ratio && [1.0, 2.0].contains(&it.ratio))
}

/// The parameters for scales that float32 cannot apply exactly, with their values.
fn inexact_scales(case: &Case) -> Vec<(usize, f64)> {
    let given = scales(case).into_iter().map(|it| (it.parameter, it.given));
    // A step with few bits stays exact when it is multiplied by an index.
    given.filter(|(_, scale)| Dtype::Bf16.round(1.0 / scale) != 1.0 / scale).collect()
}

/// How one dimension is resampled.
struct Scale {
    parameter: usize,
    /// The argument, or else `ratio`.
    given: f64,
    /// The new size over the old.
    ratio: f64,
}

fn scales(case: &Case) -> Vec<Scale> {
    let Case { call, operands } = case;
    let listed = |name| -> Option<Vec<f64>> {
        let Arg::List(items) = call.arg(name)? else { return None };
        items
            .iter()
            .map(|it| if let Arg::Int(size) = it { Some(*size as f64) } else { None })
            .collect()
    };
    let own = || Some(operands.first()?.spec().sizes.iter().map(|&it| it as f64).collect());
    let (Some(from), Some(to)) = (listed("input_size").or_else(own), listed("output_size")) else {
        return Vec::new();
    };
    let parameters = call.rule.parameters.iter().enumerate().rev();
    let parameters = parameters.filter(|(_, name)| name.starts_with("scales"));
    let ratios = to.iter().rev().zip(from.iter().rev()).map(|(to, from)| to / from);
    let scale = |((parameter, name), ratio): ((usize, &String), f64)| match call.arg(name) {
        Some(&Arg::Float(given)) if given > 0.0 => Scale { parameter, given, ratio },
        _ => Scale { parameter, given: ratio, ratio },
    };
    parameters.zip(ratios).map(scale).collect()
}
