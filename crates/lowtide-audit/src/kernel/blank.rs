//! Catches code that computes with a buffer from `torch.empty` before anything has filled it.
//!
//! Such buffers are filled with a pattern that reads as a tiny number. So the step behaves as it
//! would on fresh memory, and whatever writes to the buffer, a raw kernel too, erases the pattern.

use super::{Case, Lab, Outputs, Venue};
use crate::dtype::load;
use crate::finding::UNWRITTEN;
use crate::spec::{RUN, for_each_run};
use crate::{Array, Dtype, Finding, Kind, Place, Tensor, View};

/// Every byte of an unwritten buffer.
const BLANK_BYTE: u8 = 0x01;
/// A larger `empty` may be a reservation that is never touched, so it is not filled.
const LARGEST_FILL: usize = 256 << 20;

/// What the pattern reads as. A float16 could hold that by chance, and so could an integer.
fn blank_value(dtype: Dtype) -> Option<f64> {
    let mut value = [0.0];
    load(dtype, &[BLANK_BYTE; 8], (0, 1), &mut value);
    (dtype.rounds() && dtype != Dtype::F16).then_some(value[0])
}

/// Fills a buffer that has just been allocated with the pattern.
pub fn mark_unwritten<T: Tensor>(tensor: &T) -> Result<(), T::Error> {
    let spec = tensor.spec();
    if blank_value(spec.dtype).is_some() && (1..=LARGEST_FILL).contains(&spec.span_bytes()) {
        tensor.fill(BLANK_BYTE)?;
    }
    Ok(())
}

/// Whether some element has never been written.
pub fn holds_blanks(tensor: View<'_>) -> bool {
    let Some(blank) = blank_value(tensor.spec.dtype) else { return false };
    let (mut buffer, mut found) = ([0.0; RUN], false);
    for_each_run(tensor.spec, tensor.spec, |run| {
        if !found {
            load(tensor.spec.dtype, tensor.bytes, run.first, &mut buffer[..run.len]);
            found = buffer[..run.len].contains(&blank);
        }
    });
    found
}

/// Whether unwritten elements of `case`'s operand flow into a result that is not itself unwritten.
pub fn uses_blanks<L: Lab>(
    lab: &mut L,
    case: &Case,
    operand: usize,
    reference: &Outputs,
) -> Result<bool, L::Error> {
    let dtype = case.operands[operand].spec().dtype;
    let Some(blank) = blank_value(dtype) else { return Ok(false) };
    let mut marked = case.clone();
    marked.operands[operand] =
        case.operands[operand].map(dtype, |value| if value == blank { f64::NAN } else { value });
    let is_spoilt = |(marked, plain): (&Array, &Array)| {
        let mut pairs = marked.view().values().into_iter().zip(plain.view().values());
        pairs.any(|(marked, plain)| marked.is_nan() && plain.abs() > Dtype::F32.underflow())
    };
    let outputs = lab.run(&marked, Venue::Reference)?.unwrap_or_default();
    Ok(outputs.iter().zip(reference).filter_map(|(a, b)| a.as_ref().zip(b.as_ref())).any(is_spoilt))
}

/// The finding for an op at `place` that used the buffer allocated at `source`.
pub fn unwritten_finding(case: &Case, operand: usize, source: &Place, place: Place) -> Finding {
    let name = case.call.operand_name(operand);
    Finding {
        inputs: case.operands.iter().map(|it| it.spec().clone()).collect(),
        message: format!(
            "it computes with elements of `{name}` that nothing has written since {} at {}",
            source.op, source.location
        ),
        help:
            "allocate that buffer with zeros; an audit makes it read as nearly zero, but a plain \
               step gets whatever the memory held"
                .into(),
        ..Finding::new(Kind::StaleMemory, UNWRITTEN, place, f64::INFINITY)
    }
}
