//! One call of PyTorch's checkpoint, from its first run to the end of its backward.

use super::{Action, Ending, Region, Seen, Stream, Watch};
use crate::{Audit, Finding, Place, Site, Tensor};

/// A run that has begun.
struct Running {
    start: u64,
    /// A digest of the state of Python's and NumPy's generators then.
    generators: isize,
    delivered: usize,
}

/// Is told what the call does, and reports to the [`Audit`] what is wrong with it.
#[derive(Default)]
pub struct Checkpoint {
    is_reentrant: bool,
    running: Option<Running>,
    first: Option<Region>,
    second: Option<Stream>,
    finding: Option<Finding>,
}

impl Checkpoint {
    /// The name under which its own events are listed.
    pub const NAME: &str = "torch.utils.checkpoint";

    /// A call that has not run yet.
    pub fn new(is_reentrant: bool) -> Checkpoint {
        Checkpoint { is_reentrant, ..Checkpoint::default() }
    }

    /// Whether a run has begun and not ended.
    pub fn is_running(&self) -> bool {
        self.running.is_some()
    }

    /// A run begins. Returns whether it is a reentrant replay, which makes its own autograd nodes.
    pub fn begin(&mut self, watch: &mut Watch, entry: Site, generators: isize) -> bool {
        let start = watch.begin(entry, self.first.is_some());
        self.running = Some(Running { start, generators, delivered: 0 });
        self.is_reentrant && self.first.is_some()
    }

    /// The run saves a tensor for backward or, if it is reentrant, returns it. Gives its number.
    pub fn deliver(&mut self, watch: &mut Watch, site: Site, tensor: Option<Seen>) -> usize {
        let Some(running) = &mut self.running else { return 0 };
        watch.note(Action::Deliver, site, Vec::from_iter(tensor), Some(running.start));
        running.delivered += 1;
        running.delivered - 1
    }

    /// The run ends. A replay is judged, unless the state of the `generators` could not be read.
    pub fn end(
        &mut self,
        audit: &mut Audit,
        watch: &mut Watch,
        ending: Ending<'_>,
        is_selective: bool,
        generators: Option<isize>,
    ) {
        let Some(running) = self.running.take() else { return };
        let Some(mut stream) = watch.end(running.start) else { return };
        let Some(generators) = generators else { return };
        stream.is_selective = is_selective;
        stream.draws_on_host = generators != running.generators;
        let Some(first) = &self.first else {
            self.first = Some(Region { first: stream, is_reentrant: self.is_reentrant });
            return;
        };
        let finding = first.judge(&stream, ending);
        self.second = Some(stream);
        self.report(audit, finding);
    }

    /// Backward takes the saved tensor with this number from the replay.
    pub fn unpacked<T: Tensor>(
        &mut self,
        audit: &mut Audit,
        watch: &mut Watch,
        number: usize,
        tensor: &T,
    ) -> Result<(), T::Error> {
        if let (Some(first), Some(second), None) = (&self.first, &self.second, &self.finding)
            && watch.is_written_since(tensor, second.start)?
        {
            self.report(audit, first.judge_unpacked(second, number, &watch.see(tensor, true)?));
        }
        Ok(())
    }

    /// The first run is over, and no argument needs a gradient.
    pub fn never_replays(&mut self, audit: &mut Audit) {
        self.report(audit, self.first.as_ref().and_then(Region::judge_frozen));
    }

    /// The caller holds a key-value cache with tokens in it, and has not passed it in.
    pub fn lacks_cache(&mut self, audit: &mut Audit, place: Place) {
        self.report(audit, Some(Region::withheld_cache(place)));
    }

    /// What to add to an exception with this message that came out of the call's backward.
    pub fn explain(&mut self, audit: &mut Audit, watch: &Watch, message: &str) -> Option<String> {
        if let (Some(first), None) = (&self.first, &self.finding)
            && message.contains("modified by an inplace operation")
        {
            let finding = match &self.second {
                Some(second) => first.judge_complaint(second, message),
                None => first.judge_refusal(|id| watch.history(id)),
            };
            self.report(audit, finding);
        }
        self.finding.as_ref().map(Finding::to_string)
    }

    fn report(&mut self, audit: &mut Audit, finding: Option<Finding>) {
        if let Some(finding) = finding
            && audit.report_divergence(&finding)
        {
            self.finding = Some(finding);
        }
    }
}
