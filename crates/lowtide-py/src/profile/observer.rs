//! A profile, with what it takes to name its blocks from Python's objects.

use lowtide_hooks::journal;
use lowtide_plan::{OpId, Position};
use lowtide_profile::{ModelId, Owner, Phase, Profile, Site};
use lowtide_tape::OpRun;
use lowtide_timeline::{Device, Kind, NameId};
use pyo3::intern;
use pyo3::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};

use super::modules::KnownModules;
use super::stack::{Codes, Modules, Probes};

/// What `Probes.holdings` finds in a module, an optimizer or a list of tensors.
#[derive(FromPyObject)]
struct Holdings<'py>(Vec<(Bound<'py, PyAny>, Bound<'py, PyAny>)>, Vec<Holding<'py>>);

/// A tensor's device, address, kind, model, module and name, and the tensor.
#[derive(FromPyObject)]
struct Holding<'py>(
    String,
    u64,
    String,
    Option<u32>,
    Bound<'py, PyAny>,
    Bound<'py, PyAny>,
    Bound<'py, PyAny>,
);

pub struct Observer {
    pub profile: Profile,
    probes: Probes,
    codes: Codes,
    modules: KnownModules,
    /// The models that have run since the last backward ended.
    running: FxHashSet<ModelId>,
    /// Where the ops of each tape first ran.
    recorded: FxHashMap<(usize, OpId), (Position, Site)>,
    /// The number of autograd's next node on each thread, when it last allocated.
    sequences: FxHashMap<u32, u64>,
}

impl Observer {
    pub fn new(py: Python<'_>, probes: Probes) -> PyResult<Observer> {
        let sequence = probes.next_sequence.call0(py)?.extract(py)?;
        Ok(Observer {
            profile: Profile::default(),
            probes,
            codes: Codes::default(),
            modules: KnownModules::default(),
            running: FxHashSet::default(),
            recorded: FxHashMap::default(),
            sequences: FxHashMap::from_iter([(journal::this_thread(), sequence)]),
        })
    }

    /// Labels what this thread has allocated from the serial `since` on. `has_run` is false if an
    /// op is only about to start. Returns the phase, if it had to be found.
    pub fn claim(
        &mut self,
        py: Python<'_>,
        since: u64,
        has_run: bool,
        op: NameId,
    ) -> PyResult<Option<Phase>> {
        let thread = journal::this_thread();
        let in_node = self.probes.graph_task.call0(py)?.extract::<i64>(py)? != -1;
        let may_end_backward = has_run && !in_node;
        // What the engine itself has allocated waits for the end of backward.
        let is_due = (has_run || !in_node) && self.profile.has_claim(thread, since);
        if !is_due && !may_end_backward {
            return Ok(None);
        }
        let (calls, modules) = self.codes.walk(py, &self.probes, &mut self.profile.labels)?;
        let site = Site { stack: self.profile.labels.stack(calls.frames()), op, ..Site::default() };
        if may_end_backward && calls.is_at_engine() && op == NameId::default() {
            return self.end_backward(py, site).map(|()| Some(Phase::Backward));
        }
        if calls.is_in_backward(in_node) && !has_run {
            return Ok(None);
        }
        let sequence = self.probes.next_sequence.call0(py)?.extract(py)?;
        let builds_graph = self.sequences.get(&thread).copied().unwrap_or(0) != sequence;
        // Under a dispatch mode, an op's node is there before the op starts.
        if has_run {
            self.sequences.insert(thread, sequence);
        }
        let site =
            Site { module: self.module(&modules)?, ..calls.place(site, in_node, builds_graph) };
        self.profile.claim(thread, since, site);
        Ok(site.phase)
    }

    /// Remembers where the op that this thread has just run is, for when it runs again.
    pub fn note_recorded(&mut self, py: Python<'_>, tape: usize, op: OpRun) -> PyResult<()> {
        let (calls, modules) = self.codes.walk(py, &self.probes, &mut self.profile.labels)?;
        let (module, stack) = (self.module(&modules)?, self.profile.labels.stack(calls.frames()));
        self.recorded.insert((tape, op.0), (op.1, Site { module, stack, ..Site::default() }));
        Ok(())
    }

    /// Gives what this thread has allocated from `since` on to the first of `ops` that is known.
    pub fn claim_replay(&mut self, tape: usize, ops: &[OpRun], since: u64) {
        let find =
            |&(id, position): &OpRun| self.recorded.get(&(tape, id)).filter(|it| it.0 == position);
        let site = ops.iter().find_map(find).map(|it| it.1).unwrap_or_default();
        self.profile.claim(
            journal::this_thread(),
            since,
            Site { phase: Some(Phase::Recompute), ..site },
        );
    }

