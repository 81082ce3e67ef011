//! The vector codec against the scalar reference. `tests/test_fp8_codec.py` holds it to PyTorch.

use lowtide_codec::fp8::{
    Bf16, Element, F16, Format, Matrix, Rounding, Scaling, ShapeError, Threads, dequantize,
    quantize, reference,
};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

const FORMATS: [Format; 2] = [Format::E4M3, Format::E5M2];
const SCALINGS: [Scaling; 3] = [Scaling::Tensor, Scaling::Rows, Scaling::Columns];

fn is_same(first: f32, second: f32) -> bool {
    first.to_bits() == second.to_bits() || (first.is_nan() && second.is_nan())
}

/// The codes, the scales, and the values that they stand for.
fn round_trip<T: Element>(
    data: &[T::Bits],
    shape: [usize; 2],
    pitch: usize,
    rounding: Rounding<'_>,
    threads: usize,
) -> (Vec<u8>, Vec<f32>, Vec<f32>) {
    let (Rounding { format, scaling, .. }, threads) =
        (rounding, Threads { count: threads, team: None });
    let mut codes = vec![0; shape[0] * shape[1]];
    let mut scales = vec![0.0; scaling.count(shape[0], shape[1])];
    let source = Matrix::new(data, shape, pitch).unwrap();
    quantize::<T>(source, rounding, threads, &mut codes, &mut scales).unwrap();
    let mut values = vec![0.0; codes.len()];
    let matrix = Matrix::new(&codes, shape, shape[1]).unwrap();
    dequantize::<f32>(matrix, format, scaling, &scales, threads, &mut values).unwrap();
    (codes, scales, values)
}

fn plain(format: Format, scaling: Scaling) -> Rounding<'static> {
    Rounding { format, scaling, weights: None }
}

#[test]
fn every_code_and_every_half_precision_value_agrees_with_the_reference() {
    for format in FORMATS {
        for code in 0..=u8::MAX {
            assert!(is_same(format.decode(code), reference::decode(format, code)), "{code}");
        }
        for value in (0..=u16::MAX).flat_map(|bits| [Bf16::widen(bits), F16::widen(bits)]) {
            assert_eq!(format.encode(value), reference::encode(format, value), "{value}");
        }
    }
}

#[test]
fn each_upper_bound_is_the_last_value_of_its_code() {
    for format in FORMATS {
        for (code, bound) in (0..).zip(format.upper_bounds()) {
            for encode in [Format::encode, reference::encode] {
                assert_eq!([bound, bound.next_up()].map(|it| encode(format, it)), [code, code + 1]);
            }
        }
    }
}

#[derive(Debug)]
struct Case {
    shape: [usize; 2],
    pitch: usize,
    format: Format,
    scaling: Scaling,
    /// Both are repeated to the length needed, so that they shrink apart from the shape.
    data: Vec<f32>,
    weights: Option<Vec<f32>>,
}

prop_compose! {
    fn cases()(
        rows in 1..6_usize,
        columns in 1..150_usize,
        pitch in 0..200_usize,
        format in select(&FORMATS),
        scaling in select(&SCALINGS),
        exponent in -20..12,
        data in vec(-0.5..0.5_f32, 1..1200),
        weights in prop::option::of(vec(-0.5..0.5_f32, 1..200)),
    ) -> Case {
        let cubed = |values: Vec<f32>, size: f32| values.iter().map(|it| it.powi(3) * size).collect();
        let data = cubed(data, 2_f32.powi(exponent));
        let weights = weights.filter(|_| scaling != Scaling::Tensor).map(|it| cubed(it, 3.0));
        Case { shape: [rows, columns], pitch, format, scaling, data, weights }
    }
}

