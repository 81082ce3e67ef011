//! PyTorch as the tape's [`Backend`].

use std::any::Any;
use std::sync::{Arc, Weak};

use lowtide_fp8::Blocks;
use lowtide_ops::Rule;
use lowtide_plan::Form;
use lowtide_tape::{Backend, Borrowed, Codec, Comparison, Mover, OpRun, Site, StorageKey};
use lowtide_text::{OpSite, ReplayCause};
use pyo3::intern;
use pyo3::prelude::*;
use smallvec::SmallVec;

use crate::arguments::Template;
use crate::backend_state::{BackendState, LastSettings};
use crate::buffer::{Buffer, Source};
use crate::bytes;
use crate::checksums::{self, Digest, Pages};
use crate::custom::{Standings, rehearsal};
use crate::devices::Device;
use crate::dispatch::Invocation;
use crate::interner::Interner;
use crate::norms::Statistics;
use crate::offload::{Lent, Outlet, TorchMover};
use crate::operators::{Operator, Operators};
use crate::sites::Sites;
use crate::tensors::{
    Kind, Kinds, attribute_of, base_of, bytes_of, each_tensor, is_parameter, is_sole_reference,
    requires_grad, storage_of,
};
use crate::tiles::Program;
use crate::torch::bindings;
use crate::updates::UpdateHooks;

/// A storage among an op's results.
pub struct Made {
    /// Its place among the tensors returned.
    pub index: usize,
    pub bytes: u64,
    pub kind: Arc<Kind>,
}

/// How to run an op again.
pub enum Call {
    /// `empty` and its relatives.
    Allocate { bytes: u64, kind: Arc<Kind> },
    /// Stores a mask of this kind as `bytes` bytes of bits, or the reverse.
    Bits { packs: bool, bytes: u64, kind: Arc<Kind> },
    /// Stores floats of this kind as FP8 in `bytes` bytes, or the reverse.
    Quantize { packs: bool, bytes: u64, blocks: Blocks, kind: Arc<Kind> },
    /// Runs a chain of row-wise ops, a tile at a time.
    Sweep(Arc<Program>),
    /// A batch norm, which need not find its statistics again.
    Normalize(Arc<Run>, Statistics),
    /// Any other op. Calls that are alike share one record.
    Run(Arc<Run>),
}

/// A call of an operator, without its storages.
pub struct Run {
    pub operator: Arc<Operator>,
    pub template: Template,
    pub state: BackendState,
    pub made: SmallVec<[Made; 2]>,
    /// For each input, whether the op changes it.
    pub writes: SmallVec<[bool; 8]>,
}

impl Run {
    fn is_same(&self, py: Python<'_>, other: &Run) -> bool {
        let facts = |made: &Made| (made.index, made.bytes, Arc::as_ptr(&made.kind));
        Arc::ptr_eq(&self.operator, &other.operator)
            && self.state.is_same(&other.state)
            && self.made.iter().map(facts).eq(other.made.iter().map(facts))
            && self.writes == other.writes
            && self.template.is_same(py, &other.template)
    }
}

#[derive(Clone)]
pub enum Checksum {
    Host(u64),
    Device(Digest),
}

/// Caches of facts about Python objects.
#[derive(Default)]
pub struct Torch {
    pub operators: Operators,
    pub kinds: Kinds,
    pub sites: Sites,
    pub settings: LastSettings,
    pages: Pages,
    runs: Interner<Run>,
    /// The open block's device, if the allocator's hook counts its bytes.
    pub watched: Option<lowtide_hooks::Device>,
    /// There is no allocator hook, so every new storage has to be reported to the gauge.
    pub counts_results: bool,
    /// The limit is a total, so NumPy and shared memory count although no allocator made them.
    pub counts_foreign: bool,
    /// Autograd's id of the backward that unpacked last.
    pub graph_task: Option<i64>,
    pub update_hooks: UpdateHooks,
    pub standings: Standings,
    /// The mode that runs calls while one is being rehearsed.
    pub rehearsal: Option<Py<PyAny>>,
    /// The open block's, unless it has nowhere to move anything.
    pub mover: Option<Box<TorchMover>>,
    /// The latest block's.
    pub outlet: Weak<Outlet>,
}

