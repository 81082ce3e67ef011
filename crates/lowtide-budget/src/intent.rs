//! Decides what to do with each op that the dispatch mode sees.

use lowtide_ops::{Kernels, OpClass, Replay, Rule, Values, calls};
use lowtide_plan::ValueId;
use lowtide_tape::{Backend, Site};
use lowtide_text::{Counting, Note};
use lowtide_units::Digest;
use smallvec::SmallVec;

use crate::autotuning::Search;
use crate::custom::{CustomCall, Function};
use crate::error::Done;
use crate::forward::Operand;
use crate::offloading;
use crate::session::Session;
use crate::trace::Signature;

/// What only the tensor library can say about a call. Each answer takes time, so few are asked for.
#[derive(Clone, Copy, Debug)]
pub enum Question {
    /// Are gradients on?
    GradIsEnabled,
    /// Does it run inside a custom Function?
    InCustomFunction,
    /// Is autograd handing its saved tensors to lowtide, and not to other hooks?
    HooksAreOurs,
    /// Is its first argument a parameter?
    ReadsParameter,
    /// Can another library write to its first argument's memory?
    ReadsForeignMemory,
    /// Is `cudnn.benchmark` on, for a convolution on CUDA?
    Benchmarks,
    /// Are deterministic algorithms on?
    IsDeterministic,
    /// Are cuDNN's?
    CudnnIsDeterministic,
    /// Is its device's work being captured into a graph?
    IsCapturing,
    /// Does a grouped product, with its offsets in this argument, write all of its result?
    FillsResult(usize),
}

/// One call of an op, whose arguments have been read.
pub trait Call<B: Backend> {
    /// What is known without asking.
    fn facts(&self) -> CallFacts<'_>;

    /// See [`Question`].
    fn ask(&self, question: Question) -> Result<bool, B::Error>;

    /// Where it is called, and whether compiled code calls it.
    fn site(&self, backend: &mut B) -> Result<(Site, bool), B::Error>;

    /// The sequence number of the newest autograd node.
    fn newest_node(&self) -> Result<u64, B::Error>;

    /// Its second argument, if that is a number.
    fn exponent(&self) -> Option<f64>;

    /// The kernels that will run it, and whether its tensors are all on their device. `None` if that
    /// is a device that lowtide does not know.
    fn kernels(&mut self, backend: &mut B) -> Result<Option<(Kernels, bool)>, B::Error>;
}

/// See [`Call::facts`].
#[derive(Clone, Copy)]
pub struct CallFacts<'a> {
    /// As in `aten.add.Tensor`.
    pub name: &'a str,
    /// What is known of the operator.
    pub rule: &'a Rule,
    /// It is one of PyTorch's own.
    pub is_aten: bool,
    /// It stands for a whole compiled region.
    pub is_compiled: bool,
    /// Present if its operator needs a proof, and this call could have one.
    pub custom: Option<CustomCall>,
    /// Equal for calls of one operator on the same shapes.
    pub work: Digest,
    /// The operator, and how large its operands are.
    pub signature: Signature,
    /// How many distinct storages it is given.
    pub operands: usize,
    /// Whether they are all the CPU's; `None` if there are none.
    pub is_on_cpu: Option<bool>,
    /// Some argument needs gradients.
    pub needs_grad: bool,
    /// Some argument has no ordinary storage, or makes the kernel add atomically.
    pub has_unrepeatable_argument: bool,
}

