//! `lowtide check`: the verdict on each case, the table, the JSON and the exit status.

mod evidence;
mod rows;
mod verdict;

use serde::{Serialize, Serializer};

pub use evidence::{Comparison, Evidence, SkipCause, Step, Transfers, Unconverted};
pub use verdict::{Judgement, Verdict, judge, limit_for};

use crate::table::table;

/// Rises when a field of the JSON is removed or changes its meaning.
const FORMAT: u32 = 1;

/// The cases that have run so far on one device.
#[derive(Debug, Serialize)]
pub struct Check {
    device: String,
    size: String,
    #[serde(serialize_with = "as_object")]
    versions: Vec<(String, String)>,
    cases: Vec<Case>,
}

#[derive(Debug, Serialize)]
struct Case {
    name: String,
    #[serde(flatten)]
    judgement: Judgement,
    evidence: Evidence,
}

fn as_object<S: Serializer>(pairs: &[(String, String)], to: S) -> Result<S::Ok, S::Error> {
    to.collect_map(pairs.iter().map(|(name, value)| (name, value)))
}

impl Check {
    /// Begins a check with models of this `size`. The `versions` are shown in their order.
    pub fn new(device: String, size: String, versions: Vec<(String, String)>) -> Check {
        Check { device, size, versions, cases: Vec::new() }
    }

    /// The title, and the head of the table.
    pub fn opening(&self) -> String {
        format!("lowtide check on {}, with {} models\n\n{}", self.device, self.size, rows::header())
    }

    /// Judges a case, and returns its rows.
    pub fn add(&mut self, name: String, evidence: Evidence) -> String {
        let judgement = judge(&evidence);
        let text = rows::case(&name, &evidence, &judgement);
        self.cases.push(Case { name, judgement, evidence });
        text
    }

    fn with(&self, verdict: Verdict) -> impl Iterator<Item = &Case> {
        self.cases.iter().filter(move |case| case.judgement.verdict == verdict)
    }

    fn skipped_for(&self, wanted: SkipCause) -> bool {
        let fits =
            |it: &Case| matches!(it.evidence, Evidence::Skipped { cause, .. } if cause == wanted);
        self.cases.iter().any(fits)
    }

    /// 1 after a fault, 2 if nothing was proved, and otherwise 0.
    pub fn status(&self) -> u8 {
        let trains = |case: &Case| matches!(case.evidence, Evidence::Trained { .. });
        // A sound checksum is no pass when the models that were asked for proved nothing.
        let needs_a_model = self.cases.iter().any(trains)
            || self.skipped_for(SkipCause::Failed)
            || self.skipped_for(SkipCause::OutOfMemory);
        let mut finished = self.with(Verdict::Passed).chain(self.with(Verdict::Measured));
        if self.with(Verdict::Fault).next().is_some() {
            1
        } else if finished.any(|case| trains(case) || !needs_a_model) {
            0
        } else {
            2
        }
    }

    /// The count of each verdict, what to do next, and the versions.
    pub fn closing(&self) -> String {
        let counts = [
            (Verdict::Passed, "passed"),
            (Verdict::Fault, "failed"),
            (Verdict::Unproved, "unproved"),
            (Verdict::Measured, "measured"),
            (Verdict::Skipped, "skipped"),
        ]
        .map(|(verdict, word)| (self.with(verdict).count(), word));
        let counts = counts.iter().filter(|(count, _)| *count > 0);
        let counts: Vec<_> = counts.map(|(count, word)| format!("{count} {word}")).collect();
        let faulty: Vec<_> = self.with(Verdict::Fault).map(|case| case.name.as_str()).collect();
        let conclusion = match self.status() {
            0 => "No fault of lowtide's was found.".into(),
            1 => format!(
                "lowtide is at fault.\nhelp: paste all of this into a bug report; to see it again, \
                 run `lowtide check --device {} --only {}`",
                self.device,
                faulty.join(",")
            ),
            _ if self.skipped_for(SkipCause::OutOfMemory) => {
                "Nothing was proved.\nhelp: free some memory on the device, or choose another"
                    .into()
            }
            _ => "Nothing was proved.\nhelp: choose other cases, or another device".into(),
        };
        let versions = self.versions.iter().map(|(name, value)| vec![name.clone(), value.clone()]);
        format!("{}. {conclusion}\n\nVersions\n{}", counts.join(", "), table(versions, &[]))
    }

    /// Everything, as one document.
    pub fn to_json(&self) -> serde_json::Result<String> {
        #[derive(Serialize)]
        struct Document<'a> {
            format: u32,
            status: u8,
            #[serde(flatten)]
            check: &'a Check,
        }
        serde_json::to_string_pretty(&Document {
            format: FORMAT,
            status: self.status(),
            check: self,
        })
    }
}
