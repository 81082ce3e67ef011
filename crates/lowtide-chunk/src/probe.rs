//! Tells from four small runs whether a function treats each row by itself.
//!
//! The first run has three rows, and the second repeats it to show the noise. The third keeps the
//! middle row and changes its neighbours. The fourth drops the first row, which moves the others.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::ops::Range;

use crate::batch::{Content, Leaf};
use crate::join::{JoinError, Joint, same_paths, unshared};

/// The rows of the first run, and of the last.
const ROWS: (u64, u64) = (3, 2);
/// A difference must be this many times what two equal runs show.
const NOISE_MARGIN: f64 = 4.0;
/// Layers that start at zero hide what they mix, so the probe is repeated, ever less often.
const BACKOFF: u64 = 4;
const MOST_REMEMBERED: usize = 1024;

/// The rows of each run, in the batch's order, which packed sequences rely on.
///
/// Each of `measures` has a number for every row, such as its length without padding. The first
/// that varies keeps the longest rows for the third run, since a maximum depends only on those.
pub fn probe_rows(rows: usize, measures: &[Vec<i64>]) -> [Vec<usize>; 4] {
    let lengths = measures.iter().find(|it| it.iter().any(|length| *length != it[0]));
    let length = |row: usize| lengths.and_then(|it| it.get(row).copied()).unwrap_or(0);
    let mut short: Vec<_> = (0..rows.max(1)).collect();
    short.sort_by_key(|&row| length(row));
    let longest = length(short[short.len() - 1]);
    if lengths.is_some() {
        short.truncate(short.partition_point(|&row| length(row) < longest).max(ROWS.0 as usize));
        short.sort_unstable();
    }
    let [a, b, c] = [0, short.len() / 2, short.len() - 1].map(|at| short[at]);
    let other = |among: Range<usize>, used: usize| {
        let centre = among.start.midpoint(among.end);
        let rank = |&row: &usize| (length(row), Reverse(row.abs_diff(centre)));
        among.filter(|&row| row != used).max_by_key(rank).unwrap_or(b)
    };
    [vec![a, b, c], vec![a, b, c], vec![other(0..b, a), b, other(b + 1..rows, c)], vec![b, c]]
}

/// For each form of call, how many have passed, and the paths of the outputs that rows share.
#[derive(Default)]
pub struct Schedule(HashMap<u64, (u64, Vec<Vec<String>>)>);

impl Schedule {
    /// Whether the next call of this `form` is to be probed.
    pub fn is_due(&self, form: u64) -> bool {
        let call = self.0.get(&form).map_or(0, |it| it.0) + 1;
        BACKOFF.pow(call.ilog(BACKOFF)) == call
    }

    /// The outputs that were shared in the last call of this `form`. Their sizes may not show it.
    pub fn shared(&self, form: u64) -> &[Vec<String>] {
        self.0.get(&form).map_or(&[], |it| &it.1)
    }

    /// A call of this `form` has passed.
    pub fn pass(&mut self, form: u64, joint: &Joint) {
        if self.0.len() >= MOST_REMEMBERED {
            self.0.clear();
        }
        let entry = self.0.entry(form).or_default();
        *entry = (entry.0 + 1, joint.shared());
    }
}

/// How one output differed from the first run's, as shares of its size.
#[derive(Clone, Copy, Debug, Default)]
pub struct Differences {
    /// In the repeated run.
    pub noise: f64,
    /// In the middle row, with other neighbours.
    pub neighbours: f64,
    /// In the last two rows, at other places in a smaller batch.
    pub moved: f64,
    /// It was computed from an argument that is split.
    pub reads_batch: bool,
    /// It holds integers or booleans, which a rounding error may change by any amount.
    pub is_discrete: bool,
}

/// What the runs did.
#[derive(Clone, Copy, Debug)]
pub struct Runs {
    /// The epsilon of the coarsest floating-point type that they computed in.
    pub epsilon: f64,
    /// Changing the neighbours changed no op or shape, so the middle row was rounded alike.
    pub are_alike: bool,
    /// Their random numbers differ with the batch, so a row gets its own only in a run that is alike.
    pub draws: bool,
}