    /// Backward has returned, to code that called it at `site`.
    pub fn end_backward(&mut self, py: Python<'_>, site: Site) -> PyResult<()> {
        let roots: Vec<_> =
            self.running.drain().filter_map(|it| self.modules.root(py, it)).collect();
        let named = roots.iter().try_for_each(|root| self.inspect(root));
        self.profile.end_backward(Site { phase: Some(Phase::Backward), ..site });
        named
    }

    /// This thread's stack, and nothing else.
    pub fn here(&mut self, py: Python<'_>) -> PyResult<Site> {
        let (calls, _) = self.codes.walk(py, &self.probes, &mut self.profile.labels)?;
        Ok(Site { stack: self.profile.labels.stack(calls.frames()), ..Site::default() })
    }

    /// Names the modules and tensors that `holder` has. A part of a model stands for the whole.
    pub fn inspect(&mut self, holder: &Bound<'_, PyAny>) -> PyResult<()> {
        let (py, holder) = (holder.py(), &original(holder.clone()));
        let model = match self.modules.find(holder) {
            Some((model, _)) => Some(model),
            None if holder.get_type().is_subclass(self.probes.module_type.bind(py))? => {
                Some(self.modules.add_model(holder, &mut self.profile.models)?)
            }
            None => None,
        };
        let root = model.and_then(|model| self.modules.root(py, model));
        let arguments = (root.as_ref().unwrap_or(holder), model.map(|it| it.0));
        // `torch.compile` would trace the helper.
        let tracer = self.probes.set_eval_frame.call1(py, (py.None(),))?;
        let found = self.probes.holdings.bind(py).call1(arguments);
        self.probes.set_eval_frame.call1(py, (tracer,))?;
        let Holdings(modules, tensors) = found?.extract()?;

        if let Some(model) = model {
            for (module, path) in modules {
                let name = self.name(Some(model), &path.str()?.to_string_lossy());
                self.modules.add(&module, model, name)?;
            }
        }
        for Holding(device, address, kind, model, module, name, tensor) in tensors {
            let Some(device) = Device::parse(&device) else { continue };
            let away = lowtide_hooks::block_at(address as usize);
            if away.is_some() || self.profile.lacks_owner(device, address) {
                let owner = Owner {
                    kind: Kind::ALL.into_iter().find(|it| it.name() == kind),
                    module: self.name(model.map(ModelId), &module.str()?.to_string_lossy()),
                    tensor: self.name(model.map(ModelId), &describe(&name, &tensor)?),
                };
                self.profile.own(device, address, owner);
                away.iter().for_each(|it| self.profile.note_offloaded(device, owner, it.bytes.0));
            }
        }
        Ok(())
    }

    fn name(&mut self, model: Option<ModelId>, text: &str) -> NameId {
        let Profile { labels, models, .. } = &mut self.profile;
        match model {
            Some(model) => models.name(labels, model, text),
            None => labels.name(text),
        }
    }

    /// The innermost running module, by its path from the outermost.
    fn module(&mut self, modules: &Modules<'_>) -> PyResult<NameId> {
        let Some(root) = modules.last().and_then(called) else { return Ok(NameId::default()) };
        if self.modules.find(&root).is_none() {
            self.inspect(&root)?;
        }
        // A module that is in no tree, such as one made in a forward, counts as its caller.
        let known = modules.iter().filter_map(called).find_map(|it| self.modules.find(&it));
        for (model, _) in self.modules.find(&root).into_iter().chain(known) {
            self.running.insert(model);
            self.profile.models.note_run(model);
        }
        Ok(known.map(|(_, name)| name).unwrap_or_default())
    }
}

/// As in `fc.weight float32[64, 32]`.
fn describe(name: &Bound<'_, PyAny>, tensor: &Bound<'_, PyAny>) -> PyResult<String> {
    let py = tensor.py();
    let shape: Vec<i64> = tensor.getattr(intern!(py, "shape"))?.extract().unwrap_or_default();
    let dtype = tensor.getattr(intern!(py, "dtype"))?.to_string();
    Ok(format!("{name} {}{shape:?}", dtype.trim_start_matches("torch.")).trim_start().into())
}

fn called<'py>(frame: &Bound<'py, PyAny>) -> Option<Bound<'py, PyAny>> {
    let py = frame.py();
    frame.getattr(intern!(py, "f_locals")).ok()?.get_item(intern!(py, "self")).ok().map(original)
}

/// What `lowtide.chunked` returns has the children of the module that it stands in for.
fn original(module: Bound<'_, PyAny>) -> Bound<'_, PyAny> {
    let unwrap = module.get_type().getattr(intern!(module.py(), "_lowtide_original"));
    unwrap.and_then(|it| it.call1((&module,))).unwrap_or(module)
}
