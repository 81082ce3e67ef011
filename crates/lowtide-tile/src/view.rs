//! Reads a strided tensor as rows of a matrix.

use std::ops::Range;

use lowtide_ops::TensorShape;
use smallvec::SmallVec;

/// A tensor's dimensions before the last, each with its size and its step.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Lead(SmallVec<[(u64, u64); 4]>);

impl Lead {
    /// Those of `shape` once it is broadcast to `sizes`, with steps in elements.
    pub fn broadcast(shape: &TensorShape, sizes: &[i64]) -> Option<Lead> {
        let own = shape.sizes.iter().zip(&shape.strides).rev().skip(1);
        if own.len() > sizes.len() {
            return None;
        }
        let own = own.map(|(&size, &step)| (size, step)).chain(std::iter::repeat((1, 0)));
        let dimension = |(&wanted, (size, step)): (&i64, (i64, i64))| match size {
            1 => Some((wanted as u64, 0)),
            _ => (size == wanted).then_some((size as u64, step as u64)),
        };
        let reversed: SmallVec<[_; 4]> =
            sizes.iter().rev().zip(own).map(dimension).collect::<Option<_>>()?;
        Some(Lead(reversed.into_iter().rev().filter(|it| it.0 != 1).collect()))
    }

    /// How many rows there are.
    pub fn rows(&self) -> u64 {
        self.0.iter().map(|it| it.0).product()
    }

    /// The step from each row to the next, if it is the same throughout.
    pub fn single_step(&self) -> Option<u64> {
        let is_even = self.0.windows(2).all(|pair| pair[0].1 == pair[1].0 * pair[1].1);
        is_even.then(|| self.0.last().map_or(0, |it| it.1))
    }

    /// The largest step of which all the others are multiples.
    pub fn common_step(&self) -> u64 {
        fn gcd(a: u64, b: u64) -> u64 {
            if b == 0 { a } else { gcd(b, a % b) }
        }
        self.0.iter().map(|it| it.1).fold(0, gcd)
    }

    /// The same with steps in rows of `unit` elements, if they are whole.
    pub fn in_rows_of(&self, unit: u64) -> Option<Lead> {
        let whole = |&(size, step): &(u64, u64)| (step % unit == 0).then_some((size, step / unit));
        self.0.iter().map(whole).collect::<Option<_>>().map(Lead)
    }

    /// How far each row is from the first, in order.
    pub fn offsets(&self) -> impl Iterator<Item = u64> + '_ {
        (0..self.rows()).map(|row| {
            let digit =
                |(rest, sum), &(size, step): &(u64, u64)| (rest / size, sum + rest % size * step);
            self.0.iter().rev().fold((row, 0), digit).1
        })
    }

    /// How far the last row is from the first.
    pub fn reach(&self) -> u64 {
        self.0.iter().map(|&(size, step)| (size - 1) * step).sum()
    }
}

/// A view whose rows are rows of a contiguous matrix, or the same columns of each.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RowView {
    /// With steps in rows.
    pub lead: Lead,
    /// The matrix's row that is the view's first.
    pub first: u64,
    /// The matrix's columns that it has.
    pub columns: Range<u64>,
}

impl RowView {
    /// The tensor of this `shape` and `offset` on a matrix of this `width`, broadcast to `lead`.
    pub fn of(shape: &TensorShape, offset: u64, width: u64, lead: &[i64]) -> Option<RowView> {
        let (&size, &step) = shape.sizes.last().zip(shape.strides.last())?;
        let columns = offset % width..offset % width + size as u64;
        if shape.elements() == 0 || (step != 1 && size != 1) || columns.end > width {
            return None;
        }
        let lead = Lead::broadcast(shape, lead)?.in_rows_of(width)?;
        Some(RowView { lead, first: offset / width, columns })
    }

    /// Whether it has each of so many `rows` once, in order.
    pub fn has_all(&self, rows: u64) -> bool {
        let is_in_order = rows == 1 || self.lead.single_step() == Some(1);
        self.first == 0 && self.lead.rows() == rows && is_in_order
    }
}

/// Whether its strides fall from the first dimension to the last. PyTorch then makes the result of
/// a pointwise op contiguous.
pub fn is_in_order(shape: &TensorShape) -> bool {
    let dimensions = shape.sizes.iter().zip(&shape.strides);
    let strides = dimensions.filter(|&(&size, &step)| size != 1 && step != 0).map(|it| it.1);
    strides.is_sorted_by(|a, b| a > b)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shape(sizes: &[i64], strides: &[i64]) -> TensorShape {
        TensorShape { sizes: sizes.into(), strides: strides.into(), item_bytes: 4 }
    }

    #[test]
    fn a_shifted_slice_skips_one_row_of_each_sequence() {
        let view = RowView::of(&shape(&[2, 2, 10], &[30, 10, 1]), 10, 10, &[2, 2]).unwrap();
        let rows: Vec<u64> = view.lead.offsets().map(|it| view.first + it).collect();
        assert_eq!((rows, view.columns), (vec![1, 2, 4, 5], 0..10));
    }

    #[test]
    fn a_view_that_cuts_across_rows_has_none() {
        assert_eq!(RowView::of(&shape(&[12, 5], &[5, 1]), 0, 10, &[12]), None);
        assert_eq!(RowView::of(&shape(&[10, 6], &[1, 10]), 0, 10, &[10]), None);
        assert_eq!(RowView::of(&shape(&[60], &[1]), 0, 10, &[]), None);
    }
}
