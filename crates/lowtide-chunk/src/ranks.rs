//! Keeps the ranks of a sharded model in step. They exchange a few numbers, and take the maximum.

/// Some rank would gather weights for a chunk that another does not have.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "the ranks have different numbers of chunks{0}, and under FSDP2 each chunk gathers the weights, \
     so they would wait for each other for ever\nhelp: give every rank the same number of rows, as \
     with drop_last=True, and give size a number"
)]
pub struct UnequalRanks(String);

/// What one call knows of the other ranks.
#[derive(Debug, Default)]
pub struct Ranks {
    /// What to tell them at the running chunk's first gather.
    unsaid: Option<[i64; 3]>,
    /// The fewest and the most chunks that a rank has left.
    heard: Option<(i64, i64)>,
    /// Some rank is due to probe, and so all must.
    pub any_probes: bool,
}

impl Ranks {
    /// A chunk begins. `left` counts it too, and is `None` if more of unknown size will follow.
    pub fn begin_chunk(&mut self, left: Option<u64>, probes: bool) {
        let left = left.map_or(i64::MAX, |it| it as i64);
        let is_settled = self.heard.is_some_and(|(fewest, _)| fewest != i64::MAX);
        self.unsaid = (!is_settled).then_some([-left, left, probes.into()]);
    }

    /// The numbers to exchange now, if any.
    pub fn ask(&mut self) -> Option<[i64; 3]> {
        self.unsaid.take()
    }

    /// The maximum of each over all ranks.
    pub fn hear(&mut self, [fewest, most, probes]: [i64; 3]) {
        self.heard = Some((-fewest, most));
        self.any_probes = probes > 0;
    }

    /// Ask between chunks, where an error leaves the model whole.
    pub fn check(&self) -> Result<(), UnequalRanks> {
        match self.heard {
            Some((fewest, most)) if fewest != most => Err(UnequalRanks(match most {
                i64::MAX => String::new(),
                _ => format!(", from {fewest} to {most}"),
            })),
            _ => Ok(()),
        }
    }
}