/// What has been decided about an op that is about to run.
#[derive(Clone, Copy, Debug, Default)]
pub struct Intent {
    pub(crate) work: Digest,
    pub(crate) signature: Signature,
    pub(crate) site: Site,
    /// Running it again gives the same bytes.
    pub(crate) is_replayable: bool,
    /// It is a lean iteration's, whose plan does without its record.
    pub(crate) is_spared: bool,
    /// It allocates without writing, and takes at most a shape from its arguments.
    pub(crate) is_uninitialized: bool,
    pub(crate) values: Values,
    pub(crate) returns_fresh: bool,
    pub(crate) is_data_dependent: bool,
    pub(crate) is_lookup: bool,
    /// The sequence number of the newest autograd node, if ops are being recorded.
    pub(crate) node: u64,
    /// That node's backward may have to be estimated.
    pub(crate) hints: bool,
    /// It runs inside a custom Function, on a device where a checksum can be read at once.
    pub(crate) is_watched: bool,
    pub(crate) is_no_grad: bool,
    /// None of its inputs needs gradients, and it is not part of a custom Function.
    pub(crate) is_constant: bool,
    pub(crate) casts_weight: bool,
    /// What it saves is hidden, by a custom Function or by other hooks.
    pub(crate) is_hidden: bool,
    /// It is a whole compiled region, whose inputs make good checkpoints even if nobody saves them.
    pub(crate) is_compiled: bool,
    pub(crate) custom: Option<CustomCall>,
    pub(crate) search: Search,
    /// Only the thread that ran it is sure to choose the same kernel again.
    pub(crate) is_thread_bound: bool,
    /// Its derivative is still close if what it saves is quantized.
    pub(crate) tolerates_quantizing: bool,
}

impl Intent {
    /// Where it is called, if ops are being recorded.
    pub fn site(&self) -> Option<Site> {
        Some(self.site).filter(|&site| site != Site::default())
    }

    /// The newest autograd node, if ops are being recorded.
    pub fn node(&self) -> u64 {
        self.node
    }

    /// Whether it is replayable, and no lean iteration does without its record.
    pub fn may_be_recorded(&self) -> bool {
        self.is_replayable && !self.is_spared
    }

    /// What can be told of `call` even if ops are not being recorded.
    fn of<B: Backend>(call: &impl Call<B>) -> Done<Intent, B> {
        let facts @ CallFacts { rule, .. } = call.facts();
        let is_mapped_by_tensor = rule.values == Values::Mapped && facts.operands > 1;
        let benchmarks = rule.convolves && call.ask(Question::Benchmarks)?;
        Ok(Intent {
            work: facts.work,
            signature: facts.signature,
            values: if is_mapped_by_tensor { Values::Any } else { rule.values },
            is_uninitialized: rule.replay == Replay::Uninitialized,
            returns_fresh: rule.returns_fresh,
            is_data_dependent: rule.data_dependent,
            is_lookup: rule.class == OpClass::Lookup,
            is_compiled: facts.is_compiled,
            custom: facts.custom,
            search: if benchmarks { Search::Yes } else { Search::No },
            ..Intent::default()
        })
    }

    /// The signature of its event, given its `inputs` if it is or could have been recorded.
    pub(crate) fn event<B: Backend>(
        &self,
        session: &Session<B>,
        inputs: Option<&[Option<ValueId>]>,
    ) -> Signature {
        let tracer = session.step.as_ref().and_then(|step| step.tracer());
        let head =
            Digest::of((self.signature.structure, inputs.is_some(), session.regions.depth()));
        let inputs = inputs.filter(|_| !self.is_uninitialized).into_iter().flatten();
        let add = |digest, &id| Digest::of((digest, tracer.map(|it| it.structure_of(id))));
        Signature { structure: inputs.fold(head, add), ..self.signature }
    }
}

/// How much of an op matters, before its arguments are read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Interest {
    /// Nothing.
    None,
    /// It begins an iteration if an argument needs gradients. See [`begin`].
    MayBegin,
    /// All of it.
    Full,
}

fn is_idle<B: Backend>(session: &Session<B>) -> bool {
    !session.is_recording() && session.tape.graph().is_empty()
}

/// Without an allocator hook, the meter has to hear of every result.
fn may_ignore<B: Backend>(session: &Session<B>) -> bool {
    let step = session.step.as_ref();
    is_idle(session) && step.is_none_or(|step| step.device().counting != Counting::OpOutputs)
}

