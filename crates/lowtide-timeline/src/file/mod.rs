//! Reading and writing files.

mod atomic;
mod check;
mod format;
mod gzip;
mod malformed;
pub(crate) mod rows;

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

pub use atomic::{SaveError, create_atomically, write_atomically};
pub use malformed::Malformed;

use crate::profiler;
use crate::timeline::Timeline;

/// The largest file that is read. The pickle reader keeps offsets in 31 bits.
pub(crate) const MAX_FILE: u64 = (1 << 31) - 1;
/// The most events, and the most blocks, in one file.
pub(crate) const MAX_EVENTS: usize = 20_000_000;
/// The largest block or segment. With the limits below, no sum overflows.
pub(crate) const MAX_SIZE: u64 = 1 << 50;
/// The most that may be live or reserved at once.
pub(crate) const MAX_TOTAL: u64 = 1 << 52;
/// The highest address.
pub(crate) const MAX_ADDRESS: u64 = 1 << 62;

/// Enough of a file to tell its kind.
const HEAD: u64 = 4096;
const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";

/// A file that gave no timeline.
#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    /// It could not be opened or read.
    #[error("cannot read {}: {source}", path.display())]
    Unreadable {
        /// As it was given.
        path: PathBuf,
        /// The system's reason.
        source: io::Error,
    },
    /// Its contents are wrong.
    #[error("cannot read {}: {cause}", path.display())]
    Malformed {
        /// As it was given.
        path: PathBuf,
        /// What is wrong.
        cause: Malformed,
    },
}

enum Format {
    Object,
    List,
    Pickle,
    Gzip,
}

/// Reads one of our files, a memory snapshot or an export of `torch.profiler`, whatever its name.
pub fn load(path: &Path) -> Result<Timeline, LoadError> {
    let unreadable = |source| LoadError::Unreadable { path: path.into(), source };
    let malformed = |cause| LoadError::Malformed { path: path.into(), cause };
    let mut file = File::open(path).map_err(unreadable)?;
    let mut bytes = Vec::new();
    (&mut file).take(HEAD).read_to_end(&mut bytes).map_err(unreadable)?;
    // Model weights can be huge, so they are turned away unread.
    sniff(&bytes).map_err(malformed)?;
    let length = file.metadata().map_err(unreadable)?.len();
    if length > MAX_FILE {
        return Err(malformed(Malformed::TooLarge));
    }
    bytes.reserve(length as usize);
    file.take(MAX_FILE).read_to_end(&mut bytes).map_err(unreadable)?;
    from_bytes(&bytes).map_err(malformed)
}

/// Like [`load`], for a file's contents.
pub fn from_bytes(bytes: &[u8]) -> Result<Timeline, Malformed> {
    match sniff(bytes)? {
        Format::Gzip => read(&gzip::unpack(bytes)?),
        _ => read(bytes),
    }
}

fn read(bytes: &[u8]) -> Result<Timeline, Malformed> {
    if bytes.len() as u64 > MAX_FILE {
        return Err(Malformed::TooLarge);
    }
    let text = bytes.strip_prefix(BYTE_ORDER_MARK).unwrap_or(bytes);
    let timeline = match sniff(bytes)? {
        Format::Object if format::has_our_head(text) || !profiler::is_trace(text) => {
            format::read(text)?
        }
        Format::Object | Format::List => profiler::read(text)?,
        Format::Gzip => return Err(Malformed::Compressed),
        Format::Pickle => crate::snapshot::read(bytes)?,
    };
    timeline.traces.iter().try_for_each(check::check)?;
    Ok(timeline)
}

/// The contents of our file for `timeline`.
pub fn to_bytes(timeline: &Timeline) -> Vec<u8> {
    format::write(timeline)
}

fn sniff(head: &[u8]) -> Result<Format, Malformed> {
    let text = head.strip_prefix(BYTE_ORDER_MARK).unwrap_or(head).trim_ascii_start();
    let foreign = match head {
        _ if text.is_empty() => return Err(Malformed::Empty),
        // The length of a safetensors header can begin with any byte, so this goes first.
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => "a safetensors file of model weights",
        [0x80] | [0x80, 2..=5, ..] => return Ok(Format::Pickle),
        _ if text.starts_with(b"{") => return Ok(Format::Object),
        _ if text.starts_with(b"[") => return Ok(Format::List),
        [0x1f, 0x8b, ..] => return Ok(Format::Gzip),
        [b'P', b'K', 3, 4, ..] => "a zip archive, such as the model weights that torch.save writes",
        [b'G', b'G', b'U', b'F', ..] => "a GGUF file of model weights",
        [0x93, b'N', b'U', b'M', b'P', b'Y', ..] => "a NumPy array",
        [b'B', b'Z', b'h', ..]
        | [0x28, 0xb5, 0x2f, 0xfd, ..]
        | [0xfd, b'7', b'z', b'X', b'Z', ..] => {
            return Err(Malformed::Compressed);
        }
        [b'(', b'd', b'p', ..] | [b'}', b'q', ..] => "a pickle of protocol 0 or 1",
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => "text in UTF-16",
        _ if text.starts_with(b"version https://git-lfs") => "a Git LFS pointer to another file",
        _ if text.starts_with(b"<") => "a web page or a picture",
        _ => "of an unknown kind",
    };
    Err(Malformed::Foreign(foreign.into()))
}
