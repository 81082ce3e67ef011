//! Tells the tape's makers of each recorded op.

use lowtide_budget::intent::Intent;
use lowtide_budget::{Session, failures};
use lowtide_ops::OpClass;
use lowtide_tape::{Shape, Shaping, Work};
use lowtide_units::Bytes;
use pyo3::prelude::*;

use crate::arguments::Arguments;
use crate::backend::Torch;

/// The shapes and nodes of ops on less than this would explain no shortage.
const SMALL: Bytes = Bytes(64 << 10);

pub fn note_op(
    session: &mut Session<Torch>,
    intent: &Intent,
    class: OpClass,
    arguments: &Arguments,
) {
    let Some(site) = intent.site() else { return session.makers().set_work(Work::Op(0)) };
    let is_large = arguments.operands.iter().any(|it| it.bytes >= SMALL);
    let shape = if is_large { shape_of(class, arguments) } else { Shape::default() };
    // Autograd's threads number their nodes apart.
    let is_numbered = is_large && arguments.needs_grad && !session.in_backward();
    session.makers().note_op(site, shape, is_numbered.then(|| intent.node()));
}

fn shape_of(class: OpClass, arguments: &Arguments) -> Shape {
    let shapes = arguments.template.shapes();
    if let (OpClass::Matmul, [.., left, right]) = (class, &shapes[..])
        && let (&[rows, inner], &[_, width]) = (&left.sizes[..], &right.sizes[..])
    {
        let (shaping, width) = (Shaping::Product(inner as u64), width as u64);
        return Shape { shaping, elements: width.saturating_mul(rows as u64), width };
    }
    let shaping = match class {
        OpClass::Matmul | OpClass::Fp8Matmul | OpClass::Convolution | OpClass::Attention => {
            Shaping::Mixes
        }
        _ => Shaping::Follows,
    };
    let Some(largest) = shapes.iter().max_by_key(|it| it.elements()) else {
        return Shape::default();
    };
    let width = largest.sizes.last().map_or(1, |&it| it as u64);
    Shape { shaping, elements: largest.elements(), width }
}

/// An op has raised. It may be one that was not being recorded.
pub fn note_error(py: Python<'_>, session: &mut Session<Torch>, op: u32) -> PyResult<()> {
    let site = session.backend().sites.here(py, op)?.0;
    let makers = session.makers();
    if makers.all()[makers.current() as usize].site != site {
        makers.note_op(site, Shape::default(), None);
    }
    failures::note_error(session);
    Ok(())
}
