//! The two errors of a step: each says what happened, where, and what to do.

use std::fmt;

use crate::census::Census;
use crate::holders::{Held, Holders, Logits};
use crate::note::{Note, Notes};
use crate::offloaded::Offloaded;
use crate::refusal::{Place, Refusal, short};
use crate::remedy::{hopeless, remedies};
use crate::size::{Bytes, LimitKind};

const AFTERMATH: &str = "note: weights and optimizer state are untouched, but gradients may be \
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

/// A part of a step.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Stage {
    /// Up to a backward.
    #[default]
    Forward,
    /// A backward.
    Backward,
    /// The optimizer's step, or whatever else follows backward.
    Update,
}

/// A limit that cannot be met, or a device that has run out of memory.
#[derive(Clone, Debug)]
pub struct BudgetFailure {
    /// The device's name.
    pub device: String,
    /// What the limit and the floor count.
    pub kind: LimitKind,
    /// The limit, if the user chose a size.
    pub limit: Option<Bytes>,
    /// What they leave out: for an extra limit, the bytes in use on entry.
    pub offset: Bytes,
    /// What would do.
    pub floor: Floor,
    /// What would do with `exact=False`, if that was measured and is less.
    pub inexact_floor: Option<Floor>,
    /// Present if the ops on the logits were all tiled: what `exact=False` would save besides.
    pub tiled_logits: Option<Bytes>,
    /// Present if the device itself ran out of memory.
    pub refusal: Option<Refusal>,
    /// Where it ran short.
    pub stage: Stage,
    /// The op that was running or, in backward, that made the running node.
    pub site: Option<OpSite>,
    /// What held the memory at the refusal, or else at the peak.
    pub holders: Holders,
    /// What was off the device besides.
    pub offloaded: Offloaded,
    /// The option, such as `disk=`, that would let tensors leave the device.
    pub unused_tier: Option<&'static str>,
    /// What the holders may take together.
    pub room: Bytes,
    /// The logits, if the step had come to any.
    pub logits: Option<Logits>,
    /// The running work made logits, or their gradients.
    pub is_at_logits: bool,
    /// The weights and their optimizer.
    pub census: Census,
    /// Why it could not save more.
    pub notes: Vec<Note>,
}

impl BudgetFailure {
    fn write_refusal(&self, f: &mut fmt::Formatter<'_>, refusal: &Refusal) -> fmt::Result {
        let Self { device, kind, stage, .. } = self;
        let when = match (stage, &self.census.optimizer) {
            (Stage::Forward, _) => "in forward".into(),
            (Stage::Backward, _) => "in backward".into(),
            (Stage::Update, Some(it)) => format!("in the optimizer step ({})", it.name),
            (Stage::Update, None) => "after backward".into(),
        };
        let size = refusal.requested.map_or("an allocation".into(), |it| it.to_string());
        let purpose = if self.is_at_logits { " for logits" } else { "" };
        write!(f, "the device ran out of memory {when}: {device} refused {size}{purpose}")?;
        // A profile quotes only this line, and programs look for these words in its note.
        if device == "cpu" {
            f.write_str(" (can't allocate memory)")?;
        }
        self.limit.iter().try_for_each(|it| write!(f, ", under the budget of {kind}={it}"))?;
        let is_in_backward = *stage == Stage::Backward;
        writeln!(f, "{}", Place { refusal, is_in_backward, site: self.site.as_ref() })?;
        let mut rows = self.holders.rows();
        let unused = [
            (refusal.fragmented, "reserved by PyTorch, but in fragments"),
            (refusal.outside, "other processes, and this one's context"),
            (refusal.free, "free"),
        ];
        let unused = unused.into_iter().filter(|row| row.0 > self.room / 500);
        rows.extend(unused.map(|(bytes, what)| (bytes, what.to_owned())));
        write!(f, "{}", Held("held at that moment", rows))
    }

    fn write_overrun(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { device, kind, floor, .. } = self;
        let what = match self.stage {
            Stage::Update => "the optimizer step after this backward",
            _ => "this step",
        };
        write!(f, "out of memory on {device}: {what} does not fit")?;
        self.limit.iter().try_for_each(|it| write!(f, " the budget of {kind}={it:#}"))?;
        let need =
            if self.limit.is_some() { "the least limit that could work is" } else { "it needs" };
        writeln!(f, "\n{need} {floor}")?;
        let part = if self.stage == Stage::Backward { "the backward of " } else { "" };
        self.site.iter().try_for_each(|site| writeln!(f, "the peak came at {part}{site}"))?;
        let title = if self.stage == Stage::Update { "held before it" } else { "held at the peak" };
        write!(f, "{}", Held(title, self.holders.above(self.offset).rows()))
    }
}

impl fmt::Display for BudgetFailure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.refusal {
            Some(refusal) => self.write_refusal(f, refusal),
            None => self.write_overrun(f),
        }?;
        if self.offloaded.total() > Bytes::ZERO {
            write!(f, "\noffloaded besides: {}", self.offloaded)?;
        }
        writeln!(f, "{}", Notes(&self.notes))?;
        hopeless(self).iter().try_for_each(|why| writeln!(f, "note: {why}"))?;
        remedies(self).iter().try_for_each(|remedy| writeln!(f, "help: {remedy}"))?;
        // accelerate and Lightning know an out-of-memory error by these words, not by its type.
        let words = match self.device.split(':').next() {
            Some("cpu") => "DefaultCPUAllocator: can't allocate memory",
            Some("mps") => "MPS backend out of memory.",
            _ => "CUDA out of memory.",
        };
        writeln!(f, "note: batch-size finders can treat this as \"{words}\"")?;
        f.write_str(match (self.stage, &self.refusal) {
            (Stage::Update, Some(_)) => {
                "note: weights and optimizer state may be partly updated, so load both from a \
                 checkpoint before going on"
            }
            _ => AFTERMATH,
        })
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
        write!(f, "{} at {}", self.op, short(&self.line))?;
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
