//! Keeps apart the modules and tensors of different models, whose paths may be the same.

use lowtide_timeline::{Labels, NameId};
use rustc_hash::{FxHashMap, FxHashSet};

/// An outermost module with all that is in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ModelId(pub u32);

struct Model {
    class: String,
    /// How many others had run before it first did.
    turn: Option<usize>,
}

/// Names are provisional until [`Models::settle`], since a namesake may yet appear.
#[derive(Default)]
pub struct Models {
    models: Vec<Model>,
    n_run: usize,
    names: FxHashMap<NameId, (ModelId, String)>,
}

impl Models {
    /// Adds a model of this class.
    pub fn add(&mut self, class: &str) -> ModelId {
        self.models.push(Model { class: class.into(), turn: None });
        ModelId(self.models.len() as u32 - 1)
    }

    /// Its class.
    pub fn class(&self, model: ModelId) -> &str {
        &self.models[model.0 as usize].class
    }

    /// It is being called.
    pub fn note_run(&mut self, model: ModelId) {
        if let turn @ None = &mut self.models[model.0 as usize].turn {
            *turn = Some(self.n_run);
            self.n_run += 1;
        }
    }

    /// A name that only this model has. `text` is a path within it, or its class.
    pub fn name(&mut self, labels: &mut Labels, model: ModelId, text: &str) -> NameId {
        let name = labels.name(&format!("\0{}\0{text}", model.0));
        self.names.entry(name).or_insert_with(|| (model, text.into()));
        name
    }

    /// Gives the names their final text. Where models share one of the `modules` that hold memory,
    /// each model's title goes in front, unless it is the only one of them that has run.
    pub(crate) fn settle(&self, labels: &mut Labels, modules: &FxHashSet<NameId>) {
        let turn = |model: ModelId| self.models[model.0 as usize].turn;
        let mut namesakes = FxHashMap::<&str, Vec<ModelId>>::default();
        for (model, text) in modules.iter().filter_map(|name| self.names.get(name)) {
            namesakes.entry(text).or_default().push(*model);
        }
        let (mut clashing, mut titled) = (Vec::new(), FxHashSet::default());
        for models in namesakes.into_values().filter(|models| models.len() > 1) {
            let n_run = models.iter().filter(|&&model| turn(model).is_some()).count();
            titled.extend(
                models.iter().filter(|&&model| n_run > 1 || turn(model).is_none()).copied(),
            );
            clashing.extend(models);
        }
        clashing
            .sort_by_key(|&model| (self.class(model), turn(model).unwrap_or(usize::MAX), model));
        clashing.dedup();
        let mut titles = FxHashMap::default();
        for alike in clashing.chunk_by(|&a, &b| self.class(a) == self.class(b)) {
            for (index, &model) in alike.iter().enumerate().filter(|(_, it)| titled.contains(*it)) {
                let number =
                    if alike.len() > 1 { format!("#{}", index + 1) } else { String::new() };
                titles.insert(model, format!("{}{number}", self.class(model)));
            }
        }
        for (&name, (model, text)) in &self.names {
            match titles.get(model) {
                None => labels.rename(name, text),
                Some(title) if text == self.class(*model) => labels.rename(name, title),
                Some(title) => labels.rename(name, &format!("{title}/{text}")),
            }
        }
    }
}
