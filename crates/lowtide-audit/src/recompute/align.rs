//! Pairs the events of two runs.

use std::time::{Duration, Instant};

use similar::{Algorithm, DiffTag, capture_diff_slices_deadline};

use super::{Action, Event, Stream};

const PATIENCE: Duration = Duration::from_secs(2);

/// A stretch of two aligned runs.
pub enum Piece<'a> {
    /// The same op from the same line.
    Pair(&'a Event, &'a Event),
    /// What only the first run did here, and what only the second did.
    Apart(Vec<&'a Event>, Vec<&'a Event>),
}

/// Weight casts are left out, because autocast's cache decides which run has them.
fn kept(stream: &Stream) -> Vec<&Event> {
    stream.events.iter().filter(|event| event.action != Action::CastWeight).collect()
}

fn keys<'a>(entries: [&str; 2], events: &[&'a Event]) -> Vec<(&'a str, &'a str)> {
    // Library code has the line of its caller, which is `backward()` the second time.
    let key = |event: &&'a Event| match event.site.location.as_str() {
        line if entries.contains(&line) => (event.site.op.as_str(), ""),
        line => (event.site.op.as_str(), line),
    };
    events.iter().map(key).collect()
}

pub fn align<'a>(first: &'a Stream, second: &'a Stream) -> Vec<Piece<'a>> {
    let (old, new) = (kept(first), kept(second));
    let entries = [first, second].map(|run| run.entry.location.as_str());
    let (old_keys, new_keys) = (keys(entries, &old), keys(entries, &new));
    // A replay that stops early must be matched with the beginning, not with a later repeat.
    let common = old_keys.iter().zip(&new_keys).take_while(|(a, b)| a == b).count();
    let mut pieces: Vec<_> = (0..common).map(|at| Piece::Pair(old[at], new[at])).collect();
    let (old, new, deadline) = (&old[common..], &new[common..], Instant::now() + PATIENCE);
    let (old_keys, new_keys) = (&old_keys[common..], &new_keys[common..]);
    for edit in capture_diff_slices_deadline(Algorithm::Myers, old_keys, new_keys, Some(deadline)) {
        let (tag, from, to) = edit.as_tag_tuple();
        if tag == DiffTag::Equal {
            pieces.extend(from.zip(to).map(|(a, b)| Piece::Pair(old[a], new[b])));
        } else {
            pieces.push(Piece::Apart(old[from].to_vec(), new[to].to_vec()));
        }
    }
    pieces
}