impl Torch {
    /// The storages of the gradients that `leaves` have now.
    pub fn gradient_storages<'py>(
        &mut self,
        leaves: &[Bound<'py, PyAny>],
    ) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let mut storages = Vec::new();
        for leaf in leaves {
            self.update_hooks.look_at(leaf)?;
            let gradient = attribute_of(leaf, intern!(leaf.py(), "grad"))?;
            if !gradient.is_none() {
                storages.extend(self.kinds.take_apart(&gradient)?.map(|parts| parts.storage));
            }
        }
        Ok(storages)
    }

    /// Without an allocator hook, this is how the gauge learns of backward's results.
    pub fn count_gradients(&mut self, leaves: &[Bound<'_, PyAny>]) -> PyResult<()> {
        let leaves = if self.counts_results { leaves } else { &[] };
        self.gradient_storages(leaves)?.iter().try_for_each(count_storage)
    }

    /// `digest` is that of its arguments.
    pub fn call(&mut self, py: Python<'_>, digest: lowtide_units::Digest, run: Run) -> Call {
        Call::Run(self.runs.intern(digest, run, |known, run| known.is_same(py, run)))
    }

    /// What the replay that is about to run reads in place of its offloaded inputs.
    pub fn take_lent(&mut self) -> Lent {
        self.mover.as_mut().map(|it| std::mem::take(&mut it.lent)).unwrap_or_default()
    }

    fn run_again(
        &mut self,
        py: Python<'_>,
        (run, statistics): (&Run, Option<&Statistics>),
        inputs: &[&Buffer],
    ) -> PyResult<Vec<Buffer>> {
        let (torch, Run { operator, template, state, made, writes }) = (bindings(py)?, run);
        let lent = self.take_lent();
        state.reinstate(py, |generator| {
            let storages =
                inputs.iter().zip(writes).map(|(it, &w)| lent.for_storage(it.acquire(py, w)?));
            let storages = storages.collect::<PyResult<SmallVec<[_; 4]>>>()?;
            let (args, kwargs) =
                template.fill(py, &storages, generator, operator.rule.is_compound)?;
            let func = operator.object.bind(py);
            let call = Invocation { func, args: &args, kwargs: Some(&kwargs) };
            let plainly = || match statistics {
                Some(statistics) => statistics.normalize(&args),
                None => operator.run.bind(py).call(&args, Some(&kwargs)),
            };
            let result = match &self.rehearsal {
                Some(mode) => mode.bind(py).call_method1("run", (func, &args, &kwargs)),
                None => crate::audit::replay(call, plainly),
            }?;
            let mut tensors = SmallVec::<[_; 4]>::new();
            each_tensor(torch, &result, &mut |tensor| {
                tensors.push(tensor.clone());
                Ok(())
            })?;
            let take = |made: &Made| match tensors.get(made.index).map(storage_of) {
                Some(Ok(storage)) if bytes_of(&storage)? == made.bytes => {
                    self.made(storage, made.bytes, &made.kind).map(Some)
                }
                _ => Ok(None),
            };
            // The tape notices that a result is missing, and says whose it is.
            let buffers = made.iter().map(take).map_while(Result::transpose);
            let mut buffers = buffers.collect::<PyResult<Vec<_>>>()?;
            self.vouch_for_workspace(py, &operator.rule, made, &mut buffers)?;
            Ok(buffers)
        })
    }

    /// A workspace has bytes that are never written, and backward may write to it. So it takes for
    /// its checksum that of the results before it, now that the op has just `made` the `buffers`.
    pub fn vouch_for_workspace<'a>(
        &mut self,
        py: Python<'_>,
        rule: &Rule,
        made: &[Made],
        buffers: impl IntoIterator<Item = &'a mut Buffer>,
    ) -> PyResult<()> {
        let Some(index) = rule.workspace else { return Ok(()) };
        let mut results = Vec::new();
        for (made, buffer) in made.iter().zip(buffers) {
            if made.index == index {
                let checksum = self.joint_checksum(py, &results, &buffer.kind.device)?;
                buffer.stand_in = Some(Box::new(checksum));
            }
            results.push(buffer.storage.bind(py).clone());
        }
        Ok(())
    }

    /// Of storages that have just been written on the current stream.
    fn joint_checksum(
        &mut self,
        py: Python<'_>,
        storages: &[Bound<'_, PyAny>],
        device: &Arc<Device>,
    ) -> PyResult<Checksum> {
        if device.is_cpu {
            let each = storages.iter().map(bytes::checksum).collect::<PyResult<Vec<_>>>()?;
            return Ok(Checksum::Host(lowtide_units::Digest::of(each).0));
        }
        let torch = bindings(py)?;
        let joined = torch.helper(py, &torch.join_checksums, (storages,))?;
        self.pages.digest(&joined, bytes_of(&joined)?, device).map(Checksum::Device)
    }

    pub fn made(
        &self,
        storage: Bound<'_, PyAny>,
        bytes: u64,
        kind: &Arc<Kind>,
    ) -> PyResult<Buffer> {
        if self.counts_results {
            count_storage(&storage)?;
        }
        Buffer::new(storage, bytes, kind.clone())
    }
}

