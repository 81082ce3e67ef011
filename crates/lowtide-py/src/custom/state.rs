//! The Python state that a call can reach by name: globals, closures, and what those refer to.
//!
//! A call that leaves all of it as it was has counted and stored nothing. Should the user's code
//! change it before a replay, the replay still finds it as the first run did.

use lowtide_units::Digest;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString, PyTuple, PyType};

use super::standing::switch_of;

/// Something that Python code can assign to.
pub enum Place {
    /// A global, or an attribute of a module, a function or an instance.
    Entry(Py<PyDict>, Py<PyString>),
    Attribute(Py<PyType>, Py<PyString>),
    Cell(Py<PyAny>),
    /// All that a list, a set or a dictionary holds.
    Items(Py<PyAny>),
}

/// What a place holds. That is nothing for a name that is not bound, and keys and values in turn
/// for a dictionary.
type Contents = Vec<Py<PyAny>>;

impl Place {
    fn read(&self, py: Python<'_>) -> PyResult<Contents> {
        let single = match self {
            Place::Entry(names, name) => names.bind(py).get_item(name)?,
            Place::Attribute(class, name) => own_names(class.bind(py))?.get_item(name).ok(),
            Place::Cell(cell) => cell.bind(py).getattr(intern!(py, "cell_contents")).ok(),
            Place::Items(items) => {
                return match items.bind(py).cast::<PyDict>() {
                    Ok(map) => Ok(map.iter().flat_map(<[_; 2]>::from).map(Bound::unbind).collect()),
                    Err(_) => items.bind(py).try_iter()?.map(|it| it.map(Bound::unbind)).collect(),
                };
            }
        };
        Ok(single.into_iter().map(Bound::unbind).collect())
    }

    fn write(&self, py: Python<'_>, contents: &Contents) -> PyResult<()> {
        match (self, contents.first()) {
            (Place::Entry(names, name), Some(value)) => names.bind(py).set_item(name, value),
            (Place::Entry(names, name), None) => names.bind(py).del_item(name),
            (Place::Attribute(class, name), Some(value)) => class.bind(py).setattr(name, value),
            (Place::Attribute(class, name), None) => class.bind(py).delattr(name),
            (Place::Cell(cell), Some(value)) => cell.bind(py).setattr("cell_contents", value),
            (Place::Cell(cell), None) => cell.bind(py).delattr("cell_contents"),
            (Place::Items(items), _) => {
                let items = items.bind(py);
                items.call_method0("clear")?;
                if items.is_instance_of::<PyDict>() {
                    return contents.chunks(2).try_for_each(|it| items.set_item(&it[0], &it[1]));
                }
                let add = if items.hasattr("extend")? { "extend" } else { "update" };
                items.call_method1(add, (PyTuple::new(py, contents)?,)).map(drop)
            }
        }
    }
}

/// A class's own attributes, as they are stored.
pub fn own_names<'py>(class: &Bound<'py, PyType>) -> PyResult<Bound<'py, PyAny>> {
    class.getattr(intern!(class.py(), "__dict__"))
}

fn same(now: &Contents, then: &Contents) -> bool {
    now.len() == then.len() && now.iter().zip(then).all(|(now, then)| now.is(then))
}

/// Places, and what each held when a call first reached it.
#[derive(Default)]
pub struct State {
    bindings: Vec<(Place, Contents)>,
    /// Whatever has attributes or globals, so that a new one shows.
    namespaces: Vec<Py<PyAny>>,
    /// How many objects all the places hold.
    size: usize,
}

impl State {
    /// Returns what the place holds.
    pub fn add<'py>(&mut self, py: Python<'py>, place: Place) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let contents = place.read(py)?;
        let held = contents.iter().map(|it| it.bind(py).clone()).collect();
        self.size += contents.len();
        self.bindings.push((place, contents));
        Ok(held)
    }

    /// Returns how many names it has.
    pub fn add_namespace(&mut self, names: &Bound<'_, PyAny>) -> PyResult<usize> {
        self.namespaces.push(names.clone().unbind());
        names.len()
    }

    pub fn size(&self) -> usize {
        self.size
    }

    /// How many names there are now, in all the namespaces.
    pub fn name_count(&self, py: Python<'_>) -> PyResult<usize> {
        self.namespaces.iter().map(|names| names.bind(py).len()).sum()
    }

    /// Equal for states whose flags, names and numbers probably lead code the same way. The order
    /// in which places are reached does not matter.
    pub fn switches(&self, py: Python<'_>) -> Digest {
        let of = |(place, held): &(Place, Contents)| {
            let name = match place {
                Place::Entry(_, name) | Place::Attribute(_, name) => switch_of(name.bind(py)),
                Place::Cell(_) => None,
                // A cache grows.
                Place::Items(_) => return 0,
            };
            Digest::of((name, held.first().and_then(|it| switch_of(it.bind(py))))).0
        };
        Digest(self.bindings.iter().map(of).fold(0, u64::wrapping_add))
    }

    /// Whether every place still holds the same objects.
    pub fn is_current(&self, py: Python<'_>) -> PyResult<bool> {
        for (place, then) in &self.bindings {
            if !same(&place.read(py)?, then) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Runs `work` as things stood, and then puts everything back.
    pub fn reinstate<T>(&self, py: Python<'_>, work: impl FnOnce() -> PyResult<T>) -> PyResult<T> {
        let mut changed = Vec::new();
        let applied = self.bindings.iter().try_for_each(|(place, then)| {
            let now = place.read(py)?;
            if same(&now, then) {
                return Ok(());
            }
            changed.push((place, now));
            place.write(py, then)
        });
        let result = applied.and_then(|()| work());
        changed.iter().rev().try_for_each(|(place, now)| place.write(py, now))?;
        result
    }
}
