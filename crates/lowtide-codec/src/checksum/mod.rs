//! The host's checksum, which is XXH3. Its values are only ever compared within one process.

#[cfg(target_arch = "x86_64")]
mod avx2;

use twox_hash::XxHash3_64;

/// A fast 64-bit digest that depends on the order of the bytes.
pub fn checksum(bytes: &[u8]) -> u64 {
    #[cfg(target_arch = "x86_64")]
    if let Some((state, tail)) = avx2::accumulate(bytes) {
        let rest = [XxHash3_64::oneshot(tail), bytes.len() as u64];
        return XxHash3_64::oneshot(bytemuck::cast_slice([&state[..], &rest].concat().as_slice()));
    }
    XxHash3_64::oneshot(bytes)
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn a_change_anywhere_is_noticed() {
        for len in [1000, 70_001] {
            let (mut bytes, mut seen) = (vec![0_u8; len], HashSet::new());
            assert!(seen.insert(checksum(&bytes)) && seen.insert(checksum(&bytes[1..])));
            // Each word gets the same change, so no two places may count alike either.
            for index in (3..len).step_by(8).chain([len - 1]) {
                bytes[index] = 0x80;
                assert!(seen.insert(checksum(&bytes)), "byte {index} of {len}");
                bytes[index] = 0;
            }
        }
    }

    #[test]
    fn the_address_does_not_matter() {
        let bytes = Vec::from_iter(std::iter::repeat_with(|| fastrand::u8(..)).take(100_000));
        assert_eq!(checksum(&bytes), checksum(&[&[0], &bytes[..]].concat()[1..]));
    }
}
