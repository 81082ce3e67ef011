//! Finds the user's source line and module for an op, from the Python stack.
//!
//! Module hooks would do it too, but they change which paths `nn.Module` and the compiler take.

use std::hash::Hash;

use indexmap::IndexMap;
use indexmap::map::Entry;
use lowtide_tape::Site;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyWeakrefMethods, PyWeakrefReference};
use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::torch::bindings;

/// The roles that `lowtide._torch.describe.describe_code` tells apart.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    Library,
    ModuleCall,
    Compiled,
    User,
}

/// Numbers things from 1, and names them by their numbers.
#[derive(Default)]
struct Names<K>(IndexMap<K, String, FxBuildHasher>);

impl<K: Hash + Eq> Names<K> {
    fn number(&mut self, key: K, name: impl FnOnce() -> PyResult<String>) -> PyResult<u32> {
        let entry = self.0.entry(key);
        let number = entry.index() as u32 + 1;
        if let Entry::Vacant(entry) = entry {
            entry.insert(name()?);
        }
        Ok(number)
    }

    fn name(&self, number: u32) -> Option<String> {
        Some(self.0.get_index((number as usize).checked_sub(1)?)?.1.clone())
    }
}

struct KnownModule {
    module: Py<PyWeakrefReference>,
    name: u32,
    class: u32,
}

/// It is held weakly, since Dynamo's compiled graphs live for as long as its code objects do.
struct KnownCode {
    code: Py<PyWeakrefReference>,
    role: Role,
    file: u32,
}

#[derive(Default)]
pub struct Sites {
    codes: FxHashMap<usize, KnownCode>,
    files: Names<String>,
    lines: Names<(u32, i64)>,
    modules: FxHashMap<usize, KnownModule>,
    labels: Names<String>,
}

impl Sites {
    /// The site of the running op, and whether compiled code called it.
    pub fn here(&mut self, py: Python<'_>, op: u32) -> PyResult<(Site, bool)> {
        let mut site = Site { op, ..Site::default() };
        let mut is_compiled = false;
        let mut next = bindings(py)?.get_frame.bind(py).call0().ok();
        while let Some(frame) = next.filter(|_| site.line == 0 || site.module == 0) {
            let (role, file) = self.code_of(&frame)?;
            match role {
                Role::User if site.line == 0 => {
                    let line = frame.getattr(intern!(py, "f_lineno"))?.extract().unwrap_or(0);
                    let name =
                        || Ok(format!("{}:{line}", self.files.name(file).unwrap_or_default()));
                    site.line = self.lines.number((file, line), name)?;
                }
                Role::ModuleCall if site.module == 0 => {
                    (site.module, site.class) = self.module(&frame)?
                }
                Role::Compiled => is_compiled = true,
                _ => {}
            }
            next = caller(&frame)?;
        }
        Ok((site, is_compiled))
    }

    pub fn line(&self, site: Site) -> String {
        self.lines.name(site.line).unwrap_or_else(|| "an unknown line".into())
    }

    pub fn module_name(&self, module: u32) -> Option<String> {
        self.labels.name(module)
    }

    /// The role and the file of the code that `frame` runs.
    fn code_of(&mut self, frame: &Bound<'_, PyAny>) -> PyResult<(Role, u32)> {
        let py = frame.py();
        let code = frame.getattr(intern!(py, "f_code"))?;
        let is_alive = |known: &KnownCode| known.code.bind(py).upgrade().is_some();
        if let Some(known) = self.codes.get(&(code.as_ptr() as usize)).filter(|it| is_alive(it)) {
            return Ok((known.role, known.file));
        }
        let torch = bindings(py)?;
        let described: String = torch.helper(py, &torch.describe_code, (frame,))?.extract()?;
        let role = match described.as_str() {
            "library" => Role::Library,
            "module" => Role::ModuleCall,
            "compiled" => Role::Compiled,
            _ => Role::User,
        };
        let path = code.getattr("co_filename")?.str()?.to_string_lossy().into_owned();
        let file = self.files.number(path.clone(), || Ok(path))?;
        if self.codes.len() == self.codes.capacity() {
            self.codes.retain(|_, known| is_alive(known));
        }
        let known = KnownCode { code: PyWeakrefReference::new(&code)?.unbind(), role, file };
        self.codes.insert(code.as_ptr() as usize, known);
        Ok((role, file))
    }

    fn known(&self, module: &Bound<'_, PyAny>) -> Option<(u32, u32)> {
        let known = self.modules.get(&(module.as_ptr() as usize))?;
        known.module.bind(module.py()).upgrade().map(|_| (known.name, known.class))
    }

    /// Names the module that `frame` is calling, by its path from the outermost running module.
    fn module(&mut self, frame: &Bound<'_, PyAny>) -> PyResult<(u32, u32)> {
        let py = frame.py();
        let module = called_module(frame)?;
        if let Some(known) = self.known(&module) {
            return Ok(known);
        }
        let (mut outermost, mut next) = (frame.clone(), caller(frame)?);
        while let Some(frame) = next {
            next = caller(&frame)?;
            if self.code_of(&frame)?.0 == Role::ModuleCall {
                outermost = frame;
            }
        }
        // A module made inside a forward is in no tree, and is not worth walking the model for.
        let root = Some(called_module(&outermost)?).filter(|root| self.known(root).is_none());
        let torch = bindings(py)?;
        let named = torch.helper(py, &torch.name_modules, (root, &module))?;
        if self.modules.len() == self.modules.capacity() {
            self.modules.retain(|_, known| known.module.bind(py).upgrade().is_some());
        }
        for (module, name, class) in named.extract::<Vec<(Bound<PyAny>, String, String)>>()? {
            let known = KnownModule {
                name: self.labels.number(name.clone(), || Ok(name))?,
                class: self.labels.number(class.clone(), || Ok(class))?,
                module: PyWeakrefReference::new(&module)?.unbind(),
            };
            self.modules.insert(module.as_ptr() as usize, known);
        }
        Ok(self.known(&module).unwrap_or_default())
    }
}

fn caller<'py>(frame: &Bound<'py, PyAny>) -> PyResult<Option<Bound<'py, PyAny>>> {
    Ok(Some(frame.getattr(intern!(frame.py(), "f_back"))?).filter(|frame| !frame.is_none()))
}

fn called_module<'py>(frame: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    frame.getattr(intern!(frame.py(), "f_locals"))?.get_item(intern!(frame.py(), "self"))
}