/// Why chunks would not give the whole batch's result.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum ProbeError {
    /// See [`JoinError`].
    #[error(transparent)]
    Join(#[from] JoinError),
    /// A row depends on others, or on its place.
    #[error(
        "the rows of {name} are not independent: one changed by {percent:.2}% when {change}, so \
         chunks of {arguments} would not give the whole batch's result\nhelp: put the batch first \
         (batch_first=True), name every per-sample argument and no other in split=[...], and mix \
         samples only after the call; check=False accepts the result of separate chunks"
    )]
    Mixes {
        /// The output's path.
        name: String,
        /// By how much.
        percent: f64,
        /// What was done.
        change: &'static str,
        /// Those that are split.
        arguments: String,
    },
    /// A batch norm takes its statistics from the rows.
    #[error(
        "the batch norm {layer} takes its statistics from the batch, so chunks of {arguments} \
         would not give the whole batch's result, whatever split= names\nhelp: call the model on \
         the whole batch inside a lowtide.Budget, or use running statistics in eval mode; \
         check=False accepts statistics for each chunk"
    )]
    BatchNorm {
        /// Its name.
        layer: String,
        /// Those that are split.
        arguments: String,
    },
    /// An embedding's backward counts the words of the batch.
    #[error(
        "an embedding with scale_grad_by_freq=True counts the words in the batch, so chunks of {0} \
         would not give the whole batch's gradient, whatever split= names\nhelp: turn that off; \
         check=False accepts counts for each chunk"
    )]
    CountsWords(String),
    /// One call changes what the next returns, or leaves another state than one call would.
    #[error(
        "the function keeps state from call to call: {name} changed by {percent:.2}% when a batch \
         was run in two parts, so chunks of {arguments} would not give the whole batch's result, \
         whatever split= names\nhelp: return what the state is made from, and update it once after \
         the call; check=False accepts an update for each chunk, which does no harm to a spectral norm"
    )]
    HasState {
        /// An output, a buffer or a loss that a module keeps.
        name: String,
        /// By how much.
        percent: f64,
        /// Those that are split.
        arguments: String,
    },
    /// The function raised.
    #[error(
        "the function failed on two or three rows of {0}, which it was given to check that rows \
         are independent\nhelp: if another argument is per sample too, name them all in \
         split=[...]; if it needs whole chunks, pass check=False"
    )]
    Fails(String),
}

impl Runs {
    /// Judges the `outputs` of the four runs, and tells `joint` which are shared by all rows.
    /// `is_same` is as for [`Joint::add`].
    pub fn judge(
        self,
        outputs: &[Vec<Leaf>; 4],
        differences: &[Differences],
        arguments: &str,
        joint: &mut Joint,
        mut is_same: impl FnMut(usize) -> bool,
    ) -> Result<(), ProbeError> {
        let [first, .., last] = outputs;
        outputs.iter().try_for_each(|it| same_paths(first, it))?;
        for ((leaf, smaller), &found) in first.iter().zip(last).zip(differences) {
            let is_per_row = leaf.has_tensor_rows(ROWS.0) && smaller.has_tensor_rows(ROWS.1);
            match (&leaf.content, &smaller.content) {
                (Content::Tensor(first), Content::Tensor(later)) if is_per_row => {
                    // Other sizes may differ, as where padding is trimmed.
                    let mut sizes = first.iter().copied().zip(later.iter().copied()).skip(1);
                    if first.len() != later.len() || sizes.any(|it| it == ROWS) {
                        let (first, later) = (first.clone(), later.clone());
                        return Err(JoinError::Ragged { name: leaf.name(), first, later }.into());
                    }
                    if let Some((share, change)) = self.dependence(found) {
                        let (name, arguments) = (leaf.name(), arguments.into());
                        let percent = 100.0 * share;
                        return Err(ProbeError::Mixes { name, percent, change, arguments });
                    }
                }
                (was, is) if was != is || found.reads_batch || self.dependence(found).is_some() => {
                    return Err(unshared(leaf, ROWS.0).into());
                }
                _ => joint.share(&leaf.path, &mut is_same)?,
            }
        }
        Ok(())
    }

    /// Judges how much each named tensor has `moved` when a batch was run in two parts.
    pub fn judge_state(
        self,
        changes: Vec<(String, Differences)>,
        arguments: &str,
    ) -> Result<(), ProbeError> {
        let runs = Runs { draws: false, ..self };
        changes.into_iter().try_for_each(|(name, found)| match runs.dependence(found) {
            Some((share, _)) => {
                let (percent, arguments) = (100.0 * share, arguments.into());
                Err(ProbeError::HasState { name, percent, arguments })
            }
            None => Ok(()),
        })
    }

    fn dependence(self, found: Differences) -> Option<(f64, &'static str)> {
        // What kernels of other shapes may differ by, at the end of a deep model.
        let rounding = match self.epsilon {
            ..1e-10 => 1e-8,
            ..1e-5 => 1e-3,
            ..2e-3 => 0.02,
            ..0.02 => 0.1,
            _ => 0.3,
        };
        let may_flip = found.is_discrete && rounding > 1e-3;
        let reshaped = if self.draws || may_flip { f64::INFINITY } else { rounding };
        // In FP8, rows may share a scale.
        let alike = if self.epsilon < 0.02 { rounding.min(1e-4) } else { reshaped };
        let among_others = if self.are_alike { alike } else { reshaped };
        [
            (found.neighbours, among_others, "only the other rows did"),
            (found.moved, reshaped, "it was moved into a smaller batch"),
        ]
        .into_iter()
        .find(|&(share, allowed, _)| share > allowed + NOISE_MARGIN * found.noise)
        .map(|(share, _, change)| (share, change))
    }
}
