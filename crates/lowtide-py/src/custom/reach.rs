//! Finds the state that a call can reach, as its frames begin. It runs none of the user's code.
//!
//! Only the attributes that some frame names are followed, so a module with a thousand globals
//! costs no more than the few that the call uses.

use lowtide_ops::custom::{self, Builtin, Class, Code};
use lowtide_text::Hazard;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{
    PyCFunction, PyDict, PyList, PyModule, PySet, PySlice, PyString, PyTuple, PyType,
};
use rustc_hash::FxHashMap;

use super::state::{Place, State, own_names};
use crate::torch::{Bindings, bindings};

/// A call that reaches more objects than this is not worth comparing at each run.
const MOST_OBJECTS: usize = 2048;

/// Mirrors `lowtide._torch.python_code.Names`.
#[derive(FromPyObject)]
struct Names<'py> {
    globals: Vec<Bound<'py, PyString>>,
    attributes: Vec<Bound<'py, PyString>>,
    free: Vec<Bound<'py, PyString>>,
    imports: Vec<Bound<'py, PyString>>,
    nested: Vec<Bound<'py, PyAny>>,
    rebinds_free: bool,
}

/// A function under `functools.cache`.
struct Cache {
    function: Py<PyAny>,
    /// Its hits and misses when it was reached.
    calls: usize,
}

/// Something whose attributes are followed.
enum Owner {
    Names(Py<PyDict>),
    Class(Py<PyType>),
}

#[derive(Default)]
pub struct Reach {
    pub state: State,
    /// The [count](State::name_count) of each namespace when it was first reached.
    name_count: usize,
    /// The first thing found that forbids a replay, such as a file whose changes would not show.
    pub hazard: Option<Hazard>,
    /// It has reached a function whose calls Python does not report.
    pub has_kernel: bool,
    /// By their addresses.
    seen: FxHashMap<usize, Py<PyAny>>,
    /// The code of inner functions, whose free variables are another frame's locals.
    nested: Vec<Py<PyAny>>,
    attributes: FxHashMap<String, Py<PyString>>,
    owners: Vec<Owner>,
    caches: Vec<Cache>,
    pending: Vec<Py<PyAny>>,
}

/// Whose code a module holds.
pub fn code_of(py: Python<'_>, module: &str) -> PyResult<Code> {
    Ok(Code::of(module, is_standard(py, module)?))
}

pub fn is_standard(py: Python<'_>, module: &str) -> PyResult<bool> {
    bindings(py)?.python.standard_modules.bind(py).contains(module.split('.').next())
}

/// The module whose globals these are.
pub fn module_of(globals: &Bound<'_, PyAny>) -> String {
    text(globals.get_item(intern!(globals.py(), "__name__")))
}

pub fn text(found: PyResult<Bound<'_, PyAny>>) -> String {
    found.and_then(|it| it.extract()).unwrap_or_default()
}

impl Reach {
    /// Whether some frame names this attribute.
    pub fn names(&self, attribute: &str) -> bool {
        self.attributes.contains_key(attribute)
    }

    pub fn note(&mut self, hazard: Hazard) {
        self.hazard.get_or_insert(hazard);
    }

    pub fn add_root(&mut self, root: &Bound<'_, PyAny>) -> PyResult<()> {
        self.pending.push(root.clone().unbind());
        self.follow(root.py())
    }

    /// A frame of the user's code begins.
    pub fn add_frame(&mut self, frame: &Bound<'_, PyAny>) -> PyResult<()> {
        let py = frame.py();
        let code = frame.getattr(intern!(py, "f_code"))?;
        if self.nested.iter().any(|it| it.is(&code)) {
            return Ok(());
        }
        let (torch, is_new) = (bindings(py)?, self.is_new(&code));
        if !is_new && code.getattr(intern!(py, "co_freevars"))?.is_empty()? {
            return Ok(());
        }
        let globals = frame.getattr(intern!(py, "f_globals"))?.cast_into::<PyDict>()?;
        let names: Names =
            torch.helper(py, &torch.python.names_of, (&code, &globals))?.extract()?;
        if names.rebinds_free {
            self.note(Hazard::ChangesState);
        }
        self.nested.extend(names.nested.into_iter().map(Bound::unbind));
        if !names.free.is_empty() {
            let locals = frame.getattr(intern!(py, "f_locals"))?;
            let values = names.free.iter().filter_map(|name| locals.get_item(name).ok());
            self.pending.extend(values.map(Bound::unbind));
        }
        if is_new {
            self.add_owner(py, Owner::Names(globals.clone().unbind()), false)?;
            for name in names.globals {
                self.add_place(py, Place::Entry(globals.clone().unbind(), name.unbind()))?;
            }
            let modules = torch.python.modules.bind(py);
            let imported = names.imports.iter().filter_map(|name| modules.get_item(name).ok());
            self.pending.extend(imported.map(Bound::unbind));
            names.attributes.iter().try_for_each(|name| self.add_attribute(name))?;
        }
        self.follow(py)
    }

