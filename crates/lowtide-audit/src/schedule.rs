//! Which steps, and which of their ops, an audit pays for.

use std::ops::Range;

use crate::words::without_overload;

/// A group holds no more elements than this, unless one tensor does.
const GROUP_ELEMENTS: usize = 1 << 23;

/// Ops and Functions as a user named them.
#[derive(Clone, Debug, Default)]
pub struct Names(Vec<String>);

impl Names {
    /// Each may be like `aten.mm.default`, `aten::mm`, `mm` or a class name.
    pub fn new(names: impl IntoIterator<Item = String>) -> Names {
        let plain = |name: String| name.trim_start_matches("torch.ops.").replace("::", ".");
        Names(names.into_iter().map(plain).collect())
    }

    /// Whether `op`, a full name, is among them.
    pub fn contains(&self, op: &str) -> bool {
        let spellings = [op, without_overload(op)];
        self.0.iter().any(|name| {
            spellings.iter().any(|it| it == name || it.strip_prefix("aten.") == Some(name))
        })
    }
}

/// Counts steps. Each entry of the block begins one. So that a block may also hold a whole
/// training loop, so does each update by its first optimizer, from the second on.
#[derive(Debug)]
pub struct Schedule {
    every: u64,
    /// The steps begun.
    steps: u64,
    /// The first optimizer to finish an update in this block.
    pacemaker: Option<usize>,
    /// The step began at an update, and may turn out to hold nothing but the end of the block.
    is_provisional: bool,
}

impl Schedule {
    /// Audits the first step and then one in `every`.
    pub fn new(every: u64) -> Schedule {
        Schedule { every: every.max(1), steps: 0, pacemaker: None, is_provisional: false }
    }

    /// The block is entered.
    pub fn enter(&mut self) {
        self.steps += u64::from(!std::mem::take(&mut self.is_provisional));
        self.pacemaker = None;
    }

    /// The optimizer with this identity has finished an update.
    pub fn updated(&mut self, optimizer: usize) {
        if self.pacemaker == Some(optimizer) {
            self.steps += 1;
            self.is_provisional = true;
        }
        self.pacemaker.get_or_insert(optimizer);
    }

    /// Whether the current step gets every check.
    pub fn is_due(&self) -> bool {
        self.steps.saturating_sub(1).is_multiple_of(self.every)
    }
}

/// Cuts the problems of a `_foreach_` or fused call, which have these numbers of elements, into
/// groups whose copies are small enough.
pub fn groups(elements: &[usize]) -> Vec<Range<usize>> {
    let (mut groups, mut start, mut held) = (Vec::new(), 0, 0);
    for (index, count) in elements.iter().enumerate() {
        if held > 0 && held + count > GROUP_ELEMENTS {
            groups.push(start..index);
            (start, held) = (index, 0);
        }
        held += count;
    }
    groups.push(start..elements.len());
    groups
}
