//! An allocator's refusal: its figures, and where in the program it came.

use std::fmt;

use crate::failure::OpSite;
use crate::size::Bytes;

/// What an allocator's out-of-memory error says. It is the one witness that every device has.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Refusal {
    /// The size asked for.
    pub requested: Option<Bytes>,
    /// What tensors held.
    pub allocated: Option<Bytes>,
    /// Reserved, but in pieces that could not serve the request.
    pub fragmented: Bytes,
    /// What the allocator could still have had from the device.
    pub free: Bytes,
    /// Held outside the allocator: by other processes, and by this one's context.
    pub outside: Bytes,
    /// The user's own line, and then the line of the library that it had called.
    pub lines: Vec<String>,
    /// The autograd node that was running.
    pub node: Option<String>,
}

impl Refusal {
    /// Reads the message of CUDA's, ROCm's, MPS's or the CPU's allocator. What it lacks is left out.
    pub fn parse(message: &str) -> Refusal {
        let after = |words: &str| {
            let mut words = message.split_once(words)?.1.split_whitespace();
            size(words.next()?, words.next()?)
        };
        let before = |words: &str| {
            let mut words = message.split_once(words)?.0.split_whitespace().rev();
            words.next().zip(words.next()).and_then(|(unit, number)| size(number, unit))
        };
        let allocated = before("is allocated by PyTorch").or_else(|| after("MPS allocated:"));
        let fragmented = before("is reserved by PyTorch").unwrap_or_default();
        let reserved = allocated.unwrap_or_default() + fragmented;
        let (free, outside) = match (after("total capacity of"), before("is free")) {
            (Some(capacity), Some(free)) => {
                let allowed = before("allowed;").map_or(free, |it| it.above(reserved));
                (free.min(allowed), capacity.above(free + reserved))
            }
            _ => {
                let outside = after("other allocations:").unwrap_or_default();
                (after("max allowed:").unwrap_or_default().above(reserved + outside), outside)
            }
        };
        let requested = after("ried to allocate");
        Refusal { requested, allocated, fragmented, free, outside, ..Refusal::default() }
    }
}

fn size(number: &str, unit: &str) -> Option<Bytes> {
    let shift = match unit.trim_end_matches(|it: char| !it.is_alphabetic()) {
        "bytes" => 0,
        "KiB" | "KB" => 10,
        "MiB" | "MB" => 20,
        "GiB" | "GB" => 30,
        _ => return None,
    };
    // So that sums of these cannot overflow.
    let bytes = (number.parse::<f64>().ok()? * (1_u64 << shift) as f64).min((1_u64 << 56) as f64);
    Some(Bytes(bytes as u64))
}

/// A library's line, without the folder that it is installed in.
pub(crate) fn short(line: &str) -> &str {
    let rest = line.rsplit_once("-packages").map(|it| it.1);
    rest.and_then(|it| it.strip_prefix(['/', '\\'])).unwrap_or(line)
}

/// Shows where a refusal came, on lines that it begins itself.
pub(crate) struct Place<'a> {
    pub refusal: &'a Refusal,
    pub is_in_backward: bool,
    /// The running op or, in backward, the one that made the running node.
    pub site: Option<&'a OpSite>,
}

impl fmt::Display for Place<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (word, line) in ["at", "through"].iter().zip(&self.refusal.lines) {
            write!(f, "\n  {word} {}", short(line))?;
        }
        match (self.is_in_backward, &self.refusal.node, self.site) {
            (false, _, Some(OpSite { op, module, .. })) => {
                write!(f, "\n  in {op}")?;
                module.iter().try_for_each(|module| write!(f, " in {module}"))
            }
            (true, Some(node), Some(site)) => write!(f, "\n  in {node}, the backward of {site}"),
            (true, Some(node), None) => write!(f, "\n  in {node}"),
            (true, None, Some(site)) => write!(f, "\n  in or just after the backward of {site}"),
            _ => Ok(()),
        }
    }
}