pub fn count_storage(storage: &Bound<'_, PyAny>) -> PyResult<()> {
    let torch = bindings(storage.py())?;
    torch.helper(storage.py(), &torch.count_storage, (storage,)).map(drop)
}

impl Backend for Torch {
    type Tensor = Source;
    type Buffer = Buffer;
    type Call = Call;
    type Checksum = Checksum;
    /// The two checksums.
    type Pending = [Digest; 2];
    type Error = PyErr;

    fn borrow(&mut self, source: &Source) -> PyResult<Borrowed<Buffer>> {
        Python::attach(|py| {
            let (tensor, storage) = (source.tensor.bind(py), source.storage.bind(py));
            let base = &base_of(tensor)?;
            let torch = bindings(py)?;
            let is_weight = is_parameter(torch, base)?;
            let buffer = Buffer::borrowed(py, source, is_weight)?;
            let volatile = !storage.call_method0(intern!(py, "resizable"))?.is_truthy()?;
            if volatile && self.counts_foreign {
                count_storage(storage)?;
            }
            let needs_grad = requires_grad(base)?;
            if needs_grad && !source.kind.device.is_cpu {
                self.update_hooks.look_at(base)?;
            }
            Ok(Borrowed { buffer, needs_grad, is_weight, volatile })
        })
    }

    /// PyTorch holds a reference to a storage's Python object for as long as any tensor uses the
    /// storage. `lowtide._compat.selftest` checks that it does.
    fn is_private(&mut self, buffer: &Buffer) -> bool {
        buffer.originals.release_unreachable(&mut self.kinds, &buffer.storage);
        is_sole_reference(&buffer.storage)
    }

    fn changed(&mut self, buffer: &Buffer) -> PyResult<Option<ReplayCause>> {
        Python::attach(|py| buffer.changed(py))
    }

    fn note_use(&mut self, buffer: &Buffer, writes: bool) -> PyResult<()> {
        Python::attach(|py| buffer.note_use(py, writes))
    }

    fn is_capturing(&mut self, buffer: &Buffer) -> PyResult<bool> {
        let device = &buffer.kind.device;
        Ok(device.is_cuda && Python::attach(|py| device.is_capturing(py))?)
    }

    fn copy(&mut self, buffer: &Buffer) -> PyResult<Buffer> {
        Python::attach(|py| {
            let mut copy = self.made(buffer.copy_storage(py)?, buffer.bytes, &buffer.kind)?;
            copy.stand_in = buffer.stand_in.clone();
            Ok(copy)
        })
    }

