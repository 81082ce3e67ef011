//! What `torch.profiler` exports: a trace with memory events, or a memory timeline.

mod categories;
mod spans;
mod trace;

use std::collections::BTreeSet;

use serde::Deserialize;

use crate::file::Malformed;
use crate::file::rows::{Rows, is_too_long};
use crate::timeline::Timeline;
use crate::trace::BlockId;

#[derive(Deserialize)]
struct Export<'a> {
    #[serde(rename = "traceEvents", borrow)]
    events: Rows<trace::Record<'a>>,
}

/// Whether a JSON object is a trace. The key may come after any amount of metadata.
pub(crate) fn is_trace(text: &[u8]) -> bool {
    let key = b"\"traceEvents\"";
    text.windows(key.len()).any(|window| window == key)
}

/// Reads a trace, or any JSON list.
pub(crate) fn read(text: &[u8]) -> Result<Timeline, Malformed> {
    // With `with_stack=True`, PyTorch can write stray bytes into the names of functions.
    let text = &*String::from_utf8_lossy(text);
    let mut marks = text.bytes().filter(|byte| !byte.is_ascii_whitespace());
    match (marks.next(), marks.next()) {
        (Some(b'{'), _) => trace::read(parse::<Export>(text, true)?.events.0),
        (_, Some(b'{')) => trace::read(parse::<Rows<_>>(text, false)?.0),
        _ => match parse(text, false) {
            Ok(Rows(changes)) => categories::from_changes(&changes),
            Err(Malformed::Foreign(_)) => {
                let (Rows(times), Rows(levels)) = parse(text, false)?;
                categories::from_levels(&times, &levels)
            }
            Err(cause) => Err(cause),
        },
    }
}

/// Takes out the block that most likely made a total fall by `bytes`: the smallest that covers
/// them, or else the largest.
fn take_likeliest(blocks: &mut BTreeSet<(u64, BlockId)>, bytes: u64) -> Option<BlockId> {
    let found = *blocks.range((bytes, BlockId(0))..).next().or(blocks.last())?;
    blocks.remove(&found);
    Some(found.1)
}

/// `is_known`: the file has shown itself to be an export, so a misfit is damage.
fn parse<'a, T: Deserialize<'a>>(text: &'a str, is_known: bool) -> Result<T, Malformed> {
    serde_json::from_str(text).map_err(|error| match error {
        _ if error.is_eof() => Malformed::Cut,
        _ if is_too_long(&error) => Malformed::TooLong,
        _ if is_known => Malformed::Damaged(error.to_string().chars().take(200).collect()),
        _ => Malformed::other_json(),
    })
}
