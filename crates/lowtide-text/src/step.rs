//! The summary of one budgeted step.

use crate::failure::Floor;
use crate::holders::{Held, Holders};
use crate::note::{Note, Notes};
use crate::offloaded::Offloading;
use crate::quantized::{Quantizations, Quantized};
use crate::size::{Bytes, LimitKind};
use crate::table::table;
use crate::tiled::{Tiled, Tilings};

/// How the bytes were counted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Counting {
    /// Every allocation was seen.
    Exact,
    /// The allocator's total was read between ops.
    Sampled,
    /// Only the results of forward ops were seen.
    OpOutputs,
}

/// What happened in one `with budget:` block. Sizes are of the limit's kind.
#[derive(Clone, Debug)]
pub struct StepSummary {
    /// The device's name.
    pub device: String,
    /// What the sizes count.
    pub kind: LimitKind,
    /// `None` when the aim was the lowest peak.
    pub limit: Option<Bytes>,
    /// The most in use at once.
    pub peak: Bytes,
    /// The peak if every saved tensor had been kept.
    pub plain_peak: Bytes,
    /// How many ops ran again.
    pub recomputed_ops: u64,
    /// What was stored as FP8; `None` unless the budget is lossy.
    pub quantized: Option<Vec<Quantized>>,
    /// What was made a tile of rows at a time.
    pub tiled: Vec<Tiled>,
    /// What was off the device.
    pub offloading: Offloading,
    /// The time spent recording, recomputing and waiting for transfers, as a share of the plain step's.
    pub slowdown: f64,
    /// Whether a plan from an earlier step was followed throughout.
    pub planned: bool,
    /// How the bytes were counted.
    pub counting: Counting,
    /// Why it could not save more.
    pub notes: Vec<Note>,
}

impl StepSummary {
    /// By how much the peak passed the limit.
    pub fn overshoot(&self) -> Bytes {
        self.limit.map_or(Bytes::ZERO, |limit| self.peak.above(limit))
    }

    /// The warning for a step that passed its limit without raising.
    pub fn overshoot_warning(&self) -> String {
        let outlook = match self.notes.contains(&Note::Autotuning) {
            true => "It may have been autotuning, which is forgiven once for each shape.",
            false => "Later steps hold the limit, or one raises BudgetError.",
        };
        format!(
            "lowtide: this step passed its limit of {} by {:#}, in work that had not been measured \
             before. {outlook}",
            self.limit.unwrap_or_default(),
            self.overshoot()
        )
    }

    /// The table that users print. `holders` made up the peak.
    pub fn render(&self, floor: Floor, holders: &Holders) -> String {
        let row = |name: &str, text: String| vec![name.to_owned(), text];
        let share = 100.0 * self.peak.share_of(self.plain_peak);
        let limit = match self.limit {
            Some(bytes) => format!("{:#}, {}", bytes, self.kind),
            None => format!("as low as possible, {}", self.kind),
        };
        let plain = self.plain_peak;
        let mut rows = vec![
            row("limit", limit),
            row("peak", format!("{}, {share:.0}% of the plain peak ({plain})", self.peak)),
            row("floor", floor.to_string()),
            row("recomputed", format!("{} ops", self.recomputed_ops)),
            row("slowdown", format!("about {:+.0}% expected", 100.0 * self.slowdown)),
        ];
        rows.splice(4..4, self.offloading.rows().into_iter().map(|(name, text)| row(name, text)));
        if let Some(quantized) = &self.quantized {
            rows.insert(4, row("quantized", Quantizations(quantized).total()));
        }
        let tiled = (!self.tiled.is_empty()).then_some(Tilings(&self.tiled));
        if let Some(tiled) = &tiled {
            rows.insert(4, row("tiled", tiled.total()));
        }
        if self.overshoot() > Bytes::ZERO {
            rows.insert(2, row("OVERSHOOT", format!("{:#} over", self.overshoot())));
        }
        if let Some(caveat) = self.counting.caveat() {
            rows.push(row("counting", caveat.into()));
        }
        let quantized = self.quantized.as_deref().filter(|quantized| !quantized.is_empty());
        let policy = match (self.planned, self.recomputed_ops) {
            (true, _) => "planned",
            (false, 0) if quantized.is_none() => "nothing to recompute",
            (false, _) => "cautious: not planned yet",
        };
        let (rows, holders) = (table(rows, &[]), Held("held at the peak", holders.rows()));
        let quantized = quantized.map_or(String::new(), |it| format!("\n{}", Quantizations(it)));
        let tiled = tiled.map_or(String::new(), |it| format!("\n{it}"));
        format!(
            "lowtide step on {} ({policy})\n{rows}\n{holders}{tiled}{quantized}{}",
            self.device,
            Notes(&self.notes)
        )
    }
}

impl Counting {
    fn caveat(self) -> Option<&'static str> {
        match self {
            Counting::Exact => None,
            Counting::Sampled => Some("sampled between ops; kernel workspace is estimated"),
            Counting::OpOutputs => {
                Some("op outputs only (no allocator hook); workspace and gradients are estimated")
            }
        }
    }
}
