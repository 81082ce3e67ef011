//! Which lasting tensors leave the device, and how an optimizer's lists are cut.

use std::ops::Range;

use lowtide_units::Bytes;

/// A weight is outsize if it is more than one part in this many of all the weights.
const OUTSIZE_SHARE: u64 = 24;

/// What a tensor that outlives an iteration is for, in the order of leaving.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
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
        // Multiples of the golden ratio fill an interval evenly, and keep step with no period.
        let place = (index as u32).wrapping_mul(0x9E37_79B9);
        (role, role == Role::Weight && bytes > weights / OUTSIZE_SHARE, place)
    });
    let mut left = wanted;
    let is_wanted = |&index: &usize| {
        let before = left;
        left = left.above(tensors[index].1);
        before > Bytes::ZERO
    };
    order.into_iter().take_while(is_wanted).collect()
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
