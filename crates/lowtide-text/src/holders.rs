//! What holds a device's memory at one moment.

use std::collections::BTreeMap;
use std::fmt;

use crate::refusal::short;
use crate::size::Bytes;
use crate::table::table;

/// How many groups of activations a table names before it sums up the rest.
const GROUPS_SHOWN: usize = 4;

/// Why an activation is in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum HolderKind {
    /// Kept for backward, though it could be recomputed.
    Saved,
    /// Kept because it cannot be recomputed.
    Root,
    /// Still referred to by the user's code or the running op.
    InUse,
}

/// Some results of forward ops.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Activation {
    /// Why they are there.
    pub kind: HolderKind,
    /// The class of the module that made them or, if none did, the line.
    pub group: String,
    /// That module, as in `layers.3 (MLP)`.
    pub module: Option<String>,
    /// How much.
    pub bytes: Bytes,
}

/// The scores that a loss is taken over.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Logits {
    /// As in tokens.
    pub rows: u64,
    /// As in the size of the vocabulary.
    pub width: u64,
    /// The module whose product they are.
    pub head: Option<String>,
    /// The step has made them only once, so they are no chunk of the batch.
    pub is_whole: bool,
}

/// The shares of the memory, which do not overlap.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Holders {
    /// Parameters and buffers.
    pub weights: Bytes,
    /// The optimizers' state.
    pub state: Bytes,
    /// Of weights, and those on their way through a backward.
    pub gradients: Bytes,
    /// Other tensors from before the step.
    pub earlier: Bytes,
    /// The logits, what is derived from them, and their gradients.
    pub logits: Bytes,
    /// All other results of forward ops.
    pub activations: Vec<Activation>,
    /// Other tensors that a forward has made unrecorded, such as its inputs.
    pub unrecorded: Bytes,
    /// What the running op, node or optimizer has taken.
    pub workspace: Bytes,
}

impl Holders {
    /// All of them together.
    pub fn total(&self) -> Bytes {
        let activations: Bytes = self.activations.iter().map(|it| it.bytes).sum();
        let working = self.logits + activations + self.unrecorded + self.workspace;
        self.lasting() + self.gradients + working
    }

    /// Without the first `offset` bytes, which were in use before the step.
    pub fn above(&self, offset: Bytes) -> Holders {
        let (mut holders, mut left) = (self.clone(), offset);
        let Holders { weights, earlier, state, gradients, .. } = &mut holders;
        for share in [weights, earlier, state, gradients] {
            (*share, left) = (share.above(left), left.above(*share));
        }
        holders
    }

    /// What stays from step to step.
    pub(crate) fn lasting(&self) -> Bytes {
        self.weights + self.state + self.earlier
    }

    pub(crate) fn of_kind(&self, kind: HolderKind) -> Bytes {
        self.activations.iter().filter(|it| it.kind == kind).map(|it| it.bytes).sum()
    }

    /// The shares that are worth a row, largest first.
    pub(crate) fn rows(&self) -> Vec<(Bytes, String)> {
        let mut groups = BTreeMap::<_, BTreeMap<_, Bytes>>::new();
        for Activation { kind, group, module, bytes } in &self.activations {
            *groups.entry((group, *kind)).or_default().entry(module).or_default() += *bytes;
        }
        let named = groups.into_iter().map(|((group, kind), members)| {
            let largest = members.iter().rev().max_by_key(|it| it.1).and_then(|it| it.0.as_deref());
            let who = match (largest, members.len()) {
                (None, _) => short(group).to_owned(),
                (Some(module), 1) => module.to_owned(),
                (Some(module), count) => {
                    let path = module.rsplit_once(" (").map_or(module, |it| it.0);
                    format!("{count} {group} layers, such as {path}")
                }
            };
            let why = match kind {
                HolderKind::Saved => "saved for backward",
                HolderKind::Root => "kept, cannot be recomputed",
                HolderKind::InUse => "in use, or held by your code",
            };
            (members.into_values().sum::<Bytes>(), format!("{who}: {why}"))
        });
        let mut rows: Vec<_> = named.collect();
        rows.sort_by_key(|row| std::cmp::Reverse(row.0));
        let rest = rows.drain(rows.len().min(GROUPS_SHOWN)..).map(|row| row.0).sum();
        let others = [
            (self.weights, "weights"),
            (self.state, "optimizer state"),
            (self.gradients, "gradients"),
            (self.earlier, "other tensors of the program"),
            (self.logits, "logits, with their copies and gradients"),
            (self.unrecorded, "other tensors made in the step"),
            (self.workspace, "workspace and temporaries"),
            (rest, "other activations"),
        ];
        rows.extend(others.map(|(bytes, what)| (bytes, what.to_owned())));
        rows.retain(|row| row.0 > self.total() / 500);
        rows.sort_by_key(|row| std::cmp::Reverse(row.0));
        rows
    }
}

/// Shows rows of holders under a title.
pub(crate) struct Held(pub &'static str, pub Vec<(Bytes, String)>);

impl fmt::Display for Held {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Held(title, rows) = self;
        if rows.is_empty() {
            return write!(f, "{title}: nothing");
        }
        let rows = rows.iter().map(|(bytes, what)| vec![bytes.to_string(), what.clone()]);
        write!(f, "{title}:\n{}", table(rows, &[0]))
    }
}
