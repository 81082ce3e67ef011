//! XXH3's rounds, over bytes that are read in several streams at once.
//!
//! A large tensor is seldom in the core's own cache, and one stream of reads spends most of its time
//! waiting for memory. So the bytes are cut into equal parts, and the rounds take a stripe from each
//! in turn. That is up to twice as fast, and changes only the order in which bytes are hashed.
#![allow(unsafe_code)]

use std::arch::x86_64::*;
use std::array::from_fn;

use bytemuck::{cast, cast_slice, pod_read_unaligned};

const STREAMS: usize = 8;
const STRIPE_BYTES: usize = 64;
/// The stripes between two scrambles.
const BLOCK_STRIPES: usize = 16;
const BLOCK_BYTES: usize = BLOCK_STRIPES * STRIPE_BYTES;
/// What each stream gives to a block.
const SHARE_BYTES: usize = BLOCK_BYTES / STREAMS;
/// How far ahead each stream is fetched.
const AHEAD_BYTES: usize = 512;
/// Fewer bytes than this gain nothing.
const FEWEST_BYTES: usize = 64 << 10;

/// XXH3's accumulators.
type State = [u64; 8];

const PRIME: u64 = 0x9e37_79b1;
const START: State = [
    0xc2b2_ae3d,
    0x9e37_79b1_85eb_ca87,
    0xc2b2_ae3d_27d4_eb4f,
    0x1656_67b1_9e37_79f9,
    0x85eb_ca77_c2b2_ae63,
    0x85eb_ca77,
    0x27d4_eb2f_1656_67c5,
    PRIME,
];
/// XXH3 takes any secret that looks random. This one is from SplitMix64.
static SECRET: [u64; 24] = {
    let (mut words, mut index) = ([0; 24], 0);
    while index < words.len() {
        let word = (index as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let word = (word ^ word >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let word = (word ^ word >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        words[index] = word ^ word >> 31;
        index += 1;
    }
    words
};

/// The state after most of `bytes`, and the rest. `None` if they are few, or there is no AVX2.
pub(super) fn accumulate(bytes: &[u8]) -> Option<(State, &[u8])> {
    if bytes.len() < FEWEST_BYTES || !is_x86_feature_detected!("avx2") {
        return None;
    }
    // An odd number keeps the streams out of each other's sets in the cache.
    let blocks = (bytes.len() / BLOCK_BYTES - 1) | 1;
    let (body, tail) = bytes.split_at(blocks * BLOCK_BYTES);
    // SAFETY: the processor has AVX2.
    Some((unsafe { rounds(body) }, tail))
}

#[target_feature(enable = "avx2")]
fn rounds(body: &[u8]) -> State {
    let (shares, blocks) = (body.as_chunks::<SHARE_BYTES>().0, body.len() / BLOCK_BYTES);
    let streams: [_; STREAMS] = from_fn(|index| &shares[index * blocks..][..blocks]);
    let halves = |bytes: &[u8]| pod_read_unaligned::<[__m256i; 2]>(&bytes[..STRIPE_BYTES]);
    let keys = |stripe: usize| halves(cast_slice(&SECRET[stripe..]));
    let mut state: [__m256i; 2] = cast(START);
    for block in 0..blocks {
        for turn in 0..BLOCK_STRIPES / STREAMS {
            for (index, stream) in streams.iter().enumerate() {
                let stripe = &stream[block][turn * STRIPE_BYTES..];
                _mm_prefetch::<_MM_HINT_T0>(stripe.as_ptr().wrapping_add(AHEAD_BYTES).cast());
                let (words, keys) = (halves(stripe), keys(turn * STREAMS + index));
                state = [round(state[0], words[0], keys[0]), round(state[1], words[1], keys[1])];
            }
        }
        let keys = keys(BLOCK_STRIPES);
        state = [scramble(state[0], keys[0]), scramble(state[1], keys[1])];
    }
    cast(state)
}

#[target_feature(enable = "avx2")]
fn round(state: __m256i, words: __m256i, keys: __m256i) -> __m256i {
    let keyed = _mm256_xor_si256(words, keys);
    let products = _mm256_mul_epu32(keyed, _mm256_srli_epi64::<32>(keyed));
    let neighbours = _mm256_shuffle_epi32::<0b01_00_11_10>(words);
    _mm256_add_epi64(state, _mm256_add_epi64(products, neighbours))
}

#[target_feature(enable = "avx2")]
fn scramble(state: __m256i, keys: __m256i) -> __m256i {
    let mixed = _mm256_xor_si256(_mm256_xor_si256(state, _mm256_srli_epi64::<47>(state)), keys);
    let prime = _mm256_set1_epi64x(PRIME as i64);
    let high = _mm256_mul_epu32(_mm256_srli_epi64::<32>(mixed), prime);
    _mm256_add_epi64(_mm256_mul_epu32(mixed, prime), _mm256_slli_epi64::<32>(high))
}

#[cfg(test)]
mod tests {
    use twox_hash::XxHash3_64;

    use super::*;

    /// How XXH3 ends an input of `len` bytes: whole blocks, and then a stripe of zeros.
    fn finish(mut state: State, len: usize) -> u64 {
        let key = |at: usize| pod_read_unaligned::<u64>(&cast_slice(&SECRET)[at..][..8]);
        for (lane, word) in state.iter_mut().enumerate() {
            let key = key(121 + 8 * lane);
            *word = word.wrapping_add((key & 0xffff_ffff) * (key >> 32));
        }
        let keyed = |lane: usize| u128::from(state[lane] ^ key(11 + 8 * lane));
        let products = [0, 2, 4, 6].map(|lane| keyed(lane) * keyed(lane + 1));
        let folded = products.map(|it| it as u64 ^ (it >> 64) as u64);
        let sum = folded.into_iter().fold(START[1].wrapping_mul(len as u64), u64::wrapping_add);
        let sum = (sum ^ sum >> 37).wrapping_mul(0x1656_6791_9e37_79f9);
        sum ^ sum >> 32
    }

    #[test]
    fn it_is_xxh3_of_the_stripes_in_another_order() {
        let bytes = Vec::from_iter(std::iter::repeat_with(|| fastrand::u8(..)).take(100_000));
        let Some((state, tail)) = accumulate(&bytes) else { return };
        let (stripes, _) = bytes[..bytes.len() - tail.len()].as_chunks::<STRIPE_BYTES>();
        let nth = |n: usize| stripes[n % STREAMS * (stripes.len() / STREAMS) + n / STREAMS];
        let input = Vec::from_iter((0..stripes.len()).flat_map(nth).chain([0; STRIPE_BYTES]));
        let expected = XxHash3_64::oneshot_with_secret(cast_slice(&SECRET), &input).unwrap();
        assert_eq!(finish(state, input.len()), expected);
    }
}
