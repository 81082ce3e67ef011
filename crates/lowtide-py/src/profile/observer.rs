//! A profile, with what it takes to name its blocks from Python's objects.

use lowtide_hooks::journal;
use lowtide_profile::{Owner, Phase, Profile, Site};
use lowtide_timeline::{Device, Kind, NameId};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyWeakrefMethods, PyWeakrefReference};
use rustc_hash::FxHashMap;

use super::stack::{Codes, Modules, Probes};

/// What `Probes.holdings` finds in a module, an optimizer or a list of tensors.
#[derive(FromPyObject)]
struct Holdings<'py>(Vec<(Bound<'py, PyAny>, Bound<'py, PyAny>)>, Vec<Holding<'py>>);

/// A tensor's device, address, kind, module and name, and the tensor.
#[derive(FromPyObject)]
struct Holding<'py>(String, u64, String, Bound<'py, PyAny>, Bound<'py, PyAny>, Bound<'py, PyAny>);

pub struct Observer {
    pub profile: Profile,
    probes: Probes,
    codes: Codes,
    modules: FxHashMap<usize, (Py<PyWeakrefReference>, NameId)>,
    /// The outermost modules that have run since the last backward ended.
    running: FxHashMap<usize, Py<PyWeakrefReference>>,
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
            modules: FxHashMap::default(),
            running: FxHashMap::default(),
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

    /// Backward has returned, to code that called it at `site`.
    pub fn end_backward(&mut self, py: Python<'_>, site: Site) -> PyResult<()> {
        let running = std::mem::take(&mut self.running);
        let mut roots = running.values().filter_map(|root| root.bind(py).upgrade());
        let named = roots.try_for_each(|root| self.inspect(&root));
        self.profile.end_backward(Site { phase: Some(Phase::Backward), ..site });
        named
    }

    /// This thread's stack, and nothing else.
    pub fn here(&mut self, py: Python<'_>) -> PyResult<Site> {
        let (calls, _) = self.codes.walk(py, &self.probes, &mut self.profile.labels)?;
        Ok(Site { stack: self.profile.labels.stack(calls.frames()), ..Site::default() })
    }

    /// Names the modules and tensors that `holder` has.
    pub fn inspect(&mut self, holder: &Bound<'_, PyAny>) -> PyResult<()> {
        let py = holder.py();
        // `torch.compile` would trace the helper.
        let tracer = self.probes.set_eval_frame.call1(py, (py.None(),))?;
        let found = self.probes.holdings.bind(py).call1((holder,));
        self.probes.set_eval_frame.call1(py, (tracer,))?;
        let Holdings(modules, tensors) = found?.extract()?;

        if self.modules.len() + modules.len() > self.modules.capacity() {
            self.modules.retain(|_, (module, _)| module.bind(py).upgrade().is_some());
        }
        for (module, name) in modules {
            let known = (PyWeakrefReference::new(&module)?.unbind(), self.name(&name)?);
            self.modules.insert(module.as_ptr() as usize, known);
        }
        for Holding(device, address, kind, module, name, tensor) in tensors {
            let Some(device) = Device::parse(&device) else { continue };
            if self.profile.lacks_owner(device, address) {
                let owner = Owner {
                    kind: Kind::ALL.into_iter().find(|it| it.name() == kind),
                    module: self.name(&module)?,
                    tensor: self.describe(&name, &tensor)?,
                };
                self.profile.own(device, address, owner);
            }
        }
        Ok(())
    }

    fn name(&mut self, text: &Bound<'_, PyAny>) -> PyResult<NameId> {
        Ok(self.profile.labels.name(&text.str()?.to_string_lossy()))
    }

    /// As in `fc.weight float32[64, 32]`.
    fn describe(&mut self, name: &Bound<'_, PyAny>, tensor: &Bound<'_, PyAny>) -> PyResult<NameId> {
        let py = tensor.py();
        let shape: Vec<i64> = tensor.getattr(intern!(py, "shape"))?.extract().unwrap_or_default();
        let dtype = tensor.getattr(intern!(py, "dtype"))?.to_string();
        let text = format!("{name} {}{shape:?}", dtype.trim_start_matches("torch."));
        Ok(self.profile.labels.name(text.trim_start()))
    }

    /// The innermost running module, by its path from the outermost.
    fn module(&mut self, modules: &Modules<'_>) -> PyResult<NameId> {
        let Some((innermost, outermost)) = modules else { return Ok(NameId::default()) };
        let (Some(module), Some(root)) = (called(innermost), called(outermost)) else {
            return Ok(NameId::default());
        };
        let py = root.py();
        if self.known(&root).is_none() {
            self.inspect(&root)?;
        }
        if self.running.len() == self.running.capacity() {
            self.running.retain(|_, root| root.bind(py).upgrade().is_some());
        }
        self.running.insert(root.as_ptr() as usize, PyWeakrefReference::new(&root)?.unbind());
        // A module made inside a forward is in no tree.
        self.known(&module).map_or_else(|| self.name(module.get_type().name()?.as_any()), Ok)
    }

    fn known(&self, module: &Bound<'_, PyAny>) -> Option<NameId> {
        let (reference, name) = self.modules.get(&(module.as_ptr() as usize))?;
        reference.bind(module.py()).upgrade().map(|_| *name)
    }
}

fn called<'py>(frame: &Bound<'py, PyAny>) -> Option<Bound<'py, PyAny>> {
    let py = frame.py();
    frame.getattr(intern!(py, "f_locals")).ok()?.get_item(intern!(py, "self")).ok()
}