    /// Whether the call, which has ended, has left everything that it reached as it was.
    pub fn is_unchanged(&mut self, py: Python<'_>) -> PyResult<bool> {
        // A cache may gain a constant, but what else it gains may have been changed since.
        let is_holder = |it: &Bound<'_, PyAny>| {
            !(it.is_callable() || it.is_instance_of::<PyTuple>() || it.is_instance_of::<PyModule>())
        };
        for cache in std::mem::take(&mut self.caches) {
            // Many a helper is named on a branch that is never taken.
            if matches!(self.visit_cache(cache.function.bind(py))?, (calls, true) if calls != cache.calls)
            {
                self.note(Hazard::Reaches("cached tensor".into()));
            }
        }
        while let Some(result) = self.pending.pop().map(|it| it.into_bound(py)) {
            if !self.is_new(&result) || class_of(&result.get_type())?.is_some() {
                continue;
            } else if is_holder(&result) {
                return Ok(false);
            }
            self.pending.extend(result.cast::<PyTuple>().into_iter().flatten().map(Bound::unbind));
        }
        Ok(self.state.name_count(py)? == self.name_count && self.state.is_current(py)?)
    }

    fn is_new(&mut self, object: &Bound<'_, PyAny>) -> bool {
        self.seen.insert(object.as_ptr() as usize, object.clone().unbind()).is_none()
    }

    fn add_place(&mut self, py: Python<'_>, place: Place) -> PyResult<()> {
        let held = self.state.add(py, place)?;
        self.pending.extend(held.into_iter().map(Bound::unbind));
        Ok(())
    }

    fn add_attribute(&mut self, name: &Bound<'_, PyString>) -> PyResult<()> {
        if self.attributes.insert(name.extract()?, name.clone().unbind()).is_some() {
            return Ok(());
        }
        let places: Vec<_> = self.owners.iter().filter_map(|it| place_of(it, name)).collect();
        places.into_iter().try_for_each(|place| self.add_place(name.py(), place))
    }

    /// A frame's globals are not `followed`: it names those apart from its attributes.
    fn add_owner(&mut self, py: Python<'_>, owner: Owner, is_followed: bool) -> PyResult<()> {
        self.name_count += self.state.add_namespace(&match &owner {
            Owner::Names(names) => names.bind(py).clone().into_any(),
            Owner::Class(class) => own_names(class.bind(py))?,
        })?;
        if !is_followed {
            return Ok(());
        }
        let named = self.attributes.values().filter_map(|name| place_of(&owner, name.bind(py)));
        let places: Vec<_> = named.collect();
        self.owners.push(owner);
        places.into_iter().try_for_each(|place| self.add_place(py, place))
    }

    fn follow(&mut self, py: Python<'_>) -> PyResult<()> {
        let torch = bindings(py)?;
        while let Some(object) = self.pending.pop() {
            if self.state.size() > MOST_OBJECTS {
                self.note(Hazard::IsUnclear);
                self.pending.clear();
            } else if self.is_new(object.bind(py)) {
                self.visit(torch, object.bind(py))?;
            }
        }
        Ok(())
    }

    fn visit(&mut self, torch: &Bindings, object: &Bound<'_, PyAny>) -> PyResult<()> {
        let (py, class) = (object.py(), object.get_type());
        let is_a = |other: &Py<PyType>| class.is_subclass(other.bind(py));
        if let Ok(class) = object.cast::<PyType>() {
            return self.visit_class(class);
        }
        match class_of(&class)? {
            Some(Class::Kernel) => self.has_kernel = true,
            Some(Class::Constant) if adds_atomically(object)? => self.note(Hazard::UsesAtomics),
            Some(Class::Constant) => {}
            Some(Class::Holder) => {
                let names = object.getattr(intern!(py, "__dict__"))?.cast_into::<PyDict>()?;
                self.add_owner(py, Owner::Names(names.unbind()), true)?
            }
            None if class.is(&torch.python.cache_type) => {
                let (calls, _) = self.visit_cache(object)?;
                self.caches.push(Cache { function: object.clone().unbind(), calls });
            }
            None if object.is_instance_of::<PyModule>() => self.visit_module(object)?,
            None if is_a(&torch.python.function_type)? => self.visit_function(object)?,
            None if object.is_instance_of::<PyCFunction>() => self.visit_parts(object, "__self__"),
            None if object.is_instance_of::<PySlice>() => {
                self.visit_parts(object, "start stop step")
            }
            None if torch.python.wrapper_types.iter().any(|it| class.is(it)) => {
                // Python does not report what a `partial` calls.
                let hidden =
                    object.getattr("func").ok().filter(|_| class.is(&torch.python.partial_type));
                match hidden
                    .filter(|it| it.is_instance_of::<PyCFunction>())
                    .map(|it| builtin_of(&it))
                    .transpose()?
                {
                    Some((Builtin::Kernel, _)) => self.has_kernel = true,
                    Some((Builtin::Effect, name)) => self.note(Hazard::Calls(name)),
                    _ => {}
                }
                self.visit_parts(object, "__self__ __func__ fget fset func args keywords")
            }
            None if object.is_instance_of::<PyTuple>() => {
                self.pending.extend(object.cast::<PyTuple>()?.iter().map(Bound::unbind))
            }
            None if object.is_instance_of::<PyDict>()
                || object.is_exact_instance_of::<PyList>()
                || object.is_exact_instance_of::<PySet>() =>
            {
                match object.len()? > MOST_OBJECTS {
                    true => self.note(Hazard::IsUnclear),
                    false => self.add_place(py, Place::Items(object.clone().unbind()))?,
                }
            }
            None => self.visit_instance(torch, object)?,
        }
        Ok(())
    }

    /// Returns how often it has been called, and whether it holds a tensor.
    fn visit_cache(&mut self, cache: &Bound<'_, PyAny>) -> PyResult<(usize, bool)> {
        let torch = bindings(cache.py())?;
        let found = torch.helper(cache.py(), &torch.python.cached_results, (cache,))?;
        let (results, calls, has_tensor): (Vec<Py<PyAny>>, usize, bool) = found.extract()?;
        self.pending.extend(results);
        Ok((calls, has_tensor))
    }

    fn visit_parts(&mut self, object: &Bound<'_, PyAny>, parts: &str) {
        let found = parts.split(' ').filter_map(|part| object.getattr(part).ok());
        self.pending.extend(found.map(Bound::unbind));
    }

    fn visit_module(&mut self, module: &Bound<'_, PyAny>) -> PyResult<()> {
        let (py, names) = (module.py(), module.cast::<PyModule>()?.dict());
        let name = module_of(&names);
        match code_of(py, &name)? {
            // NumPy's generators are compiled, so no frame would tell of a draw.
            _ if name == "numpy.random" => self.note(Hazard::Calls(name)),
            Code::User | Code::Standard => {
                self.add_owner(py, Owner::Names(names.unbind()), true)?
            }
            _ if name == "numpy" => {
                let (random, module) = (PyDict::new(py), PyModule::new(py, "numpy.random")?);
                random.set_item("random", module)?;
                self.add_owner(py, Owner::Names(random.unbind()), true)?
            }
            _ => {}
        }
        Ok(())
    }

    fn visit_function(&mut self, function: &Bound<'_, PyAny>) -> PyResult<()> {
        let py = function.py();
        let names = function.getattr(intern!(py, "__dict__"))?.cast_into::<PyDict>()?;
        self.pending.extend(names.get_item("__wrapped__")?.map(Bound::unbind));
        self.add_owner(py, Owner::Names(names.unbind()), true)?;
        if code_of(py, &module_of(&function.getattr(intern!(py, "__globals__"))?))? != Code::User {
            return Ok(());
        }
        self.visit_parts(function, "__defaults__ __kwdefaults__");
        for cell in function.getattr(intern!(py, "__closure__"))?.try_iter().into_iter().flatten() {
            self.add_place(py, Place::Cell(cell?.unbind()))?;
        }
        Ok(())
    }

    fn visit_class(&mut self, class: &Bound<'_, PyType>) -> PyResult<()> {
        let py = class.py();
        self.pending.extend(class.bases().iter().map(Bound::unbind));
        match code_of(py, &module_of_class(class))? {
            Code::User => self.add_owner(py, Owner::Class(class.clone().unbind()), true),
            _ => Ok(()),
        }
    }

    /// Only an instance that keeps everything in its `__dict__`, by code that is followed, is known.
    fn visit_instance(&mut self, torch: &Bindings, object: &Bound<'_, PyAny>) -> PyResult<()> {
        let (py, class) = (object.py(), object.get_type());
        let size: usize = class.getattr(intern!(py, "__basicsize__"))?.extract()?;
        let is_python =
            size == torch.python.instance_size || class.is(&torch.python.namespace_type);
        let mut is_followed = true;
        for parent in class.mro() {
            let module = module_of_class(parent.cast::<PyType>()?);
            is_followed &= matches!(code_of(py, &module)?, Code::User | Code::Standard);
        }
        let get = py.get_type::<PyAny>().getattr(intern!(py, "__getattribute__"))?;
        let names = get.call1((object, "__dict__")).ok().and_then(|it| it.cast_into().ok());
        match names.filter(|_| is_python && is_followed) {
            Some(names) => {
                self.pending.push(class.into_any().unbind());
                self.add_owner(py, Owner::Names(names.unbind()), true)
            }
            None => {
                self.note(Hazard::Reaches(class.name()?.to_string()));
                self.has_kernel |= !is_python && object.is_callable();
                Ok(())
            }
        }
    }
}

