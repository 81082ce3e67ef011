//! The answer to "will it fit?" for emulated steps.

use std::fmt;

use lowtide_text::Bytes;
use lowtide_timeline::cuda::{Settings, lay_out};
use lowtide_timeline::{Origin, Timeline, Trace, Verdict, fits};

use crate::budgeted::{BudgetTerms, Budgeted, Card, Way};
use crate::emulate::{EMULATED, Emulator};
use crate::profile::Profile;

/// What the user's code did besides its ops.
#[derive(Clone, Debug, Default)]
pub struct Circumstances {
    /// Sentences about what was assumed.
    pub assumptions: Vec<String>,
    /// Sentences about why the steps may need more than was counted.
    pub doubts: Vec<String>,
    /// The tightest budget that some step was under.
    pub budget: Option<BudgetTerms>,
    /// lowtide would have recomputed something, under a budget or not.
    pub recomputes: bool,
    /// Sentences about why a budget may save less than was counted.
    pub budget_doubts: Vec<String>,
}

/// Emulated steps, run through the model of the CUDA allocator.
#[derive(Clone, Debug)]
pub struct Estimate {
    /// With the model's blocks and segments.
    pub timeline: Timeline,
    /// Whether what was counted fits, with nothing recomputed.
    pub verdict: Verdict,
    /// About the least total limit at which a budget could run them.
    pub floor: u64,
    /// What their budget would do, if they need it and it is sure to be enough.
    pub budgeted: Option<Budgeted>,
    doubts: Vec<String>,
    /// The plain steps would pass the card or their budget's limit, so recomputing decides.
    rests_on_budget: bool,
    limit: Option<u64>,
}

impl Estimate {
    /// Replays what `emulator` has written into `profile`.
    pub fn new(
        profile: &Profile,
        emulator: &Emulator,
        capacity: u64,
        settings: &Settings,
        code: Circumstances,
    ) -> Result<Estimate, lowtide_plan::PlanError> {
        let mut timeline = Timeline { origin: Origin::Estimate, ..profile.timeline() };
        let mut requests = timeline.traces.pop().unwrap_or_else(|| Trace::new(EMULATED));
        requests.events.iter_mut().for_each(|event| event.time_us = 0);
        let verdict = fits(&requests, capacity, settings);
        // Like the verdict's peaks, the timeline of what does not fit is that of the least card.
        let room = if verdict.fits { capacity } else { verdict.smallest_capacity };
        let trace = Trace { capacity: Some(capacity), ..lay_out(&requests, settings, room) };
        timeline.notes.push(format!(
            "Estimated for {} with eager kernels, and not measured. The CUDA context and other \
             processes need room besides.",
            emulator.gpu()
        ));
        let limit = code.budget.and_then(|it| it.limit).map(|it| it.0);
        let is_over = !verdict.fits || limit.is_some_and(|it| it < verdict.peaks.active);
        let mut doubts = [emulator.doubts(), code.doubts].concat();
        doubts.extend(code.budget_doubts.into_iter().filter(|_| code.recomputes && is_over));
        let plain = "lowtide's budgets and checkpoints drop nothing here: these are plain steps.";
        timeline.notes.extend([emulator.caveats(), code.assumptions, doubts.clone()].concat());
        timeline.notes.extend(code.recomputes.then(|| plain.to_owned()));
        timeline.traces = vec![trace];
        let mut ways = Vec::new();
        for (index, flow) in emulator.flows().enumerate() {
            let floor = Bytes(flow.floor()?.min(verdict.peaks.active));
            ways.push(Way { problem: flow.most_demanding(), floor, tiles: index > 0 });
        }
        let floor = ways.iter().map(|way| way.floor.0).min().unwrap_or_default();
        let budgeted = match code.budget.filter(|_| is_over && doubts.is_empty()) {
            Some(terms) => {
                let card = Card {
                    capacity: Bytes(capacity),
                    settings,
                    unmanaged: Bytes(emulator.largest_unmanaged()),
                };
                Budgeted::new(&ways, &requests, card, terms)?
            }
            None => None,
        };
        Ok(Estimate {
            timeline,
            floor,
            budgeted,
            verdict,
            doubts,
            rests_on_budget: code.recomputes && is_over,
            limit,
        })
    }

    /// Whether the steps would run. It is `None` where that is not known.
    pub fn fits(&self) -> Option<bool> {
        if let Some(budgeted) = self.budgeted {
            return (!budgeted.needs_expandable).then_some(true);
        }
        let is_open = self.rests_on_budget || (self.verdict.fits && !self.doubts.is_empty());
        (!is_open).then_some(self.verdict.fits)
    }
}

impl fmt::Display for Estimate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Verdict { capacity, fits, peaks, smallest_capacity, .. } = self.verdict;
        let answer = match self.fits() {
            Some(true) => "Fits",
            Some(false) => "Does not fit",
            None => "Cannot tell whether it fits",
        };
        let subject = if self.rests_on_budget { "with nothing recomputed, it" } else { "it" };
        let needs = if self.doubts.is_empty() { "needs" } else { "needs at least" };
        let (card, need) = (Bytes(capacity), Bytes(smallest_capacity));
        writeln!(f, "{answer} in {card}: {subject} {needs} {need}.")?;
        self.doubts.iter().try_for_each(|doubt| writeln!(f, "{doubt}"))?;
        if let Some(budgeted) = self.budgeted {
            return budgeted.fmt(f);
        }
        if self.floor + self.floor / 50 >= peaks.active {
            return f.write_str(match fits || self.rests_on_budget {
                true => "Recomputing would not help: the peak is not made of activations.",
                false => {
                    "Recomputing would not help, but offloading may: run the steps under a \
                          lowtide.Budget to estimate that."
                }
            });
        }
        write!(f, "The lowest budget is about {}", Bytes(self.floor))?;
        if let Some(limit) = self.limit.filter(|&limit| limit < self.floor) {
            return write!(f, ", which is above this budget's limit of {}.", Bytes(limit));
        }
        f.write_str(match () {
            _ if self.floor > capacity => ", so a budget would have to offload too.",
            _ if fits || !self.doubts.is_empty() => ".",
            // Reserved memory runs above active memory under a budget too.
            _ if self.floor + self.floor / 8 <= capacity => {
                ", so it should fit in Budget(\"auto\")."
            }
            _ => ", which leaves little room for fragmentation.",
        })
    }
}
