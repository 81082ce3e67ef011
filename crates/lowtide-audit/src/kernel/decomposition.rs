//! A second reference, made of other ops. It finds the faults that a kernel has in every dtype and
//! layout, which its own run in float64 shares.

use lowtide_ops::Family;

use super::nearest::has_ambiguous_scale;
use super::screen::are_comparable;
use super::shrink::sample;
use super::{Case, Lab, Outputs, Venue, screen};

/// Decompositions have many temporaries, so larger operands are cut down to about this.
const ELEMENTWISE_SAMPLE: usize = 1 << 14;
const SAMPLE: usize = 1 << 20;
/// Operands that cannot be cut down are left alone past this many elements.
pub(crate) const LARGEST_WHOLE: usize = 1 << 23;
/// Two runs in float64 that are this close need no trial.
const AGREEMENT: f64 = 1e-6;

/// What a decomposition makes of the kernel's run in float64.
pub enum Opinion {
    Agrees,
    Abstains,
    /// Its results for the whole case.
    Differs(Outputs),
}

/// The reference's outputs. Of a decomposition, the statistics that a forward op returns for its
/// backward are left out, since each implementation has its own.
pub fn reference_of<L: Lab>(lab: &mut L, case: &Case) -> Result<Option<Outputs>, L::Error> {
    let mut outputs = lab.run(case, Venue::Reference)?;
    if case.call.is_decomposed && !case.call.rule.is_backward {
        let defined = outputs.iter_mut().flatten().filter(|it| it.is_some());
        defined.skip(1).for_each(|it| *it = None);
    }
    Ok(outputs)
}

/// Compares the op's decomposition with its kernel, both in float64.
pub fn consult<L: Lab>(lab: &mut L, case: &Case) -> Result<Opinion, L::Error> {
    if has_ambiguous_scale(case) {
        return Ok(Opinion::Abstains);
    }
    let elements = match case.call.rule.family {
        Family::Arithmetic | Family::Pointwise => ELEMENTWISE_SAMPLE,
        _ => SAMPLE,
    };
    match sample(case, elements).map(|it| compare(lab, &it)).transpose()? {
        Some(Opinion::Agrees) => Ok(Opinion::Agrees),
        Some(Opinion::Differs(_)) => compare(lab, case),
        _ if case.largest_operand() > LARGEST_WHOLE => Ok(Opinion::Abstains),
        _ => compare(lab, case),
    }
}

fn compare<L: Lab>(lab: &mut L, case: &Case) -> Result<Opinion, L::Error> {
    let Some(mut own) = reference_of(lab, &case.decomposed())? else {
        return Ok(Opinion::Abstains);
    };
    let Some(kernel) = lab.run(case, Venue::Reference)? else { return Ok(Opinion::Abstains) };
    let (mut compared, mut agree) = (false, true);
    for (own, kernel) in own.iter_mut().zip(&kernel) {
        match (&*own, kernel) {
            (Some(own), Some(kernel)) if are_comparable(kernel.view(), own.view()) => {
                (compared, agree) = (true, agree && screen(kernel.view(), own.view(), AGREEMENT));
            }
            _ => *own = None,
        }
    }
    Ok(match (compared, agree) {
        (false, _) => Opinion::Abstains,
        (true, true) => Opinion::Agrees,
        (true, false) => Opinion::Differs(own),
    })
}
