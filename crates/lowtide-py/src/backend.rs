//! PyTorch as the tape's [`Backend`].

use std::sync::Arc;

use lowtide_fp8::Blocks;
use lowtide_report::{OpSite, ReplayCause};
use lowtide_tape::{Backend, Borrowed, Codec, OpClass, Reading, Site, StorageKey, Verdict};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyWeakrefMethods, PyWeakrefReference};
use smallvec::SmallVec;

use crate::ambient::{Ambient, LastSettings};
use crate::arguments::Template;
use crate::bytes;
use crate::dispatch::Invocation;
use crate::operators::{Operator, Operators};
use crate::sites::Sites;
use crate::tensors::{Kind, Kinds, bytes_of, each_tensor, storage_of, version_of};
use crate::torch::bindings;

/// A tensor argument, with what has been read off it already.
pub struct Source {
    pub tensor: Py<PyAny>,
    pub storage: Py<PyAny>,
    pub bytes: u64,
    pub kind: Arc<Kind>,
}

/// One reference to a storage.
pub struct Buffer {
    pub storage: Py<PyAny>,
    bytes: u64,
    kind: Arc<Kind>,
    /// The tensor that it was borrowed from, and that tensor's version then.
    owner: Option<(Py<PyWeakrefReference>, u64)>,
}

impl Buffer {
    pub fn new(storage: Bound<'_, PyAny>, bytes: u64, kind: Arc<Kind>) -> Buffer {
        Buffer { storage: storage.unbind(), bytes, kind, owner: None }
    }
}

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
    Convert { packs: bool, bytes: u64, kind: Arc<Kind> },
    /// Stores floats of this kind as FP8 in `bytes` bytes, or the reverse.
    Round { packs: bool, bytes: u64, blocks: Blocks, kind: Arc<Kind> },
    /// `kind` is that of any tensor on the op's device.
    Run {
        operator: Arc<Operator>,
        template: Template,
        ambient: Ambient,
        made: SmallVec<[Made; 2]>,
        kind: Arc<Kind>,
    },
}

pub enum Checksum {
    Host(u64),
    /// A tensor, so that taking it does not wait for the device.
    Device(Py<PyAny>),
}

/// Caches of facts about Python objects.
#[derive(Default)]
pub struct Torch {
    pub operators: Operators,
    pub kinds: Kinds,
    pub sites: Sites,
    pub settings: LastSettings,
    /// There is no allocator hook, so every new storage has to be reported to the gauge.
    pub counts_results: bool,
    /// The limit is a total, so NumPy and shared memory count although no allocator made them.
    pub counts_foreign: bool,
    /// The first batch norm that took its statistics from a chunk.
    pub batch_norm: Option<Site>,
}

