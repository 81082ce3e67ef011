//! A toy tensor library: buffers of integers, one kind of op, and an exact meter.

use std::cell::{Cell, RefCell};
use std::convert::Infallible;
use std::rc::Rc;

use lowtide_ops::{Speeds, TensorShape};
use lowtide_tape::*;
use lowtide_text::{Counting, Limit, LimitKind, OpSite, ReplayCause};

pub type Outcome<T> = Result<T, Error<Infallible>>;

#[derive(Default)]
pub struct Heap {
    pub now: Cell<u64>,
    /// The peak since the tape last looked.
    recent: Cell<u64>,
    /// The peak since the test last reset it.
    pub peak: Cell<u64>,
}

pub struct Storage {
    pub content: RefCell<u64>,
    pub bytes: u64,
    heap: Rc<Heap>,
}

impl Drop for Storage {
    fn drop(&mut self) {
        self.heap.now.set(self.heap.now.get() - self.bytes);
    }
}

pub type Tensor = Rc<Storage>;

pub fn allocate(heap: &Rc<Heap>, bytes: u64, content: u64) -> Tensor {
    heap.now.set(heap.now.get() + bytes);
    [&heap.recent, &heap.peak].iter().for_each(|peak| peak.set(peak.get().max(heap.now.get())));
    Rc::new(Storage { content: content.into(), bytes, heap: heap.clone() })
}

/// Mixes its inputs into a new buffer or, without `bytes`, into the first of them.
#[derive(Clone, Copy)]
pub struct Mix {
    pub salt: u64,
    pub bytes: Option<u64>,
}

impl Mix {
    pub fn apply(self, heap: &Rc<Heap>, inputs: &[&Tensor]) -> Option<Tensor> {
        let mix =
            |sum: u64, input: &&Tensor| (sum ^ *input.content.borrow()).wrapping_mul(0x9e37_79b9);
        let content = inputs.iter().fold(self.salt, mix).rotate_left(17);
        if self.bytes.is_none() {
            inputs[0].content.replace(content);
        }
        self.bytes.map(|bytes| allocate(heap, bytes, content))
    }
}

pub enum Call {
    Mix(Mix),
    Round { bytes: u64 },
}

/// What is left of some content once it has been stored rounded.
pub fn round(content: u64) -> u64 {
    content & !0xff
}

pub struct Toy {
    pub heap: Rc<Heap>,
    /// Checksums are compared only when asked, as on a GPU.
    pub asynchronous: bool,
}

fn key_of(tensor: &Tensor) -> StorageKey {
    StorageKey(Rc::as_ptr(tensor) as usize)
}

impl Backend for Toy {
    type Tensor = Tensor;
    type Buffer = Tensor;
    type Call = Call;
    type Checksum = u64;
    type Pending = bool;
    type Meter = ();
    type Error = Infallible;

    fn borrow(&mut self, tensor: &Tensor) -> Result<Borrowed<Tensor>, Infallible> {
        Ok(Borrowed { buffer: tensor.clone(), needs_grad: true, is_weight: false, volatile: false })
    }

    fn is_private(&mut self, buffer: &Tensor) -> bool {
        Rc::strong_count(buffer) == 1
    }

    fn changed(&mut self, _: &Tensor) -> Result<Option<ReplayCause>, Infallible> {
        Ok(None)
    }

    fn note_use(&mut self, _: &Tensor, _: bool) -> Result<(), Infallible> {
        Ok(())
    }

    fn is_capturing(&mut self, _: &Tensor) -> Result<bool, Infallible> {
        Ok(false)
    }

    fn copy(&mut self, buffer: &Tensor) -> Result<Tensor, Infallible> {
        Ok(allocate(&self.heap, buffer.bytes, *buffer.content.borrow()))
    }

    fn run(&mut self, call: &Call, inputs: &[&Tensor]) -> Result<Vec<Tensor>, Infallible> {
        Ok(match *call {
            Call::Mix(mix) => mix.apply(&self.heap, inputs).into_iter().collect(),
            Call::Round { bytes } => {
                vec![allocate(&self.heap, bytes, round(*inputs[0].content.borrow()))]
            }
        })
    }

    fn codec(&mut self, _: &Tensor) -> Option<Codec<Call>> {
        None
    }

    fn rounding(&mut self, exact: &Tensor) -> Option<Codec<Call>> {
        let call = |bytes| Call::Round { bytes };
        let bytes = exact.bytes / 4;
        Some(Codec {
            pack: call(bytes),
            unpack: call(exact.bytes),
            bytes,
            cost: 100,
            is_proven: false,
        })
    }

    fn key(&self, buffer: &Tensor) -> StorageKey {
        key_of(buffer)
    }

    fn checksum(&mut self, buffer: &Tensor) -> Result<u64, Infallible> {
        Ok(*buffer.content.borrow())
    }

    fn verify(&mut self, buffer: &Tensor, expected: &u64) -> Result<Verdict<bool>, Infallible> {
        Ok(match (self.asynchronous, *buffer.content.borrow() == *expected) {
            (true, same) => Verdict::Later(same),
            (false, true) => Verdict::Same,
            (false, false) => Verdict::Different,
        })
    }

