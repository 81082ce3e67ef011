//! The ways in which a checkpoint goes wrong, and the words for each.

use super::{Event, Stream};
use crate::{Finding, Kind, Place, Site};

const USE_OURS: &str = "lowtide.checkpoint replays the recorded ops, so it cannot differ";

#[derive(Clone, Debug)]
pub enum Cause {
    /// The replay read something that the first run made at this site and left behind.
    CachedState(Site),
    /// The caller kept a cache from the region, because the replay would extend it again.
    CacheWithheld,
    Branch,
    /// The same line ran other kernels.
    Setting,
    PrivateGenerator,
    DefaultGenerator,
    HostGenerator,
    /// A number or an array from Python differs.
    HostValue,
    Autocast,
    /// Only one of the runs found a weight in autocast's cache.
    AutocastCache,
    /// Several regions share a cached cast, through which a plain step sums their gradients.
    SharedCast,
    /// With the write that changed it, if that was seen.
    ChangedInput(Option<Site>),
    SwappedInput,
    ChangedRequiresGrad,
    SideEffect(Site),
    WritesInput,
    /// A saved tensor is written to at this site.
    Overwritten(Site),
    EarlyStop,
    FrozenInputs,
    Recompiled,
    Nondeterministic,
}

/// Where two runs part, and why.
#[derive(Clone, Debug)]
pub struct Divergence<'a> {
    /// An event of the first run, or of the second if the first has none there.
    pub event: &'a Event,
    /// What was seen there.
    pub symptom: String,
    pub cause: Cause,
}

impl Cause {
    /// Whether it explains a difference of any size. The others are blamed only beyond rounding.
    pub fn is_definite(&self) -> bool {
        !matches!(
            self,
            Cause::Branch | Cause::Setting | Cause::Recompiled | Cause::Nondeterministic
        )
    }

