//! The Python state that a call can reach by name: globals, closures, and what those refer to.
//!
//! A call that leaves all of it as it was has counted and stored nothing. Should the user's code
//! change it before a replay, the replay still finds it as the first run did.

use lowtide_units::Digest;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyString, PyType};
use pyo3::{IntoPyObjectExt, intern};

use super::standing::switch_of;
use crate::torch::bindings;

/// Something that Python code can assign to.
pub enum Place {
    /// A global, or an attribute of a module, a function or an instance.
    Entry(Py<PyDict>, Py<PyString>),
    Attribute(Py<PyType>, Py<PyString>),
    Cell(Py<PyAny>),
    /// One key of a dictionary, or one index of a list.
    Item(Py<PyAny>, Py<PyAny>),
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
            Place::Item(items, key) => match items.bind(py).cast::<PyDict>() {
                Ok(map) => map.get_item(key)?,
                Err(_) => items.bind(py).get_item(key).ok(),
            },
            Place::Items(items) => {
                return match items.bind(py).cast::<PyDict>() {
                    Ok(map) => Ok(map.iter().flat_map(<[_; 2]>::from).map(Bound::unbind).collect()),
                    Err(_) => items.bind(py).try_iter()?.map(|it| it.map(Bound::unbind)).collect(),
                };
            }
        };
        Ok(single.into_iter().map(Bound::unbind).collect())
    }

    /// Binds a name or an item to `value`, or unbinds it.
    fn write(&self, py: Python<'_>, value: Option<&Py<PyAny>>) -> PyResult<()> {
        match (self, value) {
            (Place::Entry(names, name), Some(value)) => names.bind(py).set_item(name, value),
            (Place::Entry(names, name), None) => names.bind(py).del_item(name),
            (Place::Attribute(class, name), Some(value)) => class.bind(py).setattr(name, value),
            (Place::Attribute(class, name), None) => class.bind(py).delattr(name),
            (Place::Cell(cell), Some(value)) => cell.bind(py).setattr("cell_contents", value),
            (Place::Cell(cell), None) => cell.bind(py).delattr("cell_contents"),
            (Place::Item(items, key), Some(value)) => items.bind(py).set_item(key, value),
            (Place::Item(items, key), None) => items.bind(py).del_item(key),
            (Place::Items(_), _) => Ok(()),
        }
    }

    /// The single places in a container that held `then`, with what each held. What has been added
    /// since stays, for another thread may count on it.
    fn parts(&self, py: Python<'_>, then: &Contents) -> PyResult<Vec<(Place, Py<PyAny>)>> {
        let Place::Items(items) = self else { return Ok(Vec::new()) };
        let part =
            |key, value: &Py<PyAny>| (Place::Item(items.clone_ref(py), key), value.clone_ref(py));
        if items.bind(py).is_instance_of::<PyDict>() {
            return Ok(then.chunks(2).map(|it| part(it[0].clone_ref(py), &it[1])).collect());
        }
        let length = items.bind(py).cast::<PyList>().map_or(0, |list| list.len());
        (0..length).zip(then).map(|(index, it)| Ok(part(index.into_py_any(py)?, it))).collect()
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
                Place::Item(..) | Place::Items(_) => return 0,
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

    /// Runs `work` as things stood, and then puts back what nobody else has changed meanwhile.
    fn reinstate<T>(&self, py: Python<'_>, work: impl FnOnce() -> PyResult<T>) -> PyResult<T> {
        let (mut parts, mut wanted) = (Vec::new(), Vec::new());
        for (place, then) in &self.bindings {
            match place {
                _ if same(&place.read(py)?, then) => {}
                Place::Items(_) => parts.extend(place.parts(py, then)?),
                _ => wanted.push((place, then.first())),
            }
        }
        wanted.extend(parts.iter().map(|(place, then)| (place, Some(then))));
        let holds = |found: &Contents, value: Option<&Py<PyAny>>| {
            found.first().map(Py::as_ptr) == value.map(Py::as_ptr)
        };
        let mut changed = Vec::new();
        let applied = wanted.into_iter().try_for_each(|(place, then)| {
            let now = place.read(py)?;
            if !holds(&now, then) {
                place.write(py, then)?;
                changed.push((place, then, now));
            }
            Ok(())
        });
        let result = applied.and_then(|()| work());
        for (place, then, now) in changed.into_iter().rev() {
            if holds(&place.read(py)?, then) {
                place.write(py, now.first())?;
            }
        }
        result
    }
}

/// What a call that only computes depends on, besides its arguments.
pub struct Conduct {
    pub(super) state: State,
    /// It draws from its device's default generator.
    pub draws: bool,
}

impl Conduct {
    /// Runs `work`, a replay, with the Python state of the first run.
    pub fn reinstate<T>(&self, py: Python<'_>, work: impl FnOnce() -> PyResult<T>) -> PyResult<T> {
        // A replay's inputs are leaves, whose casts autocast would keep as if they were weights.
        let torch = bindings(py)?;
        let caches = torch.is_autocast_caching.call0(py)?;
        torch.set_autocast_caching.call1(py, (false,))?;
        let result = self.state.reinstate(py, work);
        torch.set_autocast_caching.call1(py, (caches,))?;
        torch.python.after_launch.call0(py)?;
        result
    }
}
