//! Copies of values in other forms.
//!
//! A copy is a value that an op makes from the tensor, so it can be evicted and remade like any
//! other. If its form is exact, a second op makes the tensor from it, and that is the value that
//! autograd saves and other ops read. What is loaded from any other form never enters the graph. It
//! goes to backward's formulas alone, so every replay still reads, and must give, exact bytes.

use lowtide_plan::{Form, ValueId};
use slotmap::SecondaryMap;

use crate::backend::{Backend, Codec, Done};
use crate::store::{Change, Origin, Store};

struct Link<B: Backend> {
    form: Form,
    copy: ValueId,
    is_proven: bool,
    /// For a form that is not exact.
    load: Option<B::Call>,
    was_loaded: bool,
}

/// Which values are copies of which.
pub struct Forms<B: Backend> {
    links: SecondaryMap<ValueId, Link<B>>,
    tensors: SecondaryMap<ValueId, ValueId>,
    /// What backward has been lent in place of exact values.
    approximations: Vec<(ValueId, B::Buffer)>,
}

impl<B: Backend> Forms<B> {
    pub(crate) fn new() -> Self {
        let (links, tensors, approximations) = Default::default();
        Forms { links, tensors, approximations }
    }

    /// The copy that `tensor` has or may get, and its form.
    pub fn copy_of(&self, tensor: ValueId) -> Option<(ValueId, Form)> {
        self.links.get(tensor).map(|link| (link.copy, link.form))
    }

    /// The same, if that form loses nothing.
    pub fn exact_copy_of(&self, tensor: ValueId) -> Option<(ValueId, Form)> {
        self.copy_of(tensor).filter(|(_, form)| form.is_exact())
    }

    /// The copy from which backward is served in place of `tensor`.
    pub fn lossy_copy_of(&self, tensor: ValueId) -> Option<ValueId> {
        self.copy_of(tensor).filter(|(_, form)| !form.is_exact()).map(|(copy, _)| copy)
    }

    /// The tensor that `copy` is a form of, and that form.
    pub fn tensor_of(&self, copy: ValueId) -> Option<(ValueId, Form)> {
        let tensor = *self.tensors.get(copy)?;
        self.links.get(tensor).map(|link| (tensor, link.form))
    }

    /// The copy whose checksum can stand for that of `tensor`.
    pub fn proven_copy_of(&self, tensor: ValueId) -> Option<ValueId> {
        self.links.get(tensor).filter(|link| link.is_proven).map(|link| link.copy)
    }

    /// Whether backward has been served from the lossy copy of `tensor`.
    pub fn was_approximated(&self, tensor: ValueId) -> bool {
        self.links.get(tensor).is_some_and(|link| link.was_loaded)
    }

    /// What backward holds in place of `tensor`.
    pub fn approximation(&self, tensor: ValueId) -> Option<&B::Buffer> {
        self.approximations.iter().find(|it| it.0 == tensor).map(|it| &it.1)
    }

    /// Adds a copy of `source`, which has `buffer` or is absent. If `form` is exact, `tensor` is made
    /// from it; otherwise `tensor` is `source`.
    pub(crate) fn add(
        &mut self,
        store: &mut Store<B>,
        (source, tensor): (ValueId, ValueId),
        (form, codec): (Form, Codec<B::Call>),
        buffer: Option<B::Buffer>,
    ) {
        let copy = store.add(codec.bytes, store.maker_of(source), Origin::Made, buffer, None);
        store.add_conversion((source, copy), codec.store, codec.cost);
        let mut load = Some(codec.load);
        if let Some(call) = load.take_if(|_| form.is_exact()) {
            store.add_conversion((copy, tensor), call, codec.cost);
        }
        let is_proven = codec.is_proven;
        self.links.insert(tensor, Link { form, copy, is_proven, load, was_loaded: false });
        self.tensors.insert(copy, tensor);
    }

    /// Parts a tensor and its copy, given either.
    pub(crate) fn forget(&mut self, id: ValueId) {
        let tensor = self.tensors.get(id).copied().unwrap_or(id);
        self.links.remove(tensor).map(|link| self.tensors.remove(link.copy));
    }

    /// Loads `tensor` from its lossy copy, if that is resident.
    pub(crate) fn approximate(
        &mut self,
        backend: &mut B,
        store: &mut Store<B>,
        tensor: ValueId,
    ) -> Done<(), B> {
        let Some(link) = self.links.get_mut(tensor) else { return Ok(()) };
        let (Some(load), Some(copy)) = (&link.load, store.buffer(link.copy)) else { return Ok(()) };
        self.approximations.extend(backend.run(load, &[copy])?.pop().map(|it| (tensor, it)));
        link.was_loaded = true;
        store.set_approximated(tensor, true);
        Ok(())
    }

    /// Frees the approximations that backward has finished with. That ends a hold on their values.
    pub(crate) fn poll(&mut self, backend: &mut B, store: &mut Store<B>) {
        for (id, _) in self.approximations.extract_if(.., |it| backend.is_private(&it.1)) {
            if store.graph().contains(id) {
                store.set_approximated(id, false);
                store.changes().push(Change::Released(id));
            } else {
                store.changes().push(Change::Lost(id));
            }
        }
    }
}
