//! One audit: decides what each op and each custom Function is owed, and keeps the findings.

use std::hash::BuildHasher;
use std::sync::Arc;

use lowtide_ops::{AuditRule, Domain, Role};
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

use crate::formula::Disagreement;
use crate::kernel::{Brief, Call, Outcome, Reproduction};
use crate::schedule::{Names, Schedule};
use crate::{
    Finding, Ledger, Place, Site, Spec, Tensor, Unchecked, Verdict, derivative, device_of,
};

/// A step with more distinct calls than this starts again on its costlier checks.
const SIGNATURES_KEPT: usize = 1 << 16;
/// The name under which compiled graphs are counted.
pub const COMPILED: &str = "torch.compile";
/// The name under which steps with a budget's tiles are counted.
const TILED: &str = "tiled ops";

/// Who called an op.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Caller {
    /// The user's code, or autograd.
    Step,
    /// A budget, to recompute a value.
    Tape,
}

/// What is done with a call whose arguments are worth reading.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Duty {
    /// It is compared with a reference, or else counted as unchecked.
    pub is_checked: bool,
    /// The [`Watch`](crate::recompute::Watch) is told of it.
    pub is_watched: bool,
}

/// It lasts over all the blocks of one `lowtide.audit`.
pub struct Audit {
    repairs: bool,
    only: Option<Names>,
    ignored: Names,
    schedule: Schedule,
    ledger: Ledger,
    /// By the index of their findings.
    reproductions: FxHashMap<usize, Arc<Reproduction>>,
    /// The calls that have had the costlier checks in this step.
    signatures: FxHashSet<u64>,
    /// The compiled graphs that have a finding, which took several compilations to make.
    faulty_graphs: FxHashSet<u64>,
    was_in_backward: bool,
    /// The process that opened the block. Data-loader workers inherit the mode, and are left alone.
    process: u32,
}

impl Audit {
    /// Takes the options of `lowtide.audit`.
    pub fn new(repairs: bool, every: u64, only: Option<Vec<String>>, ignore: Vec<String>) -> Audit {
        Audit {
            repairs,
            only: only.map(Names::new),
            ignored: Names::new(ignore),
            schedule: Schedule::new(every),
            ledger: Ledger::default(),
            reproductions: FxHashMap::default(),
            signatures: FxHashSet::default(),
            faulty_graphs: FxHashSet::default(),
            was_in_backward: false,
            process: 0,
        }
    }

    /// A block opens. Returns whether its ops have to be seen at all.
    pub fn open(&mut self) -> bool {
        self.schedule.enter();
        self.signatures.clear();
        self.process = std::process::id();
        self.schedule.is_due() || (self.repairs && self.ledger.has_culprits())
    }

    /// The block closes. Returns what there is to print.
    pub fn close(&mut self) -> Option<String> {
        self.ledger.news()
    }

    /// The optimizer with this identity has finished an update.
    pub fn updated(&mut self, optimizer: usize) {
        self.schedule.updated(optimizer);
    }

    /// The findings and the counts.
    pub fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    /// Each finding, with its script if it is a kernel's.
    pub fn findings(&self) -> impl Iterator<Item = (Finding, Option<Arc<Reproduction>>)> {
        let findings = self.ledger.findings().iter().enumerate();
        findings.map(|(index, it)| (it.clone(), self.reproductions.get(&index).cloned()))
    }

    /// Whether custom Functions are to be followed now.
    pub fn is_on_duty(&self) -> bool {
        self.schedule.is_due() && self.process == std::process::id()
    }

    /// Whether checkpoints are to be compared with their replays.
    pub fn follows_checkpoints(&self) -> bool {
        self.only.is_none() && self.is_on_duty()
    }

    /// Whether the user's `only` and `ignore` leave this op or Function to be checked.
    pub fn covers(&self, name: &str) -> bool {
        !self.ignored.contains(name) && self.only.as_ref().is_none_or(|only| only.contains(name))
    }

    /// Whether `op` is looked at. Between audited steps, only what needs repair is.
    pub fn wants(&self, op: &str) -> bool {
        (self.schedule.is_due() || (self.repairs && self.ledger.is_culprit(op)))
            && self.process == std::process::id()
    }

    /// What a call of a [wanted](Audit::wants) op is owed, if anything.
    pub fn duty(
        &mut self,
        rule: &AuditRule,
        caller: Caller,
        in_backward: bool,
        in_checkpoint: bool,
    ) -> Option<Duty> {
        self.note_phase(in_backward);
        let has_values = rule.role != Role::Bookkeeping;
        let is_checked = has_values && self.covers(&rule.op);
        let is_watched = self.schedule.is_due() && caller == Caller::Step && self.only.is_none();
        (is_checked || (is_watched && (has_values || in_checkpoint)))
            .then_some(Duty { is_checked: is_checked && rule.role != Role::Blank, is_watched })
    }

    /// Counts a call that could not be checked.
    pub fn skip(&mut self, name: &str, why: Unchecked) {
        self.ledger.tally(name, Some(why));
    }

    /// A budget is tiling ops, which no dispatch mode sees. That is counted once in a step.
    pub fn skip_tiles(&mut self) {
        if self.is_first(FxBuildHasher.hash_one(TILED)) {
            self.skip(TILED, Unchecked::NoReference);
        }
    }