/// Comes first for each op.
pub fn interest<B: Backend>(
    session: &mut Session<B>,
    rule: &Rule,
    grad_is_enabled: impl FnOnce() -> Result<bool, B::Error>,
    newest_node: impl FnOnce() -> Result<u64, B::Error>,
) -> Done<Interest, B> {
    if rule.class != OpClass::View {
        session.review_passthrough(newest_node)?;
    }
    Ok(if rule.class == OpClass::View || session.is_passing_through() {
        Interest::None
    } else if !session.is_recording() && grad_is_enabled()? {
        Interest::MayBegin
    } else if may_ignore(session) {
        Interest::None
    } else {
        Interest::Full
    })
}

/// Begins an iteration if the op needs gradients. Returns whether the op matters any further.
pub fn begin<B: Backend>(session: &mut Session<B>, call: &impl Call<B>) -> Done<bool, B> {
    let facts = call.facts();
    if !facts.needs_grad {
        return Ok(!may_ignore(session));
    }
    session.observe()?;
    let may_pass =
        is_idle(session) && !session.preferences.forces_replay() && !session.in_backward();
    let may_pass = may_pass && !offloading::is_anything_away(session);
    let may_offload = offloading::may_move(session);
    if let Some(step) = session.step.as_mut().filter(|_| may_pass)
        && step.begin_passthrough(facts.signature, call.newest_node()?, may_offload)
    {
        return Ok(false);
    }
    session.start_recording().map(|()| true)
}

/// Whether an op of no other interest might take memory to search for its kernel.
pub fn may_autotune<B: Backend>(session: &Session<B>, rule: &Rule) -> bool {
    rule.convolves && is_on_accelerator(session)
}

/// Comes before such an op when it does search, and again afterwards with `None`.
pub fn set_autotuning<B: Backend>(session: &mut Session<B>, work: Option<Digest>) -> Done<(), B> {
    session.end_event(false)?;
    if let Some(autotuning) = session.step.as_mut().map(|step| &mut step.learned_mut().autotuning) {
        let is_trial = work.is_some_and(|work| autotuning.is_new(work));
        autotuning.set_trial(is_trial);
    }
    Ok(())
}

fn is_on_accelerator<B: Backend>(session: &Session<B>) -> bool {
    session.step.as_ref().is_some_and(|step| !step.device().is_synchronous())
}

/// The intent of an op whose record a lean iteration does without. Nothing will ever blame it for a
/// replay, so its site is taken from the earlier iteration.
pub fn spare<B: Backend>(
    session: &Session<B>,
    call: &impl Call<B>,
    operands: &[Operand<B>],
) -> Done<Option<Intent>, B> {
    let twin = session.step.as_ref().and_then(|step| step.tracer()?.next_needless_record());
    let is_ordinary = || call.facts().is_aten && session.is_recording() && !session.in_region();
    let Some(twin) = twin.filter(|_| is_ordinary()) else { return Ok(None) };
    let intent = Intent::of(call)?;
    let inputs: SmallVec<[_; 4]> =
        operands.iter().map(|it| session.tape.store().value_at(it.key)).collect();
    let is_expected = twin.signature.covers(intent.event(session, Some(&inputs)));
    if !is_expected || call.ask(Question::InCustomFunction)? {
        return Ok(None);
    }
    let (site, node) = (twin.site, call.newest_node()?);
    Ok(Some(Intent { site, node, is_replayable: true, is_spared: true, ..intent }))
}

