//! Sizes and limits, as people type and read them.

use std::fmt;

use bytesize::ByteSize;
pub use lowtide_units::Bytes;

/// What a limit counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LimitKind {
    /// All tensor bytes on the device.
    Total,
    /// Growth above what was live when the block was entered.
    Extra,
}

impl fmt::Display for LimitKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            LimitKind::Total => "total",
            LimitKind::Extra => "extra",
        })
    }
}

/// How much a step may use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Limit {
    /// This many bytes.
    Bytes(u64),
    /// What the device has free, less a margin.
    Auto,
    /// As little as about three extra forwards allow.
    Min,
}

/// Text that is not a limit.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum LimitError {
    /// Not a number with a unit.
    #[error(
        "{0:?} is not a size\nhelp: write a number and a unit, as in \"4GiB\", \"3.83 GB\" or \
         \"500mb\"; or \"auto\" or \"min\""
    )]
    Unreadable(String),
    /// A comma may separate thousands or decimals.
    #[error("the comma in {0:?} is ambiguous\nhelp: write it like \"1500MB\" or \"1.5GB\"")]
    Comma(String),
    /// A number that is far too small to mean bytes.
    #[error(
        "{0} has no unit\nhelp: write {0}GiB if you mean gigabytes; a bare number counts bytes"
    )]
    NoUnit(String),
    /// A number that would suit mebibytes, as `nvidia-smi` prints them.
    #[error("{0} has no unit\nhelp: write {0}MiB if you mean megabytes, or {0}B for bytes")]
    NoUnitOnCommandLine(u64),
    /// Zero, negative or absurdly large.
    #[error("{0} is out of range\nhelp: a limit is at least 1 byte and at most 1 EiB")]
    OutOfRange(String),
}

impl Limit {
    /// Keeps sums of limits and sizes far from overflow.
    const LARGEST: u64 = 1 << 60;

    /// A number below this has probably lost its unit.
    pub(crate) const SMALL: u64 = 1000;

    /// Reads `"auto"`, `"min"` or a size. `GB` and `G` are decimal; `GiB` and `Gi` are binary.
    pub fn parse(text: &str) -> Result<Limit, LimitError> {
        let plain = text.trim().to_lowercase().replace('_', "");
        match plain.as_str() {
            "auto" => return Ok(Limit::Auto),
            "min" => return Ok(Limit::Min),
            _ if plain.contains(',') => return Err(LimitError::Comma(text.into())),
            _ => {}
        }
        if plain.parse::<f64>().is_ok_and(|it| (1.0..Self::SMALL as f64).contains(&it)) {
            return Err(LimitError::NoUnit(plain));
        }
        let size = plain.trim_start_matches('-');
        let size = size.strip_suffix("bytes").unwrap_or(size).trim_end();
        let bytes = parse_size(size).ok_or_else(|| LimitError::Unreadable(text.into()))?;
        if plain.starts_with('-') || !(1..=Self::LARGEST).contains(&bytes) {
            return Err(LimitError::OutOfRange(text.trim().into()));
        }
        Ok(Limit::Bytes(bytes))
    }

    /// Likewise for an option of a command, where no bare number below a million means bytes.
    pub fn parse_typed(text: &str) -> Result<Limit, LimitError> {
        match text.trim().parse() {
            Ok(number @ Self::SMALL..1_000_000) => Err(LimitError::NoUnitOnCommandLine(number)),
            _ => Limit::parse(text),
        }
    }
}

/// Rounds to the nearest byte, where `ByteSize` alone would make 4.1 GB one byte short.
fn parse_size(text: &str) -> Option<u64> {
    let number = text.trim_end_matches(char::is_alphabetic);
    let (number, unit) = (number.trim_end(), &text[number.len()..]);
    let factor = format!("1{unit}").parse::<ByteSize>().ok()?.0;
    if let Ok(whole) = number.parse::<u64>() {
        return Some(whole.saturating_mul(factor));
    }
    let number = number.parse::<f64>().ok().filter(|n| factor > 1 || n.fract() == 0.0)?;
    Some((number * factor as f64).round() as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_people_type_them() {
        for (text, bytes) in [
            ("4GiB", 4 << 30),
            ("4 GB", 4_000_000_000),
            ("3.83G", 3_830_000_000),
            ("4.1GB", 4_100_000_000),
            ("1.001kb", 1001),
            ("500mb", 500_000_000),
            (" 1.5 gib\n", 3 << 29),
            ("4\u{a0}Gi", 4 << 30),
            (".5KiB", 512),
            ("1_000", 1000),
            ("4e9", 4_000_000_000),
            ("4000000000.0", 4_000_000_000),
            ("12 bytes", 12),
        ] {
            assert_eq!(Limit::parse(text), Ok(Limit::Bytes(bytes)), "{text}");
        }
        assert_eq!(Limit::parse(" Auto"), Ok(Limit::Auto));
        assert_eq!(Limit::parse("MIN"), Ok(Limit::Min));
    }

    #[test]
    fn each_mistake_has_its_own_error() {
        for text in ["", "GiB", "four GB", "4 GiBs!", "1.2.3GB", "0.5", "nan", "inf", "60%"] {
            assert_eq!(Limit::parse(text), Err(LimitError::Unreadable(text.into())));
        }
        for text in ["0", "0GB", "-4GiB", "99999999999999999999999", "9000PiB"] {
            assert_eq!(Limit::parse(text), Err(LimitError::OutOfRange(text.into())));
        }
        for text in ["24", "7.5"] {
            assert_eq!(Limit::parse(text), Err(LimitError::NoUnit(text.into())));
        }
        assert_eq!(Limit::parse("1,500MB"), Err(LimitError::Comma("1,500MB".into())));
    }
}
