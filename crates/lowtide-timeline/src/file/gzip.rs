//! Files that were packed with gzip.

use std::io::{ErrorKind, Read};

use flate2::read::MultiGzDecoder;

use super::{HEAD, MAX_FILE, Malformed, sniff};

/// What `packed` holds, or the first byte too many of that.
pub(super) fn unpack(packed: &[u8]) -> Result<Vec<u8>, Malformed> {
    let (mut decoder, mut bytes) = (MultiGzDecoder::new(packed), Vec::new());
    let mut read = |most, bytes: &mut Vec<u8>| {
        (&mut decoder).take(most).read_to_end(bytes).map_err(|error| match error.kind() {
            ErrorKind::UnexpectedEof => Malformed::Cut,
            _ => Malformed::Damaged(error.to_string()),
        })
    };
    read(HEAD, &mut bytes)?;
    sniff(&bytes)?;
    read(MAX_FILE + 1 - HEAD, &mut bytes)?;
    Ok(bytes)
}