    fn first_mismatch(&mut self, pending: &[bool]) -> Result<Option<usize>, Infallible> {
        Ok(pending.iter().position(|same| !same))
    }

    fn read(&mut self, (): &mut ()) -> Result<Reading, Infallible> {
        let now = self.heap.now.get();
        Ok(Reading { now, peak: self.heap.recent.replace(now) })
    }

    fn describe(&self, site: Site) -> OpSite {
        OpSite { op: "mix".into(), line: format!("line {}", site.line), module: None }
    }

    fn module_name(&self, _: u32) -> Option<String> {
        None
    }
}

/// Drives a tape as the PyTorch front does.
pub struct Driver {
    pub tape: Tape<Toy>,
    pub heap: Rc<Heap>,
    budget: Option<Budget>,
    /// Each handle, with the tensor if the tape left it to us.
    saved: Vec<(HandleId, Option<Tensor>)>,
}

impl Driver {
    pub fn new(limit: Limit, asynchronous: bool) -> Driver {
        let heap = Rc::new(Heap::default());
        let tape = Tape::new(Toy { heap: heap.clone(), asynchronous });
        Driver { tape, heap, budget: Some(Budget::new(limit, LimitKind::Extra)), saved: Vec::new() }
    }

    pub fn lossy(self) -> Driver {
        Driver { budget: self.budget.map(|budget| budget.lossy(true)), ..self }
    }

    pub fn enter(&mut self) {
        let device = DeviceProfile {
            name: "toy".into(),
            tag: DeviceTag(0),
            counting: Counting::Exact,
            speeds: Some(Speeds::default()),
            checksum_share: None,
            jitter: 0,
            workspace: 0,
            smallest_drop: 1,
            margin: 0,
        };
        let now = self.heap.now.get();
        self.heap.recent.set(now);
        self.heap.peak.set(now);
        self.tape.enter(self.budget.take().unwrap(), device, (), now, 0);
        self.tape.start_recording().unwrap();
    }

    pub fn exit(&mut self, ending: Ending) -> Outcome<Report> {
        let (budget, report, verdict) = self.tape.exit(ending).unwrap();
        self.budget = Some(budget);
        verdict.map(|()| report)
    }

    /// Runs `mix` on distinct `inputs`.
    pub fn op(
        &mut self,
        line: u32,
        mix: Mix,
        inputs: &[&Tensor],
        replayable: bool,
    ) -> Option<Tensor> {
        let operand = |(index, &tensor): (usize, &&Tensor)| Operand::<Toy> {
            key: key_of(tensor),
            bytes: tensor.bytes,
            device: DeviceTag(0),
            access: if index == 0 && mix.bytes.is_none() { Access::Write } else { Access::Read },
            tensor: tensor.clone(),
        };
        let operands: Vec<_> = inputs.iter().enumerate().map(operand).collect();
        let intent = Intent {
            signature: u64::from(line) << 32 | mix.bytes.unwrap_or(0),
            mark: Mark { structure: line.into(), size: mix.bytes.unwrap_or(0) },
            site: Site { line, ..Site::default() },
            replayable,
            returns_fresh: mix.bytes.is_some(),
            node: self.saved.len() as u64,
            tolerates_rounding: Some(!line.is_multiple_of(7)),
            ..Intent::default()
        };
        let pending =
            self.tape.before_op(intent, &operands, |_| Ok(mix.bytes.unwrap_or(0))).unwrap();
        let result = mix.apply(&self.heap, inputs);
        let fresh = result.iter().map(|buffer| Fresh {
            buffer: buffer.clone(),
            bytes: buffer.bytes,
            device: DeviceTag(0),
            repeatable: true,
            is_boolean: false,
        });
        let ran =
            Ran { call: Some(Call::Mix(mix)), fresh: fresh.collect(), cost: 1 + mix.salt % 9 };
        self.tape.after_op(pending, Some(ran)).unwrap();
        result
    }

    pub fn save(&mut self, tensor: &Tensor) {
        let ours = (!self.tape.owns(key_of(tensor))).then(|| tensor.clone());
        let node = self.saved.len() as u64;
        self.saved
            .push((self.tape.pack(Some(key_of(tensor)), &TensorShape::default(), node), ours));
    }

    /// Unpacks everything that was saved, last first, and returns the contents in that order.
    pub fn backward(&mut self) -> Outcome<Vec<u64>> {
        let mut contents = self
            .tape
            .begin_backward(&BackwardGraph::default(), Request::default())
            .map(|()| Vec::new());
        while let Some((handle, ours)) = self.saved.pop() {
            contents = contents.and_then(|mut contents| {
                let theirs = self.tape.unpack(handle, || Ok(None))?;
                contents.push(*theirs.or(ours.as_ref()).unwrap().content.borrow());
                Ok(contents)
            });
            self.tape.release_handle(handle, false).unwrap();
        }
        let ended = self.tape.end_backward(contents.is_ok());
        contents.and_then(|contents| ended.map(|()| contents))
    }
}
