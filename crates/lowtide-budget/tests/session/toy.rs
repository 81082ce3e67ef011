//! A toy tensor library: buffers of integers, one kind of op, and an exact meter.

use std::cell::RefCell;
use std::convert::Infallible;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use lowtide_budget::blocks::{self, Ending};
use lowtide_budget::forward::{self, Access, Fresh, Operand, PendingOp, Ran};
use lowtide_budget::intent::{self, CallFacts, Interest, Question};
use lowtide_budget::*;
use lowtide_ops::{Kernels, Rule, Schema, Speeds, TensorShape};
use lowtide_plan::Form;
use lowtide_tape::{Backend, Borrowed, Codec, Comparison, HandleId, Site, StorageKey};
use lowtide_text::{Counting, Limit, LimitKind, OpSite, ReplayCause};
use lowtide_units::{Bytes, Digest, Nanos};

pub type Outcome<T> = Result<T, Error<Infallible>>;

#[derive(Default)]
pub struct Heap {
    now: AtomicU64,
    /// The peak since the session last looked.
    recent: AtomicU64,
    /// The peak since the step began.
    peak: AtomicU64,
}

impl Heap {
    pub fn now(&self) -> u64 {
        self.now.load(Relaxed)
    }

    pub fn peak(&self) -> u64 {
        self.peak.load(Relaxed)
    }
}

pub struct Storage {
    pub content: RefCell<u64>,
    pub bytes: u64,
    heap: Arc<Heap>,
}

impl Drop for Storage {
    fn drop(&mut self) {
        self.heap.now.fetch_sub(self.bytes, Relaxed);
    }
}

pub type Tensor = Rc<Storage>;

pub fn allocate(heap: &Arc<Heap>, bytes: u64, content: u64) -> Tensor {
    let now = heap.now.fetch_add(bytes, Relaxed) + bytes;
    heap.recent.fetch_max(now, Relaxed);
    heap.peak.fetch_max(now, Relaxed);
    Rc::new(Storage { content: content.into(), bytes, heap: heap.clone() })
}

/// Mixes its inputs into a new buffer or, without `bytes`, into the first of them.
#[derive(Clone, Copy, Debug)]
pub struct Mix {
    pub salt: u64,
    pub bytes: Option<u64>,
}

impl Mix {
    pub fn apply(self, heap: &Arc<Heap>, inputs: &[&Tensor]) -> Option<Tensor> {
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
    Convert { bytes: u64, form: Form },
}

/// What is left of some content once it has been quantized.
pub fn quantize(content: u64) -> u64 {
    content & !0xff
}

pub struct Toy {
    pub heap: Arc<Heap>,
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
            Call::Convert { bytes, form } => {
                let content = *inputs[0].content.borrow();
                vec![allocate(
                    &self.heap,
                    bytes,
                    if form.is_exact() { content } else { quantize(content) },
                )]
            }
        })
    }

    fn rehearse(
        &mut self,
        call: &Call,
        inputs: &[&Tensor],
    ) -> Result<Option<Vec<Tensor>>, Infallible> {
        self.run(call, inputs).map(Some)
    }

    fn scramble(&mut self, buffer: &Tensor) -> Result<(), Infallible> {
        buffer.content.replace_with(|content| !*content);
        Ok(())
    }

    /// Any content fits in bits here.
    fn codec(&mut self, tensor: &Tensor, form: Form) -> Option<Codec<Call>> {
        let (call, bytes) = (|bytes| Call::Convert { bytes, form }, tensor.bytes / 4);
        let (store, load, is_proven) =
            (call(bytes), call(tensor.bytes), form.is_exact() && !self.asynchronous);
        Some(Codec { store, load, bytes: Bytes(bytes), cost: Nanos(100), is_proven })
    }

    fn key(&self, buffer: &Tensor) -> StorageKey {
        key_of(buffer)
    }

    fn checksum(&mut self, buffer: &Tensor) -> Result<u64, Infallible> {
        Ok(*buffer.content.borrow())
    }

    fn verify(&mut self, buffer: &Tensor, expected: &u64) -> Result<Comparison<bool>, Infallible> {
        Ok(match (self.asynchronous, *buffer.content.borrow() == *expected) {
            (true, same) => Comparison::Later(same),
            (false, true) => Comparison::Same,
            (false, false) => Comparison::Different,
        })
    }

    fn first_mismatch(&mut self, pending: &[bool]) -> Result<Option<usize>, Infallible> {
        Ok(pending.iter().position(|same| !same))
    }

    fn describe(&self, site: Site) -> OpSite {
        OpSite { op: "mix".into(), line: format!("line {}", site.line), module: None }
    }

    fn module_name(&self, _: u32) -> Option<String> {
        None
    }
}

