//! The opcodes of protocols 2 to 5 that make plain data, under `pickletools`' names.

use crate::file::Malformed;

pub const PROTO: u8 = 0x80;
pub const FRAME: u8 = 0x95;
pub const STOP: u8 = b'.';
pub const MARK: u8 = b'(';

pub const MEMOIZE: u8 = 0x94;
pub const BINPUT: u8 = b'q';
pub const LONG_BINPUT: u8 = b'r';
pub const BINGET: u8 = b'h';
pub const LONG_BINGET: u8 = b'j';

pub const EMPTY_LIST: u8 = b']';
pub const APPEND: u8 = b'a';
pub const APPENDS: u8 = b'e';
pub const EMPTY_DICT: u8 = b'}';
pub const SETITEM: u8 = b's';
pub const SETITEMS: u8 = b'u';
pub const EMPTY_TUPLE: u8 = b')';
pub const TUPLE: u8 = b't';
pub const TUPLE1: u8 = 0x85;
pub const TUPLE3: u8 = 0x87;

pub const NONE: u8 = b'N';
pub const NEWTRUE: u8 = 0x88;
pub const NEWFALSE: u8 = 0x89;
pub const BININT: u8 = b'J';
pub const BININT1: u8 = b'K';
pub const BININT2: u8 = b'M';
pub const LONG1: u8 = 0x8a;
pub const BINFLOAT: u8 = b'G';
pub const SHORT_BINUNICODE: u8 = 0x8c;
pub const BINUNICODE: u8 = b'X';
pub const BINUNICODE8: u8 = 0x8d;
pub const SHORT_BINBYTES: u8 = b'C';
pub const BINBYTES: u8 = b'B';
pub const BINBYTES8: u8 = 0x8e;

/// GLOBAL, STACK_GLOBAL, REDUCE, BUILD, INST, OBJ, NEWOBJ, NEWOBJ_EX, the EXTs and the PERSIDs.
pub const CODE: &[u8] = b"c\x93Rbio\x81\x92\x82\x83\x84PQ";
/// EMPTY_SET, FROZENSET, BYTEARRAY8 and LONG4: data, but in no snapshot.
pub const OTHER_DATA: &[u8] = b"\x8f\x91\x96\x8b";

/// The bytes ended too soon. Unlike `Malformed`, it costs nothing to pass around.
pub struct Cut;

impl From<Cut> for Malformed {
    fn from(_: Cut) -> Malformed {
        Malformed::Cut
    }
}

/// An opcode's argument and the bytes after it.
pub type Split<'a> = Result<(&'a [u8], &'a [u8]), Cut>;

#[inline]
pub fn split(bytes: &[u8], length: usize) -> Split<'_> {
    bytes.split_at_checked(length).ok_or(Cut)
}

#[inline]
pub fn little_endian(digits: &[u8]) -> u64 {
    digits.iter().rfold(0, |number, &digit| number << 8 | u64::from(digit))
}

/// Reads a length or an index of `width` bytes, and returns the bytes after it.
#[inline(always)]
pub fn split_number(bytes: &[u8], width: usize) -> Result<(usize, &[u8]), Cut> {
    let (digits, rest) = split(bytes, width)?;
    Ok((little_endian(digits).try_into().unwrap_or(usize::MAX), rest))
}

/// Splits off the argument of a scalar's opcode. None for any other opcode.
#[inline(always)]
pub fn split_scalar(code: u8, bytes: &[u8]) -> Option<Split<'_>> {
    let counted = |width| split_number(bytes, width).and_then(|(n, rest)| split(rest, n));
    Some(match code {
        NONE | NEWTRUE | NEWFALSE => split(bytes, 0),
        BININT1 => split(bytes, 1),
        BININT2 => split(bytes, 2),
        BININT => split(bytes, 4),
        BINFLOAT => split(bytes, 8),
        LONG1 | SHORT_BINUNICODE | SHORT_BINBYTES => counted(1),
        BINUNICODE | BINBYTES => counted(4),
        BINUNICODE8 | BINBYTES8 => counted(8),
        _ => return None,
    })
}
