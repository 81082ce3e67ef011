//! The form in which a lossy budget stores a whole storage of floats, whatever its shape.

/// A float32 scale for each block of neighbouring elements, then an E4M3 code for each element.
/// An outlier costs only its own block precision.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Blocks {
    /// How many floats.
    pub elements: u64,
}

impl Blocks {
    /// The elements in a block. The last may have fewer.
    pub const WIDTH: u64 = 256;

    /// For `bytes` bytes of floats that are `item_bytes` wide, if that is 2 or 4.
    pub fn of(bytes: u64, item_bytes: u64) -> Option<Blocks> {
        let fits = matches!(item_bytes, 2 | 4) && bytes.is_multiple_of(item_bytes);
        fits.then(|| Blocks { elements: bytes / item_bytes })
    }

    /// How many blocks.
    pub fn count(self) -> u64 {
        self.elements.div_ceil(Self::WIDTH)
    }

    /// The size of the scales and codes.
    pub fn bytes(self) -> u64 {
        size_of::<f32>() as u64 * self.count() + self.elements
    }

    /// The mean of what rounding and restoring take on the host, as measured on two cores.
    pub fn host_nanos(self) -> u64 {
        60_000 + self.elements / 4
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_last_short_block_has_a_scale_and_other_widths_are_refused() {
        assert_eq!(Blocks::of(4 * 257, 4).map(Blocks::bytes), Some(257 + 8));
        assert_eq!([Blocks::of(64, 1), Blocks::of(64, 8), Blocks::of(63, 2)], [None; 3]);
    }
}
