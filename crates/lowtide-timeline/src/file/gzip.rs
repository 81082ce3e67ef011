//! Files that were packed with gzip.

use std::io::{self, ErrorKind, Read};

use flate2::read::MultiGzDecoder;

use super::{HEAD, MAX_FILE, Malformed, sniff};

/// Deflate packs no tighter than this.
const BEST_RATIO: u64 = 1032;

/// What `packed` holds.
pub(super) fn unpack(packed: &[u8]) -> Result<Vec<u8>, Malformed> {
    let first = |most| MultiGzDecoder::new(packed).take(most);
    let mut bytes = Vec::new();
    first(HEAD).read_to_end(&mut bytes).map_err(diagnose)?;
    sniff(&bytes)?;
    bytes.clear();
    // The size in the trailer wraps at 4 GiB, and is noise in a cut file. Counting takes no memory.
    if packed.len() as u64 * BEST_RATIO > MAX_FILE {
        match io::copy(&mut first(MAX_FILE + 1), &mut io::sink()).map_err(diagnose)? {
            length @ ..=MAX_FILE => bytes.reserve(length as usize),
            _ => return Err(Malformed::TooLarge),
        }
    }
    first(MAX_FILE + 1).read_to_end(&mut bytes).map_err(diagnose)?;
    Ok(bytes)
}

fn diagnose(error: io::Error) -> Malformed {
    match error.kind() {
        ErrorKind::UnexpectedEof => Malformed::Cut,
        _ => Malformed::Damaged(error.to_string()),
    }
}
