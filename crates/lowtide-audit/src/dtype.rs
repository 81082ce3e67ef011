//! Element types: their precision, and how to read and write them as `f64`.

use half::{bf16, f16};
use multiversion::multiversion;

/// The element types that an audit can read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Dtype {
    Bool,
    U8,
    I8,
    I16,
    I32,
    I64,
    F16,
    Bf16,
    F32,
    F64,
    Complex64,
    Complex128,
}

impl Dtype {
    /// Every type, with its name in PyTorch.
    pub const ALL: [(Dtype, &str); 12] = [
        (Dtype::Bool, "bool"),
        (Dtype::U8, "uint8"),
        (Dtype::I8, "int8"),
        (Dtype::I16, "int16"),
        (Dtype::I32, "int32"),
        (Dtype::I64, "int64"),
        (Dtype::F16, "float16"),
        (Dtype::Bf16, "bfloat16"),
        (Dtype::F32, "float32"),
        (Dtype::F64, "float64"),
        (Dtype::Complex64, "complex64"),
        (Dtype::Complex128, "complex128"),
    ];

    /// As in `float32`.
    pub fn name(self) -> &'static str {
        Dtype::ALL[self as usize].1
    }

    /// The type of one component: complex numbers are read as pairs.
    pub fn part(self) -> Dtype {
        match self {
            Dtype::Complex64 => Dtype::F32,
            Dtype::Complex128 => Dtype::F64,
            real => real,
        }
    }

    /// The bytes in one element.
    pub fn width(self) -> usize {
        match self {
            Dtype::Bool | Dtype::U8 | Dtype::I8 => 1,
            Dtype::I16 | Dtype::F16 | Dtype::Bf16 => 2,
            Dtype::I32 | Dtype::F32 => 4,
            Dtype::I64 | Dtype::F64 | Dtype::Complex64 => 8,
            Dtype::Complex128 => 16,
        }
    }

    /// The gap between 1 and the next number; 0 for types that do not round.
    pub fn epsilon(self) -> f64 {
        match self.part() {
            Dtype::F16 => f16::EPSILON.into(),
            Dtype::Bf16 => bf16::EPSILON.into(),
            Dtype::F32 => f32::EPSILON.into(),
            Dtype::F64 => f64::EPSILON,
            _ => 0.0,
        }
    }

    /// Whether it is real or complex floating point.
    pub fn rounds(self) -> bool {
        self.epsilon() > 0.0
    }

    /// Whether it is one of the 16-bit floating-point types.
    pub fn is_half(self) -> bool {
        matches!(self, Dtype::F16 | Dtype::Bf16)
    }

    /// The type in which the reference computes.
    pub fn widened(self) -> Dtype {
        match self {
            Dtype::F16 | Dtype::Bf16 | Dtype::F32 => Dtype::F64,
            Dtype::Complex64 => Dtype::Complex128,
            other => other,
        }
    }

    /// The less precise of two types.
    pub fn coarser(self, other: Dtype) -> Dtype {
        if other.epsilon() > self.epsilon() { other } else { self }
    }

    pub(crate) fn largest(self) -> f64 {
        match self.part() {
            Dtype::F16 => f16::MAX.into(),
            Dtype::Bf16 => bf16::MAX.into(),
            Dtype::F32 => f32::MAX.into(),
            _ => f64::MAX,
        }
    }

    /// Errors below this may come from an intermediate result that underflowed.
    pub(crate) fn underflow(self) -> f64 {
        match self.part() {
            Dtype::F16 => f16::MIN_POSITIVE.into(),
            Dtype::Bf16 | Dtype::F32 => f64::from(f32::MIN_POSITIVE).sqrt(),
            Dtype::F64 => f64::MIN_POSITIVE.sqrt(),
            _ => 0.0,
        }
    }

    pub(crate) fn round(self, value: f64) -> f64 {
        match self.part() {
            Dtype::F16 => f16::from_f64(value).into(),
            Dtype::Bf16 => bf16::from_f64(value).into(),
            Dtype::F32 => (value as f32).into(),
            _ => value,
        }
    }
}

