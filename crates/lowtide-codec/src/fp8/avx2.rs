//! The row loops written out for AVX2 and F16C, which is faster than what the
//! compiler makes of the portable ones. Each does whole groups of 32 and says how far it came.
//!
//! Nothing here goes through `map`: compiled without the extensions, it could not be inlined.

use std::arch::x86_64::*;

use bytemuck::{cast, cast_slice, cast_slice_mut, from_bytes_mut, pod_read_unaligned};

use super::float::{Element, Storage};
use super::format::Format;
use super::kernels::Factor;

const LANES: usize = 8;
const GROUP: usize = 4 * LANES;

/// Proof that the processor has both extensions.
#[derive(Clone, Copy)]
pub(super) struct Avx2(());

#[allow(unsafe_code)]
impl Avx2 {
    #[inline]
    pub fn detect() -> Option<Avx2> {
        (is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c")).then_some(Avx2(()))
    }

    pub fn peak<T: Element>(self, row: &[T::Bits], weights: impl Factor) -> (usize, u32) {
        // SAFETY: `self` proves that the instructions exist.
        unsafe { peak::<T>(row, weights) }
    }

    pub fn encode<T: Element>(
        self,
        row: &[T::Bits],
        factors: (impl Factor, impl Factor),
        format: Format,
        codes: &mut [u8],
    ) -> usize {
        // SAFETY: as above.
        unsafe { encode::<T>(row, factors, format, codes) }
    }

    pub fn decode<T: Element>(
        self,
        codes: &[u8],
        scales: impl Factor,
        format: Format,
        row: &mut [T::Bits],
    ) -> usize {
        // SAFETY: as above.
        unsafe { decode::<T>(codes, scales, format, row) }
    }
}

#[inline]
#[target_feature(enable = "avx2,f16c")]
fn splat(bits: u32) -> __m256i {
    _mm256_set1_epi32(bits as i32)
}

#[inline]
#[target_feature(enable = "avx2,f16c")]
fn times(values: __m256, factor: impl Factor, first: usize) -> __m256 {
    _mm256_mul_ps(values, cast(factor.eight(first)))
}

#[inline]
#[target_feature(enable = "avx2,f16c")]
fn load<T: Element>(group: &[T::Bits; GROUP], part: usize) -> __m256 {
    let bytes = cast_slice(&group[part * LANES..][..LANES]);
    match T::STORAGE {
        Storage::Single => pod_read_unaligned(bytes),
        Storage::Half => _mm256_cvtph_ps(pod_read_unaligned(bytes)),
        Storage::Brain => {
            cast(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(pod_read_unaligned(bytes))))
        }
    }
}

#[inline]
#[target_feature(enable = "avx2,f16c")]
fn upper_halves(values: __m256) -> __m256i {
    let odd = _mm256_and_si256(_mm256_srli_epi32::<16>(cast(values)), splat(1));
    let rounded = _mm256_add_epi32(_mm256_add_epi32(cast(values), splat(0x7fff)), odd);
    let nan = cast(_mm256_cmp_ps::<_CMP_UNORD_Q>(values, values));
    _mm256_srli_epi32::<16>(_mm256_or_si256(rounded, nan))
}

/// Each lane as a byte, in shuffled order. It saturates, so a float's bits keep their sign.
#[inline]
#[target_feature(enable = "avx2,f16c")]
fn pack([a, b, c, d]: [__m256i; 4]) -> __m256i {
    _mm256_packs_epi16(_mm256_packs_epi32(a, b), _mm256_packs_epi32(c, d))
}

/// Sixteen values, each rounded to the nearest, ties to even.
#[inline]
#[target_feature(enable = "avx2,f16c")]
fn store<T: Element>(values: [__m256; 2], target: &mut [T::Bits; 16]) {
    let bytes: &mut [u8] = cast_slice_mut(target);
    match T::STORAGE {
        Storage::Single => *from_bytes_mut::<[u8; 64]>(bytes) = cast(values),
        Storage::Half => {
            let low = _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(values[0]);
            let high = _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(values[1]);
            *from_bytes_mut::<[u8; 32]>(bytes) = cast([low, high]);
        }
        Storage::Brain => {
            let (low, high) = (upper_halves(values[0]), upper_halves(values[1]));
            let packed = _mm256_permute4x64_epi64::<0b11_01_10_00>(_mm256_packus_epi32(low, high));
            *from_bytes_mut::<[u8; 32]>(bytes) = cast(packed);
        }
    }
}

