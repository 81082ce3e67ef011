//! Stores elements that have at most two distinct bit patterns as one bit each.
//!
//! The packed form is the two patterns, then a row of words for each block of elements. A block
//! has as many rows as a word has bits, and its row `r` goes to bit `r` of each word. So no
//! instruction has to move data between lanes.

use std::ops::{BitAnd, BitOr, Shl};

use bytemuck::{Pod, try_cast_slice, try_cast_slice_mut};
use multiversion::multiversion;

const LANES: usize = 64;

trait Word:
    Pod + Eq + From<bool> + BitOr<Output = Self> + BitAnd<Output = Self> + Shl<usize, Output = Self>
{
}

impl<T> Word for T where
    T: Pod + Eq + From<bool> + BitOr<Output = T> + BitAnd<Output = T> + Shl<usize, Output = T>
{
}

/// The packed size of `bytes` bytes of elements that are `width` bytes wide, if that is 1, 2, 4 or 8.
pub fn packed_len(bytes: usize, width: usize) -> Option<usize> {
    let blocks = || (bytes / width).div_ceil(8 * width * LANES);
    matches!(width, 1 | 2 | 4 | 8).then(|| (2 + blocks() * LANES) * width)
}

macro_rules! by_width {
    ($function:ident, $source:expr, $width:expr, $target:expr) => {
        match $width {
            1 => by_width!(u8, $function, $source, $target, ()),
            2 => by_width!(u16, $function, $source, $target, ()),
            4 => by_width!(u32, $function, $source, $target, ()),
            _ => by_width!(u64, $function, $source, $target, ()),
        }
    };
    ($word:ty, $function:ident, $source:expr, $target:expr, ()) => {
        match (try_cast_slice::<u8, $word>($source), try_cast_slice_mut::<u8, $word>($target)) {
            (Ok(source), Ok(target)) => $function(source, target),
            _ => false,
        }
    };
}

/// Fills `bits`. False if there is a third pattern, or a slice is misaligned or of the wrong size.
pub fn pack(elements: &[u8], width: usize, bits: &mut [u8]) -> bool {
    packed_len(elements.len(), width) == Some(bits.len())
        && by_width!(pack_words, elements, width, bits)
}

/// The inverse of [`pack`]. False if a slice is misaligned or of the wrong size.
pub fn unpack(bits: &[u8], width: usize, elements: &mut [u8]) -> bool {
    packed_len(elements.len(), width) == Some(bits.len())
        && by_width!(unpack_words, bits, width, elements)
}

#[multiversion(targets("x86_64+avx2"))]
fn pack_words<T: Word>(elements: &[T], bits: &mut [T]) -> bool {
    let clear = elements.first().copied().unwrap_or(T::zeroed());
    let set = elements.iter().copied().find(|&element| element != clear).unwrap_or(clear);
    let (header, bits) = bits.split_at_mut(2);
    header.copy_from_slice(&[clear, set]);
    let mut strays = [T::zeroed(); LANES];
    for (block, packed) in elements.chunks(8 * size_of::<T>() * LANES).zip(bits.chunks_mut(LANES)) {
        let mut words = [T::zeroed(); LANES];
        for (bit, row) in block.chunks(LANES).enumerate() {
            let flag = T::from(true) << bit;
            for ((word, stray), &element) in words.iter_mut().zip(&mut strays).zip(row) {
                *word = *word | if element == clear { T::zeroed() } else { flag };
                *stray = *stray | T::from((element != clear) & (element != set));
            }
        }
        packed.copy_from_slice(&words);
    }
    strays == [T::zeroed(); LANES]
}

#[multiversion(targets("x86_64+avx2"))]
fn unpack_words<T: Word>(bits: &[T], elements: &mut [T]) -> bool {
    let (clear, set) = (bits[0], bits[1]);
    for (block, words) in
        elements.chunks_mut(8 * size_of::<T>() * LANES).zip(bits[2..].chunks(LANES))
    {
        for (bit, row) in block.chunks_mut(LANES).enumerate() {
            let flag = T::from(true) << bit;
            for (element, &word) in row.iter_mut().zip(words) {
                *element = if word & flag == T::zeroed() { clear } else { set };
            }
        }
    }
    true
}

#[cfg(test)]
mod tests {
    use bytemuck::cast_slice_mut;

    use super::*;

    /// Aligned for every width.
    fn buffer(words: &mut Vec<u64>, bytes: usize) -> &mut [u8] {
        words.resize(bytes / 8 + 1, 0xabab_abab_abab_abab);
        &mut cast_slice_mut(words)[..bytes]
    }

    #[test]
    fn two_patterns_come_back_and_a_third_is_refused() {
        let mut random = fastrand::Rng::with_seed(0);
        for width in [1, 2, 4, 8] {
            for count in [1, 3, 63, 64, 65, 511, 513, 4096, 10_001] {
                let [mut first, mut second, mut third] = [const { Vec::new() }; 3];
                let mask = buffer(&mut first, count * width);
                let bits = buffer(&mut second, packed_len(count * width, width).unwrap());
                for (index, element) in mask.chunks_mut(width).enumerate() {
                    element.fill(if index == 1 || (index > 0 && random.bool()) {
                        0x80
                    } else {
                        0x3f
                    });
                }
                let restored = buffer(&mut third, count * width);
                assert!(pack(mask, width, bits) && unpack(bits, width, restored));
                assert_eq!(mask, restored, "{count} elements of {width} bytes");
                if count > 2 {
                    mask[random.usize(2 * width..count * width)] ^= 1;
                    assert!(!pack(mask, width, bits));
                }
            }
        }
    }

    #[test]
    fn floats_shrink_thirty_two_times_and_odd_widths_are_refused() {
        assert_eq!(packed_len(1 << 20, 4), Some((1 << 15) + 8));
        assert_eq!(packed_len(1 << 20, 16), None);
    }
}
