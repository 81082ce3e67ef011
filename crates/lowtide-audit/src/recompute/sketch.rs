//! Three numbers that stand for a tensor, from which its distance to another can be estimated.

use std::sync::LazyLock;

use multiversion::multiversion;

use crate::View;
use crate::dtype::load;
use crate::spec::{RUN, for_each_run};

/// A prime, so that no row length lines up with it.
const PERIOD: usize = 4099;
const LANES: usize = 8;
/// Masks and NaNs count as this, so that they do not drown the other elements.
const STAND_IN: f64 = -3.0;

/// Two rows of weights. Each repeats its beginning, so that any run's weights are one slice.
static WEIGHTS: LazyLock<[Vec<f64>; 2]> = LazyLock::new(|| {
    let mut random = fastrand::Rng::with_seed(0);
    [(); 2].map(|()| {
        let mut weight = |_| (0.5 + random.f64()) * if random.bool() { 1.0 } else { -1.0 };
        let period: Vec<_> = (0..PERIOD).map(&mut weight).collect();
        period.iter().cycle().take(PERIOD + RUN).copied().collect()
    })
});

/// The sum of squares and two random projections. They do not depend on the strides.
#[derive(Clone, Copy, Debug)]
pub struct Sketch([f64; 3]);

impl Sketch {
    /// Reads the tensor once.
    pub fn of(tensor: View<'_>) -> Sketch {
        let (mut sums, mut buffer) = ([0.0; 3], [0.0; RUN]);
        for_each_run(tensor.spec, &tensor.spec.row_major(), |run| {
            load(tensor.spec.dtype, tensor.bytes, run.first, &mut buffer[..run.len]);
            let padded = run.len.next_multiple_of(LANES);
            buffer[run.len..padded].fill(0.0);
            let weights = |row: usize| &WEIGHTS[row][run.second.0 % PERIOD..];
            let parts = project(&buffer[..padded], weights(0), weights(1));
            sums.iter_mut().zip(parts).for_each(|(sum, part)| *sum += part);
        });
        Sketch(sums)
    }

    /// About the norm of the difference, over that of the larger tensor.
    pub fn distance(self, other: Sketch) -> f64 {
        let ([squares, a, b], [other_squares, c, d]) = (self.0, other.0);
        let (norm, other_norm) = (squares.sqrt(), other_squares.sqrt());
        let gap = ((a - c).hypot(b - d) / 2.0_f64.sqrt()).max((norm - other_norm).abs());
        // Other strides add the same terms in another order.
        match gap / norm.max(other_norm) {
            distance if distance > 1e-11 => distance,
            _ => 0.0,
        }
    }
}

#[multiversion(targets("x86_64+avx2"))]
fn project(values: &[f64], first: &[f64], second: &[f64]) -> [f64; 3] {
    let mut sums = [[0.0; LANES]; 3];
    let weights = first.as_chunks::<LANES>().0.iter().zip(second.as_chunks::<LANES>().0);
    for (values, (first, second)) in values.as_chunks::<LANES>().0.iter().zip(weights) {
        for lane in 0..LANES {
            let value = if values[lane].abs() < 1e30 { values[lane] } else { STAND_IN };
            sums[0][lane] += value * value;
            sums[1][lane] += value * first[lane];
            sums[2][lane] += value * second[lane];
        }
    }
    sums.map(|lanes| lanes.iter().sum())
}
