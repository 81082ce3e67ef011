//! Which model each module belongs to, and its name there.

use lowtide_profile::{ModelId, Models};
use lowtide_timeline::NameId;
use pyo3::prelude::*;
use pyo3::types::{PyWeakrefMethods, PyWeakrefReference};
use rustc_hash::FxHashMap;

const MOST_NAMESAKES: usize = 32;

#[derive(Default)]
pub struct KnownModules {
    members: FxHashMap<usize, (Py<PyWeakrefReference>, ModelId, NameId)>,
    /// The outermost module of each model, by the model's number.
    roots: Vec<Py<PyWeakrefReference>>,
}

impl KnownModules {
    /// The model of `module` and its name, unless that model is gone.
    pub fn find(&self, module: &Bound<'_, PyAny>) -> Option<(ModelId, NameId)> {
        let (reference, model, name) = self.members.get(&(module.as_ptr() as usize))?;
        reference.bind(module.py()).upgrade()?;
        self.root(module.py(), *model).map(|_| (*model, *name))
    }

    pub fn root<'py>(&self, py: Python<'py>, model: ModelId) -> Option<Bound<'py, PyAny>> {
        self.roots[model.0 as usize].bind(py).upgrade()
    }

    /// Makes `root` a model. Without weights, it takes the place of one of its class that is gone, so
    /// that a loss module made anew in every step is one model. With them it does after many others.
    pub fn add_model(&mut self, root: &Bound<'_, PyAny>, models: &mut Models) -> PyResult<ModelId> {
        let class = root.get_type().name()?;
        let (class, reference) = (class.to_string_lossy(), PyWeakrefReference::new(root)?.unbind());
        let all = || (0..self.roots.len() as u32).map(ModelId);
        let has = |name| root.getattr(name).and_then(|it| it.is_truthy()).unwrap_or(false);
        let namesakes = all().filter(|&it| models.class(it) == class).count();
        let is_distinct = (has("_parameters") || has("_modules")) && namesakes < MOST_NAMESAKES;
        let is_vacant = |&it: &ModelId| {
            !is_distinct && models.class(it) == class && self.root(root.py(), it).is_none()
        };
        // It was a model before it was put into a wrapper, which has gone since.
        let is_own = |&it: &ModelId| self.root(root.py(), it).is_some_and(|it| it.is(root));
        let Some(vacant) = all().find(is_own).or_else(|| all().find(is_vacant)) else {
            self.roots.push(reference);
            return Ok(models.add(&class));
        };
        self.members.retain(|_, (_, model, _)| *model != vacant);
        self.roots[vacant.0 as usize] = reference;
        Ok(vacant)
    }

    pub fn add(&mut self, module: &Bound<'_, PyAny>, model: ModelId, name: NameId) -> PyResult<()> {
        if self.members.len() == self.members.capacity() {
            self.members.retain(|_, (it, ..)| it.bind(module.py()).upgrade().is_some());
        }
        let reference = PyWeakrefReference::new(module)?.unbind();
        self.members.insert(module.as_ptr() as usize, (reference, model, name));
        Ok(())
    }
}
