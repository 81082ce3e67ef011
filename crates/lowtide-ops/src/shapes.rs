//! A tensor as the estimates of memory and time see it.

use smallvec::SmallVec;

/// What estimates need to know about a tensor argument.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct TensorShape {
    /// In elements.
    pub sizes: SmallVec<[i64; 4]>,
    /// In elements.
    pub strides: SmallVec<[i64; 4]>,
    /// Bytes per element.
    pub item_bytes: u64,
}

impl TensorShape {
    pub(crate) fn dense(sizes: &[i64], item_bytes: u64) -> TensorShape {
        let strides = (1..=sizes.len()).map(|next| sizes[next..].iter().product()).collect();
        TensorShape { sizes: sizes.into(), strides, item_bytes }
    }

    /// The number of elements.
    pub fn elements(&self) -> u64 {
        self.sizes.iter().fold(1, |count, &size| count.saturating_mul(size as u64))
    }

    /// The bytes of a compact copy.
    pub fn bytes(&self) -> u64 {
        self.elements().saturating_mul(self.item_bytes)
    }

    /// Whether the elements fill one run of memory, without gaps or overlap.
    pub fn is_dense(&self) -> bool {
        let mut dimensions: SmallVec<[(i64, i64); 4]> =
            self.strides.iter().copied().zip(self.sizes.iter().copied()).collect();
        dimensions.retain(|&mut (_, size)| size != 1);
        dimensions.sort_unstable();
        let next = |expected, &(stride, size): &_| (stride == expected).then_some(stride * size);
        self.elements() == 0 || dimensions.iter().try_fold(1, next).is_some()
    }

    /// Whether they also lie in the order of the dimensions.
    pub(crate) fn is_contiguous(&self) -> bool {
        self.lies_in_order((0..self.sizes.len()).rev())
    }

    /// The same for images or volumes, with the channels innermost.
    pub(crate) fn is_channels_last(&self) -> bool {
        let rank = self.sizes.len();
        matches!(rank, 4 | 5)
            && self.lies_in_order([1].into_iter().chain((2..rank).rev()).chain([0]))
    }

    fn lies_in_order(&self, innermost_first: impl Iterator<Item = usize>) -> bool {
        let next =
            |step, index: usize| (self.strides[index] == step).then(|| step * self.sizes[index]);
        innermost_first.filter(|&index| self.sizes[index] != 1).try_fold(1, next).is_some()
    }

    /// The bytes that a storage needs after the first element's offset.
    pub fn extent(&self) -> u64 {
        let last: i64 = self.sizes.iter().zip(&self.strides).map(|(n, step)| (n - 1) * step).sum();
        if self.elements() == 0 { 0 } else { (last as u64 + 1) * self.item_bytes }
    }

    pub(crate) fn size_from_end(&self, back: usize) -> u64 {
        self.sizes.iter().rev().nth(back).map_or(1, |&size| size as u64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shape(sizes: &[i64], strides: &[i64]) -> TensorShape {
        TensorShape { sizes: sizes.into(), strides: strides.into(), item_bytes: 4 }
    }

    #[test]
    fn gaps_and_overlap_are_not_dense() {
        assert!(shape(&[2, 1, 3], &[1, 99, 2]).is_dense());
        assert!(!shape(&[2, 3], &[4, 1]).is_dense());
        assert!(!shape(&[2, 3], &[0, 1]).is_dense());
        assert_eq!(shape(&[2, 3], &[4, 1]).extent(), 28);
    }
}