/// Works out how any other op that matters is to be recorded.
pub fn decide<B: Backend>(session: &mut Session<B>, call: &mut impl Call<B>) -> Done<Intent, B> {
    let facts @ CallFacts { rule, .. } = call.facts();
    let mut intent = Intent::of(call)?;
    let benchmarks = intent.search == Search::Yes;
    if !session.is_recording() {
        return Ok(intent);
    }
    let (site, in_compiled) = call.site(session.backend())?;
    let in_function = call.ask(Question::InCustomFunction)?;
    (intent.site, intent.node) = (site, call.newest_node()?);
    intent.is_no_grad = !call.ask(Question::GradIsEnabled)?;
    intent.is_constant = !facts.needs_grad && !in_function;
    intent.casts_weight =
        calls::is_cast(facts.name) && facts.needs_grad && call.ask(Question::ReadsParameter)?;
    if let Some(step) = &session.step {
        let (is_online, is_lossy) = (step.cursor().is_none(), step.quantizer.is_some());
        intent.hints = is_online || is_lossy;
        // This only improves estimates of backward, which a planned iteration does not need.
        intent.is_hidden =
            is_online && (in_function || in_compiled || !call.ask(Question::HooksAreOurs)?);
        intent.tolerates_quantizing = is_lossy
            && !in_function
            && !in_compiled
            && calls::tolerates_quantizing(facts.name, rule, || call.exponent());
    }
    // Triton's trials begin with an `empty`, which has no tensor among its arguments.
    if facts.is_on_cpu.map_or_else(|| is_on_accelerator(session), |is_on_cpu| !is_on_cpu) {
        if in_function || in_compiled || !facts.is_aten {
            intent.search = intent.search.max(Search::Perhaps);
        }
        intent.is_thread_bound = rule.is_thread_bound;
    }
    // Compiled code and custom Functions may write into results through raw pointers. On the host a
    // checksum shows whether they did. Elsewhere it would come too late to avoid an error, so unless
    // the Function is known not to, only a checkpoint region takes that risk, and not for likely buffers.
    let function = session.customs.function;
    let is_outermost =
        facts.custom.is_some_and(|it| it.is_function) && function != Function::Opaque;
    intent.is_watched =
        in_function && !facts.is_compiled && !is_outermost && facts.is_on_cpu == Some(true);
    let is_safe = !in_function
        || intent.is_watched
        || function == Function::Transparent
        || (session.in_region() && !rule.prepares);
    // `torch.tensor(array)` copies so that the array can be filled again.
    let copies_foreign = || match rule.prepares && facts.operands == 1 {
        true => Ok::<_, B::Error>(
            !call.ask(Question::ReadsParameter)? && call.ask(Question::ReadsForeignMemory)?,
        ),
        false => Ok(false),
    };
    // Only a budget sees backward begin, and can keep it on the thread that timed the kernels.
    let is_reachable =
        !benchmarks || session.step.as_ref().is_some_and(|it| !it.learned().keeps_autotuned);
    let may_be_proven =
        facts.custom.is_some() && !in_compiled && (is_safe || function != Function::Opaque);
    // Autograd wraps every custom op in a Function, which writes to nothing.
    intent.is_replayable = is_reachable
        && (!facts.is_aten || (is_safe && !in_compiled && !copies_foreign()?))
        && (!rule.needs_proof || may_be_proven)
        && rule.replay != Replay::Never
        && !facts.has_unrepeatable_argument
        && repeats(session, call)?;
    Ok(intent)
}

/// Whether the kernels that are about to run would give the same bytes in backward.
fn repeats<B: Backend>(session: &mut Session<B>, call: &mut impl Call<B>) -> Done<bool, B> {
    let Some((kernels, is_local)) = call.kernels(session.backend())? else { return Ok(false) };
    let rule = call.facts().rule;
    // A transfer's source is often a staging buffer that is about to be filled again.
    if !is_local && rule.replay != Replay::Uninitialized {
        return Ok(false);
    }
    if call.ask(Question::IsCapturing)? {
        session.note(Note::Captured);
        return Ok(false);
    }
    if let Some(offsets) = rule.group_offsets.filter(|_| kernels.is_cpu) {
        return Ok(call.ask(Question::FillsResult(offsets))?);
    }
    rule.repeats_on(kernels, || {
        let is_cudnn = rule.class == OpClass::Convolution && !kernels.is_rocm;
        let is_on = call.ask(Question::IsDeterministic)?
            || (is_cudnn && call.ask(Question::CudnnIsDeterministic)?);
        if !is_on {
            session.note(Note::AtomicKernels);
        }
        Ok(is_on)
    })
}
