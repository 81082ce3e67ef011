//! What earlier calls have shown of each kind of custom call.

use std::hash::{Hash, Hasher};

use lowtide_ops::custom::{Class, size_class};
use lowtide_text::Hazard;
use lowtide_units::Digest;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyFloat, PyInt, PyList, PyString, PyTuple};
use rustc_hash::{FxHashMap, FxHasher};

use super::reach::class_of;
use crate::tensors::{Kinds, is_tensor};
use crate::torch::bindings;

/// A first call often fills a cache, so a kind is given up only after this many in a row.
const MOST_DOUBTS: u8 = 3;
/// Standings are forgotten when there are this many.
const MOST_STANDINGS: usize = 1 << 12;

/// A kind of call that only computes.
#[derive(Clone)]
pub(super) struct Pure {
    /// See [`super::state::State::switches`].
    pub switches: Digest,
    /// For each argument of a Function, whether its kernel writes to it.
    pub writes: Vec<bool>,
    /// It is an op that runs no Python, so there is nothing to watch.
    pub is_native: bool,
}

#[derive(Clone)]
pub(super) enum Standing {
    /// So many calls in a row could not be replayed.
    Doubted(u8),
    Pure(Pure),
    /// Its calls never run again.
    Kept(Hazard),
    /// It is a Function whose last call launched no kernel.
    Transparent,
    /// It is a Function that calls compiled code.
    Compiled,
}

#[derive(Default)]
pub struct Standings(FxHashMap<Digest, Standing>);

impl Standings {
    pub(super) fn get(&self, key: Digest) -> Standing {
        self.0.get(&key).cloned().unwrap_or(Standing::Doubted(0))
    }

    pub(super) fn set(&mut self, key: Digest, standing: Standing) {
        if self.0.len() >= MOST_STANDINGS {
            self.0.clear();
        }
        self.0.insert(key, standing);
    }

    /// A call has done something that must not happen twice.
    pub(super) fn doubt(&mut self, key: Digest, hazard: Hazard) {
        let doubts = if let Standing::Doubted(doubts) = self.get(key) { doubts + 1 } else { 1 };
        let is_final = doubts >= MOST_DOUBTS;
        self.set(key, if is_final { Standing::Kept(hazard) } else { Standing::Doubted(doubts) });
    }
}

/// Digests a call's arguments, so that calls which differ only a little in size are of one kind.
pub(super) struct Signer {
    hasher: FxHasher,
    /// The dispatcher makes an op's lists anew. A Function's belong to its caller.
    is_op: bool,
    /// Some argument could change, or hide a tensor.
    pub has_object: bool,
}

impl Signer {
    pub fn new(name: impl Hash, is_op: bool) -> Signer {
        let mut hasher = FxHasher::default();
        name.hash(&mut hasher);
        Signer { hasher, is_op, has_object: false }
    }

    pub fn key(&self) -> Digest {
        Digest(self.hasher.finish())
    }

    pub fn add_all<'py>(
        &mut self,
        kinds: &mut Kinds,
        mut values: impl Iterator<Item = Bound<'py, PyAny>>,
    ) -> PyResult<()> {
        values.try_for_each(|value| self.add(kinds, &value, true))
    }

    fn add(
        &mut self,
        kinds: &mut Kinds,
        value: &Bound<'_, PyAny>,
        may_be_tensor: bool,
    ) -> PyResult<()> {
        let torch = bindings(value.py())?;
        if is_tensor(torch, value)? {
            // A subclass may lead the code another way.
            value.get_type().as_ptr().hash(&mut self.hasher);
            let layout = kinds.take_apart(value)?.map(|parts| parts.layout);
            self.has_object |= layout.is_none() || !may_be_tensor;
            if let Some(layout) = layout {
                (layout.kind.dtype_address, layout.kind.device.tag).hash(&mut self.hasher);
                // Whether code copies a tensor or works on it in place goes by its strides.
                let strides = &layout.shape.strides;
                strides.windows(2).for_each(|it| it[0].cmp(&it[1]).hash(&mut self.hasher));
                (strides.len(), layout.shape.is_dense()).hash(&mut self.hasher);
                layout.shape.sizes.iter().for_each(|&it| size_class(it).hash(&mut self.hasher));
            }
        } else if let Some(switch) = switch_of(value) {
            switch.hash(&mut self.hasher);
        } else if let Ok(items) = value.cast::<PyTuple>() {
            items.iter().try_for_each(|item| self.add(kinds, &item, false))?;
        } else if let Some(items) = value.cast::<PyList>().ok().filter(|_| self.is_op) {
            items.iter().try_for_each(|item| self.add(kinds, &item, true))?;
        } else if class_of(&value.get_type())? == Some(Class::Constant) {
            value.hash().unwrap_or(0).hash(&mut self.hasher);
        } else {
            self.has_object |= !(self.is_op && value.get_type().is(&torch.generator_type));
        }
        Ok(())
    }
}

/// For a number, a text or `None`: what is equal for values that probably lead code the same way.
pub(super) fn switch_of(value: &Bound<'_, PyAny>) -> Option<i64> {
    if value.is_none() {
        Some(i64::MIN)
    } else if value.is_exact_instance_of::<PyInt>() || value.is_exact_instance_of::<PyBool>() {
        Some(size_class(value.extract().unwrap_or(i64::MAX)))
    } else if let Ok(number) = value.cast_exact::<PyFloat>() {
        Some([0.0, 1.0].iter().position(|&it| it == number.value()).unwrap_or(2) as i64)
    } else {
        value.cast_exact::<PyString>().ok()?.hash().ok().map(|hash| hash as i64)
    }
}
