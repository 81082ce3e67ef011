//! The one-pass comparison that every result goes through.

use multiversion::multiversion;

use crate::View;
use crate::dtype::load;
use crate::slabs::{slabs, threads};
use crate::spec::{RUN, for_each_run};

const LANES: usize = 8;
/// Larger magnitudes are masks, which say nothing about the scale of the other elements.
pub(crate) const MASK: f64 = 1e30;

/// Whether each element of `actual` is within `tolerance` times the sum of its reference's size
/// and the typical size, which is the root mean square of its neighbours or of the whole.
pub fn screen(actual: View<'_>, reference: View<'_>, tolerance: f64) -> bool {
    if !are_comparable(actual, reference) {
        return false;
    }
    let mut tallies = vec![Tally::default()];
    if let Some(slabs) = slabs(reference.spec, actual.spec) {
        tallies.resize(slabs.len(), Tally::default());
        threads().run(slabs.iter().zip(&mut tallies).collect(), |((first, second), tally)| {
            let reference = View { spec: &first.0, bytes: &reference.bytes[first.1.clone()] };
            let actual = View { spec: &second.0, bytes: &actual.bytes[second.1.clone()] };
            *tally = Tally::of(actual, reference, tolerance);
        });
    } else {
        tallies[0] = Tally::of(actual, reference, tolerance);
    }
    let squares: f64 = tallies.iter().map(|it| it.squares).sum();
    let count: usize = tallies.iter().map(|it| it.count).sum();
    let allowed =
        tolerance * (squares / count.max(1) as f64).sqrt() + actual.spec.dtype.underflow();
    tallies.iter().all(|it| it.excess <= allowed)
}

#[derive(Clone, Copy, Default)]
struct Tally {
    /// The greatest error that neither an element's own size nor its neighbours' excuses.
    excess: f64,
    squares: f64,
    count: usize,
}

impl Tally {
    fn of(actual: View<'_>, reference: View<'_>, tolerance: f64) -> Tally {
        let (mut found, mut expected, mut tally) = ([0.0; RUN], [0.0; RUN], Tally::default());
        for_each_run(reference.spec, actual.spec, |run| {
            load(reference.spec.dtype, reference.bytes, run.first, &mut expected[..run.len]);
            load(actual.spec.dtype, actual.bytes, run.second, &mut found[..run.len]);
            let padded = run.len.next_multiple_of(LANES);
            found[run.len..padded].fill(0.0);
            expected[run.len..padded].fill(0.0);
            let (over, squares) = measure(&found[..padded], &expected[..padded], tolerance);
            if over > tolerance * (squares / run.len as f64).sqrt() {
                tally.excess = over.max(tally.excess);
            }
            tally.squares += squares;
            tally.count += run.len;
        });
        tally
    }
}

/// Whether two tensors hold the same numbers.
pub fn are_equal(first: View<'_>, second: View<'_>) -> bool {
    screen(first, second, 0.0)
}

pub(crate) fn are_comparable(actual: View<'_>, reference: View<'_>) -> bool {
    let kind = |view: View<'_>| (view.spec.dtype.widened(), view.spec.is_conj, view.spec.is_neg);
    actual.spec.sizes == reference.spec.sizes && kind(actual) == kind(reference)
}

/// The greatest error beyond the relative tolerance, and the reference's sum of squares.
#[multiversion(targets("x86_64+avx2"))]
fn measure(found: &[f64], expected: &[f64], tolerance: f64) -> (f64, f64) {
    let (mut over, mut squares, mut finite) = ([0.0; LANES], [0.0; LANES], [0.0; LANES]);
    for (found, expected) in
        found.as_chunks::<LANES>().0.iter().zip(expected.as_chunks::<LANES>().0)
    {
        for lane in 0..LANES {
            let size = expected[lane].abs();
            let error = (found[lane] - expected[lane]).abs() - tolerance * size;
            over[lane] = if error > over[lane] { error } else { over[lane] };
            squares[lane] += if size < MASK { size * size } else { 0.0 };
            finite[lane] += error;
        }
    }
    let squares = squares.iter().sum();
    if finite.iter().sum::<f64>().is_finite() {
        return (over.into_iter().fold(0.0, f64::max), squares);
    }
    let error = |(&found, &expected): (&f64, &f64)| match found - expected {
        gap if gap.is_finite() => gap.abs() - tolerance * expected.abs(),
        _ if found == expected || (found.is_nan() && expected.is_nan()) => 0.0,
        _ => f64::INFINITY,
    };
    (found.iter().zip(expected).map(error).fold(0.0, f64::max), squares)
}