    fn name(&self) -> &'static str {
        match self {
            Cause::CachedState(_) | Cause::CacheWithheld => "cached-state",
            Cause::Branch | Cause::Setting | Cause::Recompiled => "branch",
            Cause::PrivateGenerator | Cause::DefaultGenerator | Cause::HostGenerator => "generator",
            Cause::Autocast | Cause::AutocastCache | Cause::SharedCast => "autocast",
            Cause::HostValue
            | Cause::ChangedInput(_)
            | Cause::SwappedInput
            | Cause::ChangedRequiresGrad => "changed-input",
            Cause::SideEffect(_) | Cause::WritesInput => "side-effect",
            Cause::Overwritten(_) => "overwritten",
            Cause::EarlyStop => "early-stop",
            Cause::FrozenInputs => "frozen-inputs",
            Cause::Nondeterministic => "nondeterministic",
        }
    }

    fn explanation(&self) -> String {
        let at = |site: &Site| format!("{} at {}", site.op, site.location);
        let (label, detail): (_, &str) = match self {
            Cause::CachedState(site) => (
                "cached state",
                &format!("the first run kept the result of {}, and the replay used it", at(site)),
            ),
            Cause::CacheWithheld => {
                ("cached state", "the layer drops its key-value cache when it is checkpointed")
            }
            Cause::Branch => (
                "another branch",
                "a flag or attribute changed after the first run began, as eval() or a memo does",
            ),
            Cause::Setting => (
                "another branch",
                "a setting such as eval() or sdpa_kernel differs between forward and backward",
            ),
            Cause::Recompiled => ("another branch", "torch.compile chose another graph"),
            Cause::PrivateGenerator => {
                ("a generator that was not rewound", "checkpoint restores only the default one")
            }
            Cause::DefaultGenerator => (
                "a generator that was not rewound",
                "preserve_rng_state is off, or checkpoint does not save this device's state",
            ),
            Cause::HostGenerator => (
                "a generator that was not rewound",
                "the region draws from Python's random or NumPy",
            ),
            Cause::HostValue => (
                "a changed input",
                "a Python or NumPy value changed, or came from a generator that was not rewound",
            ),
            Cause::Autocast => ("autocast", "the two runs have different autocast settings"),
            Cause::AutocastCache => (
                "autocast",
                "its cache held this weight's cast in the first run, but not in the replay",
            ),
            Cause::SharedCast => (
                "autocast",
                "a plain step sums this weight's gradients through one cached cast, so it rounds differently",
            ),
            Cause::ChangedInput(Some(site)) => {
                ("a changed input", &format!("{} wrote to it before backward", at(site)))
            }
            Cause::ChangedInput(None) => {
                ("a changed input", "it was written through NumPy, a pointer or another thread")
            }
            Cause::SwappedInput => (
                "a changed input",
                "it is another tensor now, as after functional_call or a switch of adapters",
            ),
            Cause::ChangedRequiresGrad => ("a changed input", "its requires_grad was switched"),
            Cause::SideEffect(site) => {
                ("a side effect done twice", &format!("{} updates it in each run", at(site)))
            }
            Cause::WritesInput => {
                ("a side effect done twice", "the region changes its own input in place")
            }
            Cause::Overwritten(site) => {
                ("a saved tensor is overwritten", &format!("{} writes to it in place", at(site)))
            }
            Cause::EarlyStop => {
                ("early stop", "the replay ended before this op filled a tensor that it had saved")
            }
            Cause::FrozenInputs => (
                "frozen inputs",
                "a reentrant checkpoint is never replayed unless a tensor argument needs a gradient",
            ),
            Cause::Nondeterministic => ("a kernel that is not deterministic", "its inputs agree"),
        };
        format!("likely cause: {label}; {detail}")
    }

    fn help(&self) -> String {
        let remedy = match self {
            Cause::CachedState(_) => "compute it outside the region and pass it in",
            Cause::CacheWithheld => "turn the model's own gradient checkpointing off",
            Cause::Branch | Cause::Setting => "keep it as it was until backward has run",
            Cause::Recompiled => "mark varying sizes with torch._dynamo.mark_dynamic",
            Cause::PrivateGenerator | Cause::HostGenerator | Cause::HostValue => {
                "make the value outside the region and pass it in"
            }
            Cause::DefaultGenerator => "pass preserve_rng_state=True, or draw outside the region",
            Cause::Autocast => "enter autocast inside the checkpointed function",
            Cause::AutocastCache | Cause::SharedCast => "pass cache_enabled=False to autocast",
            Cause::ChangedInput(_) | Cause::SwappedInput | Cause::ChangedRequiresGrad => {
                "make that change after backward, or pass the region a copy as an argument"
            }
            Cause::SideEffect(_) => "move the update out of the region",
            Cause::WritesInput => "use the out-of-place op, or clone the input first",
            Cause::Overwritten(_) => {
                return "use the out-of-place op; a plain step raises here".into();
            }
            Cause::EarlyStop => "pass early_stop=False",
            Cause::FrozenInputs => "pass use_reentrant=False",
            Cause::Nondeterministic => {
                return "call torch.use_deterministic_algorithms(True), or leave the op out of the region".into();
            }
        };
        format!("{remedy}; {USE_OURS}")
    }

    /// A finding about the op at `place`.
    pub fn finding(&self, place: Place, symptom: &str, error: f64) -> Finding {
        Finding {
            message: format!("{symptom}\n{}", self.explanation()),
            help: self.help(),
            ..Finding::new(Kind::Recompute, self.name(), place, error)
        }
    }
}

impl Divergence<'_> {
    /// `second_entry` is the line that the replay's library ops report in place of their own.
    pub fn finding(&self, first: &Stream, second_entry: Option<&Site>, error: f64) -> Finding {
        let mut place = Place::clone(&self.event.site);
        let is_generated = place.location.starts_with("<eval_with_key>");
        let is_about_call = matches!(self.cause, Cause::FrozenInputs);
        let is_borrowed = second_entry.is_some_and(|entry| entry.location == place.location)
            && first.events.iter().all(|event| event.site.location != place.location);
        if is_generated || is_about_call || is_borrowed {
            place.location.clone_from(&first.entry.location);
        }
        let cause = match self.cause {
            Cause::Branch | Cause::Setting if is_generated => &Cause::Recompiled,
            _ => &self.cause,
        };
        let inputs = self.event.operands.iter().map(|operand| operand.spec.clone()).collect();
        Finding { inputs, ..cause.finding(place, &self.symptom, error) }
    }
}