/// One call of the toy's op. Those on every seventh line need exact saved values.
struct ToyCall {
    rule: Rule,
    line: u32,
    bytes: u64,
    node: u64,
    is_replayable: bool,
}

impl intent::Call<Toy> for ToyCall {
    fn facts(&self) -> CallFacts<'_> {
        CallFacts {
            name: "aten.mix.default",
            rule: &self.rule,
            is_aten: true,
            is_compiled: false,
            custom: None,
            work: Digest::of((self.line, self.bytes)),
            signature: Signature { structure: Digest::of(self.line), size: Bytes(self.bytes) },
            operands: 2,
            is_on_cpu: Some(true),
            needs_grad: true,
            has_unrepeatable_argument: !self.is_replayable,
        }
    }

    fn ask(&self, question: Question) -> Result<bool, Infallible> {
        Ok(matches!(question, Question::GradIsEnabled | Question::HooksAreOurs))
    }

    fn site(&self, _: &mut Toy) -> Result<(Site, bool), Infallible> {
        Ok((Site { line: self.line, ..Site::default() }, false))
    }

    fn newest_node(&self) -> Result<u64, Infallible> {
        Ok(self.node)
    }

    fn exponent(&self) -> Option<f64> {
        None
    }

    fn kernels(&mut self, _: &mut Toy) -> Result<Option<(Kernels, bool)>, Infallible> {
        Ok(Some((Kernels { is_cpu: true, ..Kernels::default() }, true)))
    }
}

/// Drives a session as the PyTorch front does.
pub struct Driver {
    pub session: Session<Toy>,
    pub heap: Arc<Heap>,
    /// The results of the ops on these lines are masks.
    pub makes_mask: fn(u32) -> bool,
    /// The nanoseconds that the op on each line takes beyond its usual time.
    pub delay: fn(u32) -> u64,
    pub is_host: bool,
    rule: Rule,
    budget: Option<Budget>,
    /// Each handle, with the tensor if the tape left it to us.
    saved: Vec<(HandleId, Option<Tensor>)>,
}

impl Driver {
    pub fn new(limit: Limit, asynchronous: bool) -> Driver {
        Driver::with(Budget::new(limit, LimitKind::Extra, Default::default()), asynchronous)
    }

    pub fn with(budget: Budget, asynchronous: bool) -> Driver {
        let heap = Arc::new(Heap::default());
        let session = Session::new(Toy { heap: heap.clone(), asynchronous });
        let rule =
            Rule::of(&Schema { namespace: "aten".into(), name: "mix".into(), ..Schema::default() });
        Driver {
            session,
            heap,
            is_host: false,
            makes_mask: |_| false,
            delay: |_| 0,
            rule,
            budget: Some(budget),
            saved: Vec::new(),
        }
    }

    /// Whether nothing is on record or in memory.
    pub fn is_clean(&self) -> bool {
        (self.session.tape().record_count(), self.heap.now()) == (0, 0)
    }

