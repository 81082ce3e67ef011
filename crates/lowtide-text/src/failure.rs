//! The two errors of a step: each says what happened, where, and what to do.

use std::fmt;

use crate::note::{Note, Notes};
use crate::size::{Bytes, LimitKind};
use crate::step::{Holder, HolderKind, Holders};

const AFTERMATH: &str = "help: weights and optimizer state are untouched, but gradients may be \
                         partial: zero the gradients (optimizer.zero_grad()) before the next step";

/// The least limit that could work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Floor {
    /// Of the limit's kind.
    pub bytes: Bytes,
    /// The whole step was not measured, or no plan confirmed it, so it may need more.
    pub is_lower_bound: bool,
}

impl fmt::Display for Floor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_lower_bound {
            write!(f, "at least {:#}, a lower bound", self.bytes)
        } else {
            write!(f, "{:#}", self.bytes)
        }
    }
}

/// Where memory ran short.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shortfall {
    /// In forward or backward, whatever is recomputed.
    Step,
    /// In the optimizer's step, or whatever else follows backward.
    Update,
    /// The device itself ran out of memory.
    Device,
}

/// A limit that cannot be met.
#[derive(Clone, Debug)]
pub struct BudgetFailure {
    /// The device's name.
    pub device: String,
    /// What the sizes count.
    pub kind: LimitKind,
    /// The limit asked for, unless that was the lowest peak.
    pub limit: Option<Bytes>,
    /// What would do.
    pub floor: Floor,
    /// Where it ran short.
    pub shortfall: Shortfall,
    /// What made up the peak.
    pub holders: Vec<Holder>,
    /// Why it could not save more.
    pub notes: Vec<Note>,
}

impl fmt::Display for BudgetFailure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { device, kind, floor, .. } = self;
        let limit = self.limit.map_or("\"min\"".into(), |limit| format!("{:#}", limit));
        let what = match self.shortfall {
            Shortfall::Step => "this step does not fit",
            Shortfall::Update => "the optimizer step after this backward does not fit",
            Shortfall::Device => "the device ran out of memory under",
        };
        writeln!(f, "out of memory on {device}: {what} the budget of {kind}={limit}")?;
        writeln!(f, "the least limit that could work is {floor}")?;
        writeln!(f, "{}{}", Holders(&self.holders), Notes(&self.notes))?;
        match self.shortfall {
            Shortfall::Step => writeln!(
                f,
                "help: try Budget({kind}={}) or more, or a smaller batch with gradient \
                 accumulation; optimizer state that does not exist yet comes on top",
                floor.bytes.0
            ),
            Shortfall::Update => writeln!(
                f,
                "help: raise the limit, use an optimizer with less state or fewer temporaries \
                 (fused=True), or move optimizer.step() out of the block"
            ),
            Shortfall::Device => writeln!(
                f,
                "help: the device has less room than the limit, or its memory is fragmented: lower \
                 the limit or the batch size, or set PYTORCH_ALLOC_CONF=expandable_segments:True"
            ),
        }?;
        let total: Bytes = self.holders.iter().map(|holder| holder.bytes).sum();
        let matters = |kind| {
            let of_kind = self.holders.iter().filter(|holder| holder.kind == kind);
            of_kind.map(|holder| holder.bytes).sum::<Bytes>() > total / 5
        };
        if matters(HolderKind::InUse) {
            writeln!(f, "help: delete outputs that backward does not need (logits, caches) first")?;
        }
        if matters(HolderKind::Root) {
            writeln!(
                f,
                "help: results of lowtide.keep(), custom ops, fused RNNs and, on a \
                 GPU, custom Functions are never recomputed; torch.utils.checkpoint can drop them"
            )?;
        }
        // accelerate and Lightning know an out-of-memory error by these words, not by its type.
        let words = match device.split(':').next() {
            Some("cpu") => "DefaultCPUAllocator: can't allocate memory",
            Some("mps") => "MPS backend out of memory.",
            _ => "CUDA out of memory.",
        };
        writeln!(f, "note: batch-size finders can treat this as \"{words}\"")?;
        f.write_str(AFTERMATH)
    }
}

/// An op, and where the user's code called it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OpSite {
    /// As in `aten.add.Tensor`.
    pub op: String,
    /// As in `train.py:12`.
    pub line: String,
    /// The innermost module that was running.
    pub module: Option<String>,
}

impl fmt::Display for OpSite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at {}", self.op, self.line)?;
        self.module.iter().try_for_each(|module| write!(f, " in {module}"))
    }
}

/// Why a value could not be made again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReplayCause {
    /// The result has other bytes.
    Checksum,
    /// An input's version counter has moved on.
    InputModified,
    /// An input's storage was resized or freed.
    InputResized,
}

/// A replay that did not, or would not, give the original bytes.
#[derive(Clone, Debug)]
pub struct ReplayFailure {
    /// What went wrong.
    pub cause: ReplayCause,
    /// The op whose result is wrong.
    pub site: OpSite,
    /// Earlier ops of the same replay whose results had no checksum, nearest first.
    pub suspects: Vec<OpSite>,
}

impl fmt::Display for ReplayFailure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SUSPECTS_SHOWN: usize = 8;
        let site = &self.site;
        match self.cause {
            ReplayCause::Checksum => writeln!(
                f,
                "recomputing {site} gave other bytes than its first run\nthe kernel is not \
                 deterministic, or memory was written behind PyTorch's back (through a raw \
                 pointer, NumPy, .data or another thread)"
            ),
            ReplayCause::InputModified => writeln!(
                f,
                "cannot recompute {site}: a tensor that it reads has been modified by an inplace \
                 operation since the forward pass"
            ),
            ReplayCause::InputResized => writeln!(
                f,
                "cannot recompute {site}: the storage of a tensor that it reads has been resized \
                 or freed since the forward pass"
            ),
        }?;
        if !self.suspects.is_empty() {
            writeln!(f, "the fault may also lie in what was recomputed for it:")?;
            for suspect in self.suspects.iter().take(SUSPECTS_SHOWN) {
                writeln!(f, "  {suspect}")?;
            }
            if let Some(more @ 1..) = self.suspects.len().checked_sub(SUSPECTS_SHOWN) {
                writeln!(f, "  and {more} more")?;
            }
        }
        writeln!(
            f,
            "help: from now on lowtide keeps these results instead of recomputing them; to do so \
             from the first step, put the code inside `with lowtide.keep():`"
        )?;
        f.write_str(AFTERMATH)
    }
}
