//! The summary of all the steps of a script.

use std::cmp::Reverse;

use crate::note::{Note, Notes};
use crate::offloaded::Offloading;
use crate::size::{Bytes, LimitKind};
use crate::step::StepSummary;
use crate::table::table;
use crate::tiled::Tiled;

/// Adds up steps, in memory that does not grow with their number.
#[derive(Default)]
pub struct Tally {
    steps: u64,
    failed: u64,
    overshot: u64,
    quantized: u64,
    /// The steps that were tiled to the same bits, and those whose products were tiled too.
    tiled: [u64; 2],
    /// For each line at which tiling began, the most that one step tiled there.
    chains: Vec<Tiled>,
    recomputed_ops: u64,
    plain_peak: Bytes,
    /// The lowest and the highest that a step had.
    limits: Option<(Bytes, Bytes)>,
    /// The step with the highest peak.
    highest: Option<StepSummary>,
    /// Of the last step that finished, since the first ones are cautious.
    slowdown: Option<f64>,
    /// Likewise, but with the most bytes of any step.
    offloading: Offloading,
    notes: Vec<Note>,
    /// What the last out-of-memory error said, unless a step has finished since.
    failure: String,
}

impl Tally {
    /// Counts a step, which may have ended in an exception.
    pub fn add(&mut self, step: &StepSummary, failed: bool) {
        self.steps += 1;
        self.failed += u64::from(failed);
        self.overshot += u64::from(!failed && step.overshoot() > Bytes::ZERO);
        self.quantized += u64::from(step.quantized.as_ref().is_some_and(|it| !it.is_empty()));
        let is_inexact = step.tiled.iter().any(|it| it.is_product);
        self.tiled[usize::from(is_inexact)] += u64::from(!step.tiled.is_empty());
        for chain in &step.tiled {
            let is_alike = |it: &Tiled| {
                (&it.site.line, it.width, it.is_product)
                    == (&chain.site.line, chain.width, chain.is_product)
            };
            match self.chains.iter().position(is_alike) {
                Some(at) if self.chains[at].bytes > chain.bytes => {}
                Some(at) => self.chains[at] = chain.clone(),
                None => self.chains.push(chain.clone()),
            }
        }
        self.recomputed_ops += step.recomputed_ops;
        self.plain_peak = self.plain_peak.max(step.plain_peak);
        if let Some(limit) = step.limit {
            let (lowest, highest) = self.limits.unwrap_or((limit, limit));
            self.limits = Some((lowest.min(limit), highest.max(limit)));
        }
        self.offloading.held.raise_to(step.offloading.held);
        if !failed {
            self.offloading = Offloading { held: self.offloading.held, ..step.offloading };
            self.slowdown = Some(step.slowdown);
            self.failure.clear();
        }
        for note in &step.notes {
            let is_alike = |known: &Note| match (known, note) {
                (Note::CompiledWhole(_), Note::CompiledWhole(_)) => true,
                (Note::MadeWhole(known, _), Note::MadeWhole(reader, _)) => known == reader,
                (Note::NotOffloaded(_), Note::NotOffloaded(_)) => true,
                _ => known == note,
            };
            if !self.notes.iter().any(is_alike) {
                self.notes.push(note.clone());
            }
        }
        if self.highest.as_ref().is_none_or(|highest| highest.peak < step.peak) {
            self.highest = Some(step.clone());
        }
    }

    /// Keeps the headline, the place and the remedies of an out-of-memory error's `message`.
    pub fn note_failure(&mut self, message: &str) {
        let place = message.lines().take_while(|line| !line.starts_with("held "));
        let remedies = message.lines().skip_while(|line| !line.starts_with("help:"));
        let lines = place.chain(remedies.take_while(|line| !line.starts_with("note:")));
        self.failure = lines.flat_map(|line| ["\n", line]).collect();
    }

    /// A few lines, headed by `title`.
    pub fn render(&self, title: &str) -> String {
        let Some(highest) = &self.highest else {
            return format!(
                "{title}: no training step was seen in this process\nhelp: a step is a call of an nn.Module with \
                 gradients on, from code that is not compiled, and then a backward; mark any other \
                 kind with `with lowtide.Budget(...):`"
            );
        };
        let rows = self.figures().into_iter().map(|(name, text)| vec![name, text]);
        let (rows, notes) = (table(rows, &[]), Notes(&self.notes));
        let (count, device, failure) = (steps(self.steps), &highest.device, &self.failure);
        format!("{title}: {count} on {device}\n{rows}{notes}{failure}")
    }

    /// How many steps there were.
    pub fn steps(&self) -> u64 {
        self.steps
    }

    /// Whether none of them ended in an exception.
    pub fn have_all_finished(&self) -> bool {
        self.failed == 0
    }

    /// The levels of the device's memory that a chart should mark. An extra limit is not one.
    pub fn marks(&self) -> Vec<(String, u64)> {
        let total = self.highest.iter().filter(|step| step.kind == LimitKind::Total);
        let plain_peak = self.have_all_finished().then_some(self.plain_peak);
        let marks = total.flat_map(|it| [("limit", it.limit), ("plain peak", plain_peak)]);
        marks.filter_map(|(name, bytes)| Some((name.into(), bytes?.0))).collect()
    }

    /// The size and a description of what was tiled, the largest first.
    pub fn tiled(&self) -> Vec<(u64, String)> {
        let rows = self.chains.iter().map(|it| (it.bytes.0, it.describe().join(", ")));
        let mut rows: Vec<_> = rows.collect();
        rows.sort_by_key(|row| Reverse(row.0));
        rows
    }

    /// The rows of the summary, which a profile's page and file show too.
    pub fn figures(&self) -> Vec<(String, String)> {
        let Some(highest) = &self.highest else { return Vec::new() };
        let row = |name: &str, text: String| (name.to_owned(), text);
        let limit = match (self.limits, highest.limit) {
            // That of "auto" moves a little from step to step.
            (Some((least, most)), _) if least < most - most / 8 => format!("{least} to {most}"),
            (_, Some(limit)) => limit.to_string(),
            (_, None) => "as low as possible".into(),
        };
        let share = 100.0 * highest.peak.share_of(self.plain_peak);
        let (peak, plain) = (highest.peak, self.plain_peak);
        let peak = match self.failed {
            0 => format!("{peak}, {share:.0}% of the plain peak ({plain})"),
            _ => format!("{peak}; the plain peak is at least {plain}"),
        };
        let mut rows = vec![
            row("limit", format!("{limit}, {}", highest.kind)),
            row("peak", peak),
            row("recomputed", format!("{} ops", self.recomputed_ops)),
        ];
        rows.extend(self.offloading.rows().into_iter().map(|(name, text)| row(name, text)));
        if let Some(slowdown) = self.slowdown {
            // The estimate counts repeated work, not that a product is slower on few rows.
            let more = if self.tiled[1] > 0 { ", and more if its tiles were small" } else { "" };
            let percent = 100.0 * slowdown;
            rows.push(row("slowdown", format!("about {percent:+.0}% in the last step{more}")));
        }
        for (name, count) in [
            ("tiled", self.tiled[0]),
            ("tiled inexactly", self.tiled[1]),
            ("quantized to FP8", self.quantized),
            ("OVERSHOOT", self.overshot),
            ("FAILED", self.failed),
        ] {
            rows.extend((count > 0).then(|| row(name, format!("in {}", steps(count)))));
        }
        rows
    }
}

fn steps(count: u64) -> String {
    format!("{count} step{}", if count == 1 { "" } else { "s" })
}