    pub fn enter(&mut self) {
        let device = DeviceProfile {
            name: "toy".into(),
            tag: DeviceTag(0),
            counting: Counting::Exact,
            speeds: (!self.is_host).then(Speeds::default),
            checksum_share: None,
            jitter: Bytes::ZERO,
            workspace: Bytes::ZERO,
            smallest_freed: Bytes(1),
            margin: 0,
            survives_refusals: false,
        };
        let heap = self.heap.clone();
        heap.peak.store(heap.now(), Relaxed);
        let gauge = Box::new(move || {
            Ok(Reading {
                bound: None,
                now: Bytes(heap.now()),
                peak: Bytes(heap.recent.swap(heap.now(), Relaxed)),
            })
        });
        let budget = || Ok(self.budget.take().unwrap());
        blocks::enter(&mut self.session, budget, device, gauge, Bytes::ZERO).unwrap();
    }

    pub fn exit(&mut self, ending: Ending) -> Outcome<Report> {
        let (budget, report, verdict) = blocks::exit(&mut self.session, ending, true).unwrap();
        self.budget = Some(budget);
        verdict.map(|()| report.unwrap())
    }

    /// Runs `mix` on distinct `inputs`.
    pub fn op(
        &mut self,
        line: u32,
        mix: Mix,
        inputs: &[&Tensor],
        is_replayable: bool,
    ) -> Option<Tensor> {
        let (session, bytes) = (&mut self.session, mix.bytes.unwrap_or(0));
        let mut rule = self.rule.clone();
        (rule.returns_fresh, rule.tolerates_quantizing) =
            (mix.bytes.is_some(), !line.is_multiple_of(7));
        let mut call = ToyCall { rule, line, bytes, node: self.saved.len() as u64, is_replayable };
        if intent::interest(session, &call.rule, || Ok(true), || Ok(0)).unwrap()
            == Interest::MayBegin
        {
            assert!(intent::begin(session, &call).unwrap());
        }
        let operand = |(index, &tensor): (usize, &&Tensor)| Operand::<Toy> {
            key: key_of(tensor),
            bytes: Bytes(tensor.bytes),
            device: DeviceTag(0),
            access: if index == 0 && mix.bytes.is_none() { Access::Write } else { Access::Read },
            tensor: tensor.clone(),
        };
        let operands: Vec<_> = inputs.iter().enumerate().map(operand).collect();
        let intent = intent::decide(session, &mut call).unwrap();
        let pending = PendingOp::begin(session, intent, &operands, |_| Ok(Bytes(bytes))).unwrap();
        let result = mix.apply(&self.heap, inputs);
        let fresh = result.iter().map(|buffer| Fresh {
            buffer: buffer.clone(),
            bytes: Bytes(buffer.bytes),
            device: DeviceTag(0),
            repeatable: true,
            is_boolean: (self.makes_mask)(line),
            is_workspace: false,
        });
        let ran = Ran {
            call: Some(Call::Mix(mix)),
            fresh: fresh.collect(),
            // Long enough for the host not to matter.
            cost: Nanos(25_000_000 + 1000 * (mix.salt % 9) + (self.delay)(line)),
        };
        pending.finish(session, Some(ran)).unwrap();
        result
    }

    pub fn save(&mut self, tensor: &Tensor) {
        let (key, node) = (Some(key_of(tensor)), self.saved.len() as u64);
        let packed = forward::pack(&mut self.session, key, &TensorShape::default(), || Ok(node));
        let (handle, value) = packed.unwrap().unwrap();
        self.saved.push((handle, value.is_none().then(|| tensor.clone())));
    }

    /// Unpacks everything that was saved, last first, and returns the contents in that order.
    pub fn backward(&mut self) -> Outcome<Vec<u64>> {
        let session = &mut self.session;
        let mut contents = backward::begin(session, &[], Request::default()).map(|()| Vec::new());
        while let Some((handle, ours)) = self.saved.pop() {
            contents = contents.and_then(|mut contents| {
                let theirs = backward::unpack(session, handle, || Ok(None))?;
                contents.push(*theirs.or(ours.as_ref()).unwrap().content.borrow());
                Ok(contents)
            });
            session.release_handle(handle, false).unwrap();
        }
        let ended = backward::end(session, contents.is_ok());
        contents.and_then(|contents| ended.map(|()| contents))
    }
}