#[inline(always)]
fn gather<const N: usize>(
    bytes: &[u8],
    (start, stride): (usize, usize),
    out: &mut [f64],
    read: impl Fn([u8; N]) -> f64,
) {
    let items = &bytes.as_chunks::<N>().0[start..];
    if stride == 1 {
        out.iter_mut().zip(items).for_each(|(out, item)| *out = read(*item));
    } else {
        out.iter_mut().enumerate().for_each(|(index, out)| *out = read(items[index * stride]));
    }
}

#[inline(always)]
fn scatter<const N: usize>(
    bytes: &mut [u8],
    (start, stride): (usize, usize),
    values: &[f64],
    write: impl Fn(f64) -> [u8; N],
) {
    let items = &mut bytes.as_chunks_mut::<N>().0[start..];
    if stride == 1 {
        items.iter_mut().zip(values).for_each(|(item, value)| *item = write(*value));
    } else {
        values.iter().enumerate().for_each(|(index, value)| items[index * stride] = write(*value));
    }
}

/// Fills `out` from the components at `run`, a start and a stride.
#[multiversion(targets("x86_64+avx2"))]
pub(crate) fn load(dtype: Dtype, bytes: &[u8], run: (usize, usize), out: &mut [f64]) {
    match dtype {
        Dtype::Bool | Dtype::U8 => gather(bytes, run, out, |[byte]| byte.into()),
        Dtype::I8 => gather(bytes, run, out, |it| i8::from_ne_bytes(it).into()),
        Dtype::I16 => gather(bytes, run, out, |it| i16::from_ne_bytes(it).into()),
        Dtype::I32 => gather(bytes, run, out, |it| i32::from_ne_bytes(it).into()),
        Dtype::I64 => gather(bytes, run, out, |it| i64::from_ne_bytes(it) as f64),
        Dtype::F16 => gather(bytes, run, out, |it| f16::from_ne_bytes(it).into()),
        Dtype::Bf16 => gather(bytes, run, out, |it| {
            f32::from_bits(u32::from(u16::from_ne_bytes(it)) << 16).into()
        }),
        Dtype::F32 | Dtype::Complex64 => {
            gather(bytes, run, out, |it| f32::from_ne_bytes(it).into())
        }
        Dtype::F64 | Dtype::Complex128 => gather(bytes, run, out, f64::from_ne_bytes),
    }
}

/// The inverse of [`load`]. It rounds to nearest.
#[multiversion(targets("x86_64+avx2"))]
pub(crate) fn store(dtype: Dtype, bytes: &mut [u8], run: (usize, usize), values: &[f64]) {
    match dtype {
        Dtype::Bool | Dtype::U8 => scatter(bytes, run, values, |it| [it as u8]),
        Dtype::I8 => scatter(bytes, run, values, |it| (it as i8).to_ne_bytes()),
        Dtype::I16 => scatter(bytes, run, values, |it| (it as i16).to_ne_bytes()),
        Dtype::I32 => scatter(bytes, run, values, |it| (it as i32).to_ne_bytes()),
        Dtype::I64 => scatter(bytes, run, values, |it| (it as i64).to_ne_bytes()),
        Dtype::F16 => scatter(bytes, run, values, |it| f16::from_f64(it).to_ne_bytes()),
        Dtype::Bf16 => scatter(bytes, run, values, |it| bf16::from_f64(it).to_ne_bytes()),
        Dtype::F32 | Dtype::Complex64 => {
            scatter(bytes, run, values, |it| (it as f32).to_ne_bytes())
        }
        Dtype::F64 | Dtype::Complex128 => scatter(bytes, run, values, f64::to_ne_bytes),
    }
}
