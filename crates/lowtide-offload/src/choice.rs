//! Which tensors leave the device, and how an optimizer's lists are cut.

use std::cmp::Reverse;
use std::ops::Range;

use lowtide_units::{Bytes, Nanos};

/// A weight is outsize if it is more than one part in this many of all the weights.
const OUTSIZE_SHARE: u64 = 24;

/// What a tensor that is not on the tape is for, in the order of leaving.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    /// Autograd has saved it while nothing was recorded, and frees it in backward.
    Saved,
    /// Only the optimizer reads it, once in a step.
    State,
    /// It is written once, and read by clipping and the optimizer.
    Gradient,
    /// Forward, backward and each replay read it.
    Weight,
}

/// The indices of the `tensors` to move, so as to free `wanted` bytes if they have as many.
///
/// Weights are spread evenly, so that each transfer has the work of those that stay to hide behind.
/// Outsize ones, such as a language model's head, go last, since they are not prefetched.
pub fn choose(tensors: &[(Role, Bytes)], wanted: Bytes) -> Vec<usize> {
    let weights: Bytes = tensors.iter().filter(|it| it.0 == Role::Weight).map(|it| it.1).sum();
    let mut order = Vec::from_iter(0..tensors.len());
    order.sort_by_key(|&index| {
        let (role, bytes) = tensors[index];
        (role, role == Role::Weight && bytes > weights / OUTSIZE_SHARE, spread(index))
    });
    let mut left = wanted;
    let is_wanted = |&index: &usize| {
        let before = left;
        left = left.above(tensors[index].1);
        before > Bytes::ZERO
    };
    order.into_iter().take_while(is_wanted).collect()
}

/// The indices of the `moves` that save the most time for each byte, as far as they come to `most`.
/// Equal ones are spread evenly, since the link is busy with each only for a moment.
pub fn best_moves(moves: &[(Bytes, Nanos)], most: Bytes) -> Vec<usize> {
    let mut order = Vec::from_iter(0..moves.len());
    order.sort_by_key(|&index| {
        let (bytes, saving) = moves[index];
        (Reverse((u128::from(saving.0) << 20) / u128::from(bytes.0.max(1))), spread(index))
    });
    let mut left = most;
    order.retain(|&index| {
        let fits = moves[index].0 <= left;
        left -= if fits { moves[index].0 } else { Bytes::ZERO };
        fits
    });
    order
}

/// Multiples of the golden ratio fill an interval evenly, and keep step with no period.
fn spread(index: usize) -> u32 {
    (index as u32).wrapping_mul(0x9E37_79B9)
}

/// Cuts `sizes` into runs of at most `most` bytes. A larger size has a run to itself.
pub fn runs_of(sizes: &[Bytes], most: Bytes) -> Vec<Range<usize>> {
    let (mut runs, mut total) = (Vec::<Range<usize>>::new(), Bytes::ZERO);
    for (index, &size) in sizes.iter().enumerate() {
        match runs.last_mut().filter(|_| total + size <= most) {
            Some(run) => (run.end, total) = (index + 1, total + size),
            None => {
                runs.push(index..index + 1);
                total = size;
            }
        }
    }
    runs
}
