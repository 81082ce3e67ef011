//! An audit's account: its findings, one for each root cause, and what it could not check.

use std::collections::BTreeMap;
use std::fmt::Write;

use serde_json::json;

use crate::words::{count, counted, list};
use crate::{Finding, Kind};

const FORMAT_VERSION: u32 = 1;
/// The summary spells out no more findings than this.
const FINDINGS_SHOWN: usize = 5;

/// Why a call was not checked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Unchecked {
    /// It draws random numbers.
    Random,
    /// Nothing more precise or more trusted can compute it.
    NoReference,
    /// It is in a compiled region.
    Compiled,
    /// Rounding alone could explain almost any result.
    IllConditioned,
}

impl Unchecked {
    fn name(self) -> &'static str {
        ["random", "no reference", "compiled", "ill-conditioned"][self as usize]
    }
}

/// It grows with the number of distinct ops and causes, not with the number of steps.
#[derive(Default)]
pub struct Ledger {
    findings: Vec<Finding>,
    checked: u64,
    unchecked: BTreeMap<String, BTreeMap<Unchecked, u64>>,
    /// How many findings have been in a summary; `None` before the first.
    announced: Option<usize>,
}

/// A faulty kernel or formula is one cause wherever it is called.
fn is_same_cause(old: &Finding, new: &Finding) -> bool {
    match (old.kind, new.kind) {
        _ if old.blames_kernel() && new.blames_kernel() => old.place.op == new.place.op,
        (Kind::Formula, Kind::Formula) => old.place.op == new.place.op,
        _ => (old.cause, &old.place.location) == (new.cause, &new.place.location),
    }
}

impl Ledger {
    /// In the order in which they were first seen.
    pub fn findings(&self) -> &[Finding] {
        &self.findings
    }

    /// The calls that were compared with a reference.
    pub fn checked(&self) -> u64 {
        self.checked
    }

    /// The calls that were not, by op.
    pub fn unchecked(&self) -> impl Iterator<Item = (&str, u64)> {
        self.unchecked.iter().map(|(op, reasons)| (op.as_str(), reasons.values().sum()))
    }

    /// Counts one call of `op`.
    pub fn tally(&mut self, op: &str, skipped: Option<Unchecked>) {
        match skipped {
            None => self.checked += 1,
            Some(why) => *self.unchecked.entry(op.into()).or_default().entry(why).or_default() += 1,
        }
    }

    /// Adds a finding, or counts it under an earlier one. Returns its place in the list.
    pub fn add(&mut self, finding: Finding) -> usize {
        let known = self.findings.iter().position(|old| is_same_cause(old, &finding));
        match known {
            Some(index) => self.findings[index].count += 1,
            None => self.findings.push(finding),
        }
        known.unwrap_or(self.findings.len() - 1)
    }

    /// Whether the kernel of `op` has been found wrong.
    pub fn is_culprit(&self, op: &str) -> bool {
        self.findings.iter().any(|it| it.blames_kernel() && it.place.op == op)
    }

    /// Whether any kernel has been.
    pub fn has_culprits(&self) -> bool {
        self.findings.iter().any(Finding::blames_kernel)
    }

    /// Counts one more wrong result from a known culprit.
    pub fn repeat(&mut self, op: &str) {
        let mut known = self.findings.iter_mut();
        if let Some(finding) = known.find(|it| it.blames_kernel() && it.place.op == op) {
            finding.count += 1;
        }
    }

    /// The counts, and the findings from number `first` on.
    pub fn summary(&self, first: usize) -> String {
        let total = match self.findings.len() {
            0 => "no findings".into(),
            total => counted(total as u64, "finding"),
        };
        let mut text = format!("lowtide audit: {total}; {} checked", counted(self.checked, "op"));
        let mut reasons = BTreeMap::<Unchecked, u64>::new();
        for (why, calls) in self.unchecked.values().flatten() {
            *reasons.entry(*why).or_default() += calls;
        }
        if !reasons.is_empty() {
            let parts = reasons.iter().map(|(why, &n)| format!("{} {}", count(n), why.name()));
            let total: u64 = reasons.values().sum();
            let _ = write!(text, ", {} unchecked ({})", count(total), list(parts));
        }
        if self.checked == 0 && reasons.is_empty() && self.findings.is_empty() {
            text += "\nhelp: nothing was checked; run a step inside the block, and if you pass only=, \
                     name the ops that run, such as aten.native_batch_norm for instance_norm";
        }
        for (index, finding) in self.findings.iter().enumerate().skip(first).take(FINDINGS_SHOWN) {
            let _ = write!(text, "\n{}. {finding}", index + 1);
        }
        if let more @ 1.. = self.findings.len().saturating_sub(first + FINDINGS_SHOWN) {
            let _ = write!(text, "\nand {more} more in audit.findings");
        }
        text
    }

    /// The summary when a block ends: always the first time, and later only for new findings.
    pub fn news(&mut self) -> Option<String> {
        let before = self.announced.replace(self.findings.len());
        (before != self.announced).then(|| self.summary(before.unwrap_or(0)))
    }

    /// Everything, with a format version.
    pub fn to_json(&self) -> String {
        let unchecked = self.unchecked.iter().flat_map(|(op, reasons)| {
            reasons.iter().map(move |(why, n)| json!({"op": op, "reason": why.name(), "count": n}))
        });
        let report = json!({
            "version": FORMAT_VERSION,
            "findings": self.findings.iter().map(Finding::record).collect::<Vec<_>>(),
            "checked": self.checked,
            "unchecked": unchecked.collect::<Vec<_>>(),
        });
        format!("{report:#}")
    }
}
