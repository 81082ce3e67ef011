//! A reader for pickles of plain data. It imports nothing and calls nothing.
//!
//! A value is four bytes: a scalar is the offset of its opcode in the file, and a container is an
//! index. So a shared reference stays shared, and strings are never copied.

mod machine;
mod opcode;

use crate::file::Malformed;

/// A scalar or a container of one [`Pickle`]. Equal values are the same object.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Value(u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Shape {
    List,
    Dict,
    Tuple,
}

impl Value {
    const CONTAINER: u32 = 1 << 31;
    const SHAPE_SHIFT: u32 = 29;
    const MAX_CONTAINERS: usize = 1 << Self::SHAPE_SHIFT;

    fn container(shape: Shape, index: usize) -> Value {
        Value(Self::CONTAINER | (shape as u32) << Self::SHAPE_SHIFT | index as u32)
    }

    fn index(self) -> Option<usize> {
        (self.0 & Self::CONTAINER != 0).then_some(self.0 as usize % Self::MAX_CONTAINERS)
    }

    fn is(self, shape: Shape) -> bool {
        self.0 >> Self::SHAPE_SHIFT == Value::container(shape, 0).0 >> Self::SHAPE_SHIFT
    }
}

/// Where a container's items lie. A dict's are its keys and values in turn.
#[derive(Clone, Copy, Debug, Default)]
struct Span {
    start: u32,
    len: u32,
}

/// All the values of one file.
pub(crate) struct Pickle<'a> {
    bytes: &'a [u8],
    spans: Vec<Span>,
    items: Vec<Value>,
}

impl<'a> Pickle<'a> {
    /// Snapshots' dicts have about a dozen keys. Looking no further keeps hostile files linear.
    const MAX_KEYS: usize = 64;
    /// Longer strings are cut, for the same reason.
    const MAX_TEXT: usize = 1000;

    /// The values, and the outermost one. `bytes` is shorter than 2 GiB.
    pub fn read(bytes: &'a [u8]) -> Result<(Pickle<'a>, Value), Malformed> {
        machine::run(bytes)
    }

    /// The error for a sound pickle that is no snapshot.
    pub fn foreign() -> Malformed {
        Malformed::Foreign("a pickle of other data (such as model weights)".into())
    }

    /// The items of a list or a tuple.
    pub fn list(&self, value: Value) -> Option<&[Value]> {
        if value.is(Shape::Dict) { None } else { self.items(value) }
    }

    /// The entries of a dict that have strings for keys.
    pub fn entries(&self, value: Value) -> Option<impl Iterator<Item = (&'a [u8], Value)>> {
        let items = self.items(value).filter(|_| value.is(Shape::Dict))?;
        let pairs = items.chunks_exact(2).take(Self::MAX_KEYS);
        Some(pairs.filter_map(|pair| Some((self.bytes(pair[0])?, pair[1]))))
    }

    /// One entry of a dict.
    pub fn get(&self, dict: Value, key: &str) -> Option<Value> {
        self.entries(dict)?.find(|&(name, _)| name == key.as_bytes()).map(|(_, value)| value)
    }

    /// The bytes of a string.
    #[inline]
    pub fn bytes(&self, value: Value) -> Option<&'a [u8]> {
        let (code, argument) = self.scalar(value)?;
        let text =
            matches!(code, opcode::SHORT_BINUNICODE | opcode::BINUNICODE | opcode::BINUNICODE8);
        text.then_some(&argument[..argument.len().min(Self::MAX_TEXT)])
    }

    pub fn text(&self, value: Value) -> Option<std::borrow::Cow<'a, str>> {
        self.bytes(value).map(String::from_utf8_lossy)
    }

    /// An integer of up to 120 bits, or a truth value.
    #[inline]
    pub fn integer(&self, value: Value) -> Option<i128> {
        let (code, digits) = self.scalar(value)?;
        let signed = match code {
            opcode::NEWTRUE | opcode::NEWFALSE => return Some((code == opcode::NEWTRUE).into()),
            opcode::BININT1 | opcode::BININT2 => false,
            opcode::BININT | opcode::LONG1 if digits.len() < 16 => true,
            _ => return None,
        };
        let negative = signed && digits.last().is_some_and(|&top| top >= 0x80);
        if !negative && digits.len() <= 8 {
            return Some(opcode::little_endian(digits).into());
        }
        Some(digits.iter().rfold(-i128::from(negative), |n, &digit| n << 8 | i128::from(digit)))
    }

    /// An integer that is not negative.
    pub fn unsigned(&self, value: Value) -> Option<u64> {
        self.integer(value)?.try_into().ok()
    }

    pub fn float(&self, value: Value) -> Option<f64> {
        let (_, digits) = self.scalar(value).filter(|&(code, _)| code == opcode::BINFLOAT)?;
        Some(f64::from_be_bytes(digits.try_into().ok()?))
    }

    fn items(&self, value: Value) -> Option<&[Value]> {
        let Span { start, len } = self.spans[value.index()?];
        Some(&self.items[start as usize..][..len as usize])
    }

    #[inline]
    fn scalar(&self, value: Value) -> Option<(u8, &'a [u8])> {
        let (&code, rest) = self.bytes.get(value.0 as usize..)?.split_first()?;
        Some((code, opcode::split_scalar(code, rest)?.ok()?.0))
    }
}