#[target_feature(enable = "avx2,f16c")]
fn peak<T: Element>(row: &[T::Bits], weights: impl Factor) -> (usize, u32) {
    let groups = row.as_chunks::<GROUP>().0;
    let mut peaks = [_mm256_setzero_si256(); 4];
    for (index, group) in groups.iter().enumerate() {
        for (part, peak) in peaks.iter_mut().enumerate() {
            let values = times(load::<T>(group, part), weights, index * GROUP + part * LANES);
            *peak = _mm256_max_epu32(*peak, _mm256_and_si256(cast(values), splat(u32::MAX >> 1)));
        }
    }
    let [a, b, c, d] = peaks;
    let lanes: [u32; LANES] =
        cast(_mm256_max_epu32(_mm256_max_epu32(a, b), _mm256_max_epu32(c, d)));
    (groups.len() * GROUP, lanes.into_iter().fold(0, u32::max))
}

/// As `Narrow::encode`, for values that have been scaled: each is in range, or else NaN.
#[target_feature(enable = "avx2,f16c")]
fn encode<T: Element>(
    row: &[T::Bits],
    (weights, multipliers): (impl Factor, impl Factor),
    format: Format,
    codes: &mut [u8],
) -> usize {
    let (dropped, least) = (format.layout().dropped_bits(), format.layout().least_normal());
    // What code 0x7f would stand for if it were not NaN.
    let cap = splat(least + (0x7f << dropped) - (1 << 23));
    // The pivot's low bits take the bias off. They are even, so ties fall as they would without.
    let lift = splat((dropped << 23) + ((least >> dropped).wrapping_neg() & 0xff));
    let groups = row.as_chunks::<GROUP>().0;
    for (index, (group, codes)) in groups.iter().zip(codes.as_chunks_mut::<GROUP>().0).enumerate() {
        let (mut scaled, mut unsigned) = ([splat(0); 4], [splat(0); 4]);
        for part in 0..4 {
            let first = index * GROUP + part * LANES;
            let weighted = times(load::<T>(group, part), weights, first);
            scaled[part] = cast(times(weighted, multipliers, first));
            let magnitude = _mm256_and_si256(scaled[part], splat(u32::MAX >> 1));
            let magnitude = _mm256_min_epu32(magnitude, cap);
            let binade = _mm256_and_si256(magnitude, splat(f32::INFINITY.to_bits()));
            let binade = _mm256_max_epu32(binade, splat(least));
            let steps = _mm256_add_ps(cast(magnitude), cast(_mm256_add_epi32(binade, lift)));
            let code = _mm256_add_epi32(cast(steps), _mm256_srlv_epi32(binade, splat(dropped)));
            unsigned[part] = _mm256_and_si256(code, splat(0x7f));
        }
        let signs = _mm256_and_si256(pack(scaled), splat(0x8080_8080));
        let bytes = _mm256_or_si256(pack(unsigned), signs);
        *codes =
            cast(_mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
    }
    groups.len() * GROUP
}

/// E5M2 is the upper byte of a half. E4M3 is a half's next bits down, which is 256 times too small.
#[target_feature(enable = "avx2,f16c")]
fn decode<T: Element>(
    codes: &[u8],
    scales: impl Factor,
    format: Format,
    row: &mut [T::Bits],
) -> usize {
    let done = codes.len() / GROUP * GROUP;
    let pairs = codes[..done].as_chunks::<16>().0.iter().zip(row.as_chunks_mut::<16>().0);
    for (index, (&codes, target)) in pairs.enumerate() {
        let wide = _mm256_cvtepi8_epi16(cast(codes));
        let (halves, correction) = match format {
            Format::E5M2 => (_mm256_slli_epi16::<8>(wide), 1.0),
            Format::E4M3 => {
                let halves = _mm256_and_si256(_mm256_slli_epi16::<7>(wide), splat(0xbfff_bfff));
                let nan = _mm256_cmpeq_epi16(
                    _mm256_or_si256(halves, splat(0xc07f_c07f)),
                    splat(u32::MAX),
                );
                (_mm256_or_si256(halves, nan), 256.0)
            }
        };
        let [low, high]: [__m128i; 2] = cast(halves);
        let value = |half, first| times(times(_mm256_cvtph_ps(half), correction, 0), scales, first);
        store::<T>([value(low, 16 * index), value(high, 16 * index + LANES)], target);
    }
    done
}