    /// How to check a call. `has_room` tells whether an accelerator can run the op a second time.
    pub fn brief<T: Tensor>(
        &mut self,
        call: &Call,
        operands: &[T],
        blank: Option<(usize, Site)>,
        has_room: impl FnOnce() -> Result<bool, T::Error>,
    ) -> Result<Brief, T::Error> {
        let is_culprit = self.ledger.is_culprit(&call.rule.op);
        let is_first = self.is_first(call.signature(operands));
        let runs_dirty = is_first && !is_culprit && (device_of(operands).is_none() || has_room()?);
        Ok(Brief { repairs: self.repairs, is_culprit, is_first, runs_dirty, blank })
    }

    /// Counts the check of the call at `site`, whose outcome is `None` if it had no reference.
    /// The error is the message for a step that must not go on.
    pub fn conclude(&mut self, site: &Place, outcome: Option<Outcome>) -> Result<(), String> {
        let Place { op, location, .. } = site;
        let mut skipped = None;
        match outcome {
            None if self.repairs && self.ledger.is_culprit(op) => {
                return Err(format!(
                    "{op} is known to be faulty, and its call at {location} has no reference to \
                     repair it with\nhelp: the host may be out of memory for the float64 copies; \
                     use a smaller batch"
                ));
            }
            None => skipped = Some(Unchecked::NoReference),
            Some(Outcome::Skipped(why)) => skipped = Some(why),
            Some(Outcome::Passed) => {}
            Some(Outcome::Repeated) => self.ledger.repeat(op),
            Some(Outcome::Found(finding, reproduction)) => {
                let index = self.ledger.add(*finding);
                self.reproductions.extend(reproduction.map(|it| (index, Arc::new(it))));
            }
        }
        self.ledger.tally(op, skipped);
        Ok(())
    }

    /// Whether to check the formula of the Function at `site`, called with these inputs and with
    /// `switches` as its arguments that choose a path.
    pub fn wants_formula(&mut self, site: &Place, inputs: &[Spec], switches: &str) -> bool {
        let is_known = self.ledger.findings().iter().any(|finding| finding.place.op == site.op);
        let signature = FxBuildHasher.hash_one((&site.op, &site.location, inputs, switches));
        !is_known && self.is_first(signature)
    }

    /// Counts that check. `positions` are those of the inputs among the Function's arguments.
    pub fn conclude_formula(
        &mut self,
        site: &Place,
        found: Verdict<Disagreement>,
        inputs: Vec<Spec>,
        positions: &[usize],
    ) {
        self.ledger.tally(&site.op, (found == Verdict::Unsure).then_some(Unchecked::NoReference));
        if let Verdict::Wrong(it) = found {
            let help = format!(
                "correct {0}.backward; if this is deliberate, as in a straight-through estimator, \
                 pass ignore=[{0}]",
                site.op
            );
            self.ledger.add(it.finding(
                site.clone(),
                &positions[it.input].to_string(),
                inputs,
                help,
            ));
        }
    }

    /// Whether to check PyTorch's derivative for this call, whose `tracked` operands need one.
    pub fn wants_derivative(
        &mut self,
        site: &Place,
        call: &Call,
        operands: &[impl Tensor],
        tracked: &[usize],
    ) -> bool {
        let is_lazy = operands.iter().any(|it| it.spec().is_conj || it.spec().is_neg);
        let is_known = self.ledger.findings().iter().any(|finding| finding.place.op == site.op);
        // Whether a formula holds may depend on what made its input, and so on the line.
        let line = (call.rule.domain == Domain::Normalized).then_some(&site.location);
        (self.schedule.is_due() && !tracked.is_empty() && !is_lazy && !is_known)
            && derivative::is_claimed(call)
            && self
                .is_first(FxBuildHasher.hash_one((call.formula_signature(operands, tracked), line)))
    }

    /// Whether to compare the compiled graph with this identity with its eager run.
    pub fn wants_graph(&mut self, graph: u64, inputs: &[Spec], in_backward: bool) -> bool {
        self.note_phase(in_backward);
        !self.faulty_graphs.contains(&graph)
            && self.is_first(FxBuildHasher.hash_one((graph, inputs)))
    }

    /// Counts a comparison that found a difference.
    pub fn blame_graph(&mut self, graph: u64, finding: Finding) {
        self.faulty_graphs.insert(graph);
        self.ledger.tally(COMPILED, None);
        if !self.ignored.contains(&finding.place.op) {
            self.report(finding);
        }
    }

    /// Counts a comparison that found none.
    pub fn pass(&mut self, name: &str) {
        self.ledger.tally(name, None);
    }

    /// Adds a finding.
    pub fn report(&mut self, finding: Finding) {
        self.ledger.add(finding);
    }

    /// Adds a finding about a checkpoint, and says whether it counts.
    pub(crate) fn report_divergence(&mut self, finding: &Finding) -> bool {
        // A faulty kernel that makes the two runs differ has its own finding.
        let is_echo = finding.cause == "nondeterministic" && self.ledger.has_culprits();
        let counts = !is_echo && self.covers(&finding.place.op);
        if counts {
            self.ledger.add(finding.clone());
        }
        counts
    }

    /// A forward that follows a backward gets the costlier checks afresh.
    fn note_phase(&mut self, in_backward: bool) {
        if std::mem::replace(&mut self.was_in_backward, in_backward) && !in_backward {
            self.signatures.clear();
        }
    }

    /// Whether this is the step's first call with this signature.
    fn is_first(&mut self, signature: u64) -> bool {
        if self.signatures.len() >= SIGNATURES_KEPT {
            self.signatures.clear();
        }
        self.signatures.insert(signature)
    }
}
