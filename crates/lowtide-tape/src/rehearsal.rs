//! A second run of a call that has just run, to see whether it repeats.

use lowtide_plan::{Input, ValueId};
use smallvec::SmallVec;

use crate::backend::{Backend, Comparison, Done};
use crate::store::Store;

/// A call that is not on record yet.
pub struct Rehearsal<'a, B: Backend> {
    /// What to run.
    pub call: &'a B::Call,
    /// What it read, all resident.
    pub inputs: &'a [Input],
    /// What it made: the new versions of what it overwrote, and then its fresh results.
    pub outputs: &'a [Option<ValueId>],
    /// The inputs that it found unwritten.
    pub blank: &'a [ValueId],
}

impl<B: Backend> Rehearsal<'_, B> {
    /// Buffers for the inputs that the call overwrites. An earlier version that was made again
    /// for this gives up its own.
    pub(crate) fn writable(
        &self,
        backend: &mut B,
        store: &mut Store<B>,
    ) -> Done<Vec<B::Buffer>, B> {
        let mut writable = Vec::new();
        for id in self.inputs.iter().filter(|input| input.overwritten).map(|input| input.value) {
            let buffer = match store.buffer(id) {
                Some(buffer) if store.is_root(id) => Some(backend.copy(buffer)?),
                _ => store.take_buffer(id),
            };
            let buffer = buffer.expect("a rehearsal's inputs are resident");
            if self.blank.contains(&id) {
                backend.scramble(&buffer)?;
            }
            writable.push(buffer);
        }
        Ok(writable)
    }

    /// The buffers that stand for the outputs; none if the run proves nothing.
    pub(crate) fn run(
        &self,
        backend: &mut B,
        store: &Store<B>,
        writable: Vec<B::Buffer>,
    ) -> Done<Vec<B::Buffer>, B> {
        let mut next_writable = writable.iter();
        let buffers = self.inputs.iter().map(|input| match input.overwritten {
            true => next_writable.next(),
            false => store.buffer(input.value),
        });
        let buffers: Option<Vec<_>> = buffers.collect();
        let fresh = backend.rehearse(self.call, &buffers.expect("its inputs are resident"))?;
        Ok(fresh.map_or_else(Vec::new, |fresh| writable.into_iter().chain(fresh).collect()))
    }
}

/// For each of `outputs`, whether its twin among `results` has the same bytes.
pub(crate) fn compare<B: Backend>(
    backend: &mut B,
    store: &Store<B>,
    outputs: &[Option<ValueId>],
    results: Vec<B::Buffer>,
) -> Done<SmallVec<[bool; 8]>, B> {
    let mut results = results.into_iter();
    let mut repeats =
        |output: Option<ValueId>| match (results.next(), output.and_then(|id| store.buffer(id))) {
            (Some(second), Some(first)) => {
                let expected = backend.checksum(first)?;
                has_checksum(backend, &second, &expected)
            }
            _ => Ok(false),
        };
    outputs.iter().map(|&output| repeats(output)).collect()
}

/// Whether `buffer` matches `expected`. This waits for the device.
pub fn has_checksum<B: Backend>(
    backend: &mut B,
    buffer: &B::Buffer,
    expected: &B::Checksum,
) -> Done<bool, B> {
    Ok(match backend.verify(buffer, expected)? {
        Comparison::Same => true,
        Comparison::Different => false,
        Comparison::Later(pending) => backend.first_mismatch(&[pending])?.is_none(),
    })
}