impl Torch {
    /// The storages of the gradients that `leaves` have now.
    pub fn gradient_storages<'py>(
        &mut self,
        leaves: &[Bound<'py, PyAny>],
    ) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let mut storages = Vec::new();
        for leaf in leaves {
            let gradient = leaf.getattr(intern!(leaf.py(), "grad"))?;
            if !gradient.is_none() && self.kinds.of(&gradient)?.is_some() {
                storages.push(storage_of(&gradient)?);
            }
        }
        Ok(storages)
    }

    /// Without an allocator hook, this is how the gauge learns of backward's results.
    pub fn count_gradients(&mut self, leaves: &[Bound<'_, PyAny>]) -> PyResult<()> {
        let leaves = if self.counts_results { leaves } else { &[] };
        self.gradient_storages(leaves)?.iter().try_for_each(count_storage)
    }

    fn made(&self, storage: Bound<'_, PyAny>, bytes: u64, kind: &Arc<Kind>) -> PyResult<Buffer> {
        if self.counts_results {
            count_storage(&storage)?;
        }
        Ok(Buffer::new(storage, bytes, kind.clone()))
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
    type Pending = (Py<PyAny>, Py<PyAny>);
    type Meter = crate::host::Meter;
    type Error = PyErr;

    fn borrow(&mut self, source: &Source) -> PyResult<Borrowed<Buffer>> {
        Python::attach(|py| {
            let (tensor, storage) = (source.tensor.bind(py), source.storage.bind(py));
            let base = Some(tensor.getattr(intern!(py, "_base"))?).filter(|base| !base.is_none());
            let base = base.as_ref().unwrap_or(tensor);
            let mut buffer = Buffer::new(storage.clone(), source.bytes, source.kind.clone());
            // Inference tensors have no version.
            if let Ok(version) = version_of(base) {
                buffer.owner = Some((PyWeakrefReference::new(base)?.unbind(), version));
            }
            let volatile = !storage.call_method0(intern!(py, "resizable"))?.is_truthy()?;
            if volatile && self.counts_foreign {
                count_storage(storage)?;
            }
            let is_weight = base.get_type().is(&bindings(py)?.parameter_type);
            let needs_grad = base.getattr(intern!(py, "requires_grad"))?.is_truthy()?;
            Ok(Borrowed { buffer, needs_grad, is_weight, volatile })
        })
    }

    /// PyTorch holds a reference to a storage's Python object for as long as any tensor uses the
    /// storage. `lowtide._torch.selftest` checks that it does.
    #[allow(unsafe_code)]
    fn is_private(&self, buffer: &Buffer) -> bool {
        // SAFETY: the buffer keeps the object alive, and the tape is only used with the GIL held.
        unsafe { pyo3::ffi::Py_REFCNT(buffer.storage.as_ptr()) == 1 }
    }

    fn changed(&mut self, buffer: &Buffer) -> PyResult<Option<ReplayCause>> {
        Python::attach(|py| {
            if bytes_of(buffer.storage.bind(py))? < buffer.bytes {
                return Ok(Some(ReplayCause::InputResized));
            }
            let Some((owner, version)) = &buffer.owner else { return Ok(None) };
            let Some(owner) = owner.bind(py).upgrade() else { return Ok(None) };
            // After `tensor.data = other`, writes to the tensor no longer reach this storage.
            let modified =
                version_of(&owner)? != *version && storage_of(&owner)?.is(&buffer.storage);
            Ok(modified.then_some(ReplayCause::InputModified))
        })
    }

    fn copy(&mut self, buffer: &Buffer) -> PyResult<Buffer> {
        Python::attach(|py| {
            let torch = bindings(py)?;
            let copy = torch.helper(py, &torch.copy_storage, (&buffer.storage,))?;
            self.made(copy, buffer.bytes, &buffer.kind)
        })
    }

    fn run(&mut self, call: &Call, inputs: &[&Buffer]) -> PyResult<Vec<Buffer>> {
        Python::attach(|py| {
            let torch = bindings(py)?;
            torch.unseen(py, || match call {
                Call::Allocate { bytes, kind } => {
                    Ok(vec![self.made(kind.allocate(py, *bytes)?, *bytes, kind)?])
                }
                Call::Convert { packs, bytes, kind } => {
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
                }
                Call::Round { packs, bytes, blocks, kind } => {
                    let helper = if *packs { &torch.round_floats } else { &torch.restore_floats };
                    let sizes = (blocks.elements, blocks.count(), Blocks::WIDTH);
                    let storage =
                        torch.helper(py, helper, (&inputs[0].storage, kind.empty(py), sizes))?;
                    Ok(vec![self.made(storage, *bytes, kind)?])
                }
                Call::Run { operator, template, ambient, made, kind } => {
                    let storages: SmallVec<[_; 4]> =
                        inputs.iter().map(|it| it.storage.bind(py)).collect();
                    let is_compound =
                        matches!(operator.rule.class, OpClass::Other | OpClass::Attention);
                    let (args, kwargs) = template.fill(py, &storages, is_compound)?;
                    let func = operator.object.bind(py);
                    let call = Invocation { func, args: &args, kwargs: Some(&kwargs) };
                    let plainly = || operator.run.bind(py).call(&args, Some(&kwargs));
                    let run = || crate::audit::replay(call, plainly);
                    let result = ambient.reinstate(torch, &kind.device, py, run)?;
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
                    made.iter().map(take).map_while(Result::transpose).collect()
                }
            })
        })
    }

    fn codec(&mut self, mask: &Buffer) -> Option<Codec<Call>> {
        let Buffer { bytes: whole, kind, .. } = mask;
        let (bytes, cost) = if kind.device.is_cpu {
            (
                lowtide_codec::packed_len(*whole as usize, kind.item_bytes as usize)? as u64,
                whole / 16,
            )
        } else if kind.is_boolean && whole % 64 == 0 {
            (whole / 8, 30_000 + whole / 600)
        } else {
            return None;
        };
        let call = |packs, bytes| Call::Convert { packs, bytes, kind: kind.clone() };
        Some(Codec { pack: call(true, bytes), unpack: call(false, *whole), bytes, cost })
    }

    fn rounding(&mut self, exact: &Buffer) -> Option<Codec<Call>> {
        let Buffer { bytes: whole, kind, .. } = exact;
        let blocks = Blocks::of(*whole, kind.item_bytes).filter(|_| kind.is_float)?;
        let call = |packs, bytes| Call::Round { packs, bytes, blocks, kind: kind.clone() };
        let (bytes, cost) = (blocks.bytes(), blocks.nanos(kind.device.is_cpu));
        Some(Codec { pack: call(true, bytes), unpack: call(false, *whole), bytes, cost })
    }

    fn key(&self, buffer: &Buffer) -> StorageKey {
        StorageKey(buffer.storage.as_ptr() as usize)
    }

    fn checksum(&mut self, buffer: &Buffer) -> PyResult<Checksum> {
        Python::attach(|py| {
            if buffer.kind.device.is_cpu {
                return bytes::checksum(buffer.storage.bind(py)).map(Checksum::Host);
            }
            let torch = bindings(py)?;
            Ok(Checksum::Device(
                torch.helper(py, &torch.device_checksum, (&buffer.storage,))?.unbind(),
            ))
        })
    }

    fn verify(&mut self, buffer: &Buffer, expected: &Checksum) -> PyResult<Verdict<Self::Pending>> {
        Ok(match (self.checksum(buffer)?, expected) {
            (Checksum::Host(found), Checksum::Host(expected)) if found == *expected => {
                Verdict::Same
            }
            (Checksum::Device(found), Checksum::Device(expected)) => {
                Verdict::Later((found, Python::attach(|py| expected.clone_ref(py))))
            }
            _ => Verdict::Different,
        })
    }

    fn first_mismatch(&mut self, pending: &[Self::Pending]) -> PyResult<Option<usize>> {
        Python::attach(|py| {
            let torch = bindings(py)?;
            torch.helper(py, &torch.first_mismatch, (pending,))?.extract()
        })
    }

    fn read(&mut self, meter: &mut Self::Meter) -> PyResult<Reading> {
        meter.read()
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