fn place_of(owner: &Owner, name: &Bound<'_, PyString>) -> Option<Place> {
    let (py, own) = (name.py(), || name.clone().unbind());
    match owner {
        Owner::Names(names) => {
            names.bind(py).contains(name).ok()?.then(|| Place::Entry(names.clone_ref(py), own()))
        }
        Owner::Class(class) => {
            let has = own_names(class.bind(py)).ok()?.contains(name).ok()?;
            has.then(|| Place::Attribute(class.clone_ref(py), own()))
        }
    }
}

pub fn module_of_class(class: &Bound<'_, PyType>) -> String {
    text(class.getattr(intern!(class.py(), "__module__")))
}

/// What the nearest known class among its ancestors says.
pub fn class_of(class: &Bound<'_, PyType>) -> PyResult<Option<Class>> {
    if class.is(class.py().get_type::<PyAny>()) {
        return Ok(Some(Class::Constant));
    }
    for (depth, parent) in class.mro().iter().enumerate() {
        let parent = parent.cast::<PyType>()?;
        let module = module_of_class(parent);
        // `Generic` and its like say nothing of what is derived from them.
        if let Some(known) = Class::of(&module, parent.name()?.to_str()?)
            && (depth == 0 || module != "typing")
        {
            return Ok(Some(known));
        }
    }
    Ok(None)
}