fn check<T: Element>(case: &Case) {
    let Case { shape: [rows, columns], pitch, format, scaling, .. } = *case;
    let repeat = |values: &[f32], count| Vec::from_iter(values.iter().copied().cycle().take(count));
    let data = repeat(&case.data, rows * pitch + columns);
    let data: Vec<_> = data.into_iter().map(T::narrow).collect();
    let n_weights = scaling.transposed().count(rows, columns);
    let weights = case.weights.as_ref().map(|weights| repeat(weights, n_weights));
    let rounding = Rounding { format, scaling, weights: weights.as_deref() };

    let compact = (0..rows).flat_map(|row| &data[row * pitch..][..columns]);
    let compact: Vec<_> = compact.map(|&bits| T::widen(bits)).collect();
    let (codes, scales, values) = round_trip::<T>(&data, [rows, columns], pitch, rounding, 1);
    assert_eq!((codes.clone(), scales.clone()), reference::quantize(&compact, columns, rounding));
    for (index, (code, value)) in codes.into_iter().zip(values).enumerate() {
        let scale = scales[scaling.count(index / columns + 1, index % columns + 1) - 1];
        assert_eq!(value, reference::decode(format, code) * scale);
    }
}

proptest! {
    #[test]
    fn matrices_of_any_shape_and_pitch_agree_with_the_reference(case in cases()) {
        check::<f32>(&case);
        check::<Bf16>(&case);
        check::<F16>(&case);
    }
}

#[test]
fn threads_change_nothing() {
    let (rows, columns) = (773, 4099);
    let mut random = fastrand::Rng::with_seed(0);
    let data: Vec<_> = (0..rows + columns).map(|index| random.f32() * index as f32).collect();
    for scaling in SCALINGS {
        let run = |threads| {
            round_trip::<f32>(&data, [rows, columns], 1, plain(Format::E4M3, scaling), threads)
        };
        assert!(run(1) == run(3), "{scaling:?}");
    }
}

#[test]
fn what_is_not_finite_spoils_all_that_shares_its_scale_and_nothing_else() {
    for (format, bad) in FORMATS.into_iter().flat_map(|format| {
        [f32::NAN, -f32::NAN, f32::INFINITY, f32::NEG_INFINITY].map(|bad| (format, bad))
    }) {
        let mut data = [1.0; 2 * 70];
        data[3] = bad;
        for (scaling, spoiled) in SCALINGS.into_iter().zip([140, 70, 2]) {
            let (.., values) = round_trip::<f32>(&data, [2, 70], 70, plain(format, scaling), 1);
            assert!(values[3].is_nan());
            assert_eq!(values.iter().filter(|value| value.is_nan()).count(), spoiled);
        }
    }
}

#[test]
fn zeros_and_extreme_magnitudes_come_back() {
    for format in FORMATS {
        for value in [0.0, -0.0, 2_f32.powi(-126) / 8.0, 1e-30, -1e30, 3e38] {
            let (.., values) =
                round_trip::<f32>(&[value], [1, 1], 1, plain(format, Scaling::Tensor), 1);
            assert!((values[0] - value).abs() <= value.abs() * 1e-6, "{value}: {values:?}");
            assert_eq!(values[0].is_sign_negative(), value.is_sign_negative());
        }
    }
}

#[test]
fn empty_matrices_pass_and_wrong_sizes_are_refused() {
    for (shape, scaling) in [[0, 5], [5, 0]].into_iter().flat_map(|it| SCALINGS.map(|s| (it, s))) {
        let (_, scales, _) = round_trip::<f32>(&[], shape, 7, plain(Format::E4M3, scaling), 1);
        assert!(scales.iter().all(|scale| scale.is_normal()));
    }
    assert_eq!(Matrix::new(&[0.0; 5], [2, 3], 3).err(), Some(ShapeError("elements")));
    let source = Matrix::new(&[0.0; 6], [2, 3], 3).unwrap();
    let refused = quantize::<f32>(
        source,
        plain(Format::E4M3, Scaling::Rows),
        Threads { count: 1, team: None },
        &mut [0; 6],
        &mut [],
    );
    assert_eq!(refused, Err(ShapeError("scales")));
}