    fn run(&mut self, call: &Call, inputs: &[&Buffer]) -> PyResult<Vec<Buffer>> {
        Python::attach(|py| {
            let torch = bindings(py)?;
            torch.unseen(py, || match call {
                Call::Allocate { bytes, kind } => {
                    Ok(vec![self.made(kind.allocate(py, *bytes)?, *bytes, kind)?])
                }
                Call::Bits { packs, bytes, kind } => inputs[0].on_own_stream(py, || {
                    let source = inputs[0].storage.bind(py);
                    let result = match (kind.device.is_cpu, packs) {
                        (true, true) => bytes::pack(source, kind, *bytes)?,
                        (true, false) => bytes::unpack(source, kind, *bytes)?,
                        (false, true) => Some(torch.helper(py, &torch.pack_booleans, (source,))?),
                        (false, false) => {
                            Some(torch.helper(py, &torch.unpack_booleans, (source,))?)
                        }
                    };
                    result.into_iter().map(|storage| self.made(storage, *bytes, kind)).collect()
                }),
                Call::Quantize { packs, bytes, blocks, kind } => {
                    inputs[0].on_own_stream(py, || {
                        let helper =
                            if *packs { &torch.quantize_floats } else { &torch.restore_floats };
                        let sizes = (blocks.elements, blocks.count(), Blocks::WIDTH);
                        let storage = torch.helper(
                            py,
                            helper,
                            (&inputs[0].storage, kind.empty(py), sizes),
                        )?;
                        Ok(vec![self.made(storage, *bytes, kind)?])
                    })
                }
                Call::Sweep(program) => program.run(py, self, inputs),
                Call::Normalize(run, it) => self.run_again(py, (run, Some(it)), inputs),
                Call::Run(run) => self.run_again(py, (run, None), inputs),
            })
        })
    }

    fn rehearse(&mut self, call: &Call, inputs: &[&Buffer]) -> PyResult<Option<Vec<Buffer>>> {
        Python::attach(|py| rehearsal::rehearse(py, self, call, inputs))
    }

    fn scramble(&mut self, buffer: &Buffer) -> PyResult<()> {
        Python::attach(|py| rehearsal::scramble(py, buffer))
    }

    fn codec(&mut self, buffer: &Buffer, form: Form) -> Option<Codec<Call>> {
        match form {
            Form::Bits => buffer.bits_codec(),
            Form::Fp8 => buffer.fp8_codec(),
            Form::Tensor | Form::Host => None,
        }
    }

    fn key(&self, buffer: &Buffer) -> StorageKey {
        StorageKey(buffer.storage.as_ptr() as usize)
    }

    fn checksum(&mut self, buffer: &Buffer) -> PyResult<Checksum> {
        if let Some(checksum) = &buffer.stand_in {
            return Ok(Checksum::clone(checksum));
        }
        Python::attach(|py| {
            let (storage, device) = (buffer.storage.bind(py), &buffer.kind.device);
            if device.is_cpu {
                return bytes::checksum(storage).map(Checksum::Host);
            }
            let digest = || self.pages.digest(storage, buffer.bytes, device);
            buffer.on_own_stream(py, digest).map(Checksum::Device)
        })
    }

    fn verify(
        &mut self,
        buffer: &Buffer,
        expected: &Checksum,
    ) -> PyResult<Comparison<Self::Pending>> {
        Ok(match (self.checksum(buffer)?, expected) {
            (Checksum::Host(found), Checksum::Host(expected)) if found == *expected => {
                Comparison::Same
            }
            (Checksum::Device(found), Checksum::Device(expected)) => {
                Comparison::Later([found, expected.clone()])
            }
            _ => Comparison::Different,
        })
    }

    fn first_mismatch(&mut self, pending: &[Self::Pending]) -> PyResult<Option<usize>> {
        Python::attach(|py| checksums::first_mismatch(py, pending))
    }

    fn mover(&mut self) -> Option<&mut dyn Mover<Torch>> {
        Some(self.mover.as_deref_mut()?)
    }

    fn note_recorded(&mut self, op: OpRun) {
        crate::profile::note_recorded(std::ptr::from_ref(self).addr(), op);
    }

    fn watch_replay(&mut self, ops: impl Iterator<Item = OpRun>) -> Option<Box<dyn Any>> {
        crate::profile::watch_replay(std::ptr::from_ref(self).addr(), ops)
    }

    fn describe(&self, site: Site) -> OpSite {
        OpSite {
            op: self.operators.name(site.op).to_owned(),
            line: self.sites.line(site),
            module: self.module_name(site.module),
        }
    }

    fn module_name(&self, module: u32) -> Option<String> {
        self.sites.module_name(module)
    }
}