/// Whether it is a Triton kernel that uses atomics, itself or in a helper.
fn adds_atomically(object: &Bound<'_, PyAny>) -> PyResult<bool> {
    let (py, torch) = (object.py(), bindings(object.py())?);
    if code_of(py, &module_of_class(&object.get_type()))? != Code::Launcher {
        return Ok(false);
    }
    let names: Vec<String> = torch.helper(py, &torch.python.kernel_names, (object,))?.extract()?;
    Ok(names.iter().any(|name| custom::is_atomic(name)))
}

/// What a function that is written in C may do, and its name.
pub fn builtin_of(function: &Bound<'_, PyAny>) -> PyResult<(Builtin, String)> {
    let py = function.py();
    let name = text(function.getattr(intern!(py, "__name__")));
    let mut module = text(function.getattr(intern!(py, "__module__")));
    if module.is_empty() {
        // A method belongs to the last class that has it: any before that are written in Python.
        let owner = function.getattr(intern!(py, "__self__"))?;
        let as_class = owner.cast::<PyType>().ok().map(|class| class.mro());
        for class in owner.get_type().mro().into_iter().chain(as_class.into_iter().flatten()) {
            let class = class.cast::<PyType>()?;
            if own_names(class)?.contains(&name)? {
                module = module_of_class(class);
            }
        }
    }
    Ok((Builtin::of(&module, &name, is_standard(py, &module)?), name))
}
