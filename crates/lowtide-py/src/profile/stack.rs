//! Reads the Python stack: the source lines and the running modules.

use lowtide_profile::{Calls, Code};
use lowtide_timeline::{Frame, Labels, NameId};
use pyo3::intern;
use pyo3::prelude::*;
use rustc_hash::FxHashMap;

/// Mirrors `lowtide._profile.probes.Probes`, which describes each field.
#[derive(FromPyObject)]
pub struct Probes {
    pub get_frame: Py<PyAny>,
    pub graph_task: Py<PyAny>,
    pub next_sequence: Py<PyAny>,
    pub set_eval_frame: Py<PyAny>,
    pub module_type: Py<PyAny>,
    pub module_call: Py<PyAny>,
    pub engine_call: Py<PyAny>,
    pub optimizer_call: Py<PyAny>,
    pub torch_folder: String,
    pub own_folder: String,
    pub holdings: Py<PyAny>,
}

/// The frames of the module calls, innermost first.
pub type Modules<'py> = Vec<Bound<'py, PyAny>>;

#[derive(Default)]
pub struct Codes {
    /// The code objects are held so that their addresses stay theirs.
    known: FxHashMap<usize, (Code, NameId, NameId, Py<PyAny>)>,
}

impl Codes {
    pub fn walk<'py>(
        &mut self,
        py: Python<'py>,
        probes: &Probes,
        labels: &mut Labels,
    ) -> PyResult<(Calls, Modules<'py>)> {
        let (mut calls, mut modules) = (Calls::default(), Modules::new());
        let mut next = probes.get_frame.bind(py).call0().ok();
        while let Some(frame) = next {
            let (role, file, function) = self.describe(&frame, probes, labels)?;
            calls.visit(role, || {
                let line = frame.getattr(intern!(py, "f_lineno"))?.extract().unwrap_or(0);
                PyResult::Ok(Frame { file, line, function })
            })?;
            if role == Code::ModuleCall {
                modules.push(frame.clone());
            }
            next = Some(frame.getattr(intern!(py, "f_back"))?).filter(|frame| !frame.is_none());
        }
        Ok((calls, modules))
    }

    fn describe(
        &mut self,
        frame: &Bound<'_, PyAny>,
        probes: &Probes,
        labels: &mut Labels,
    ) -> PyResult<(Code, NameId, NameId)> {
        let code = frame.getattr(intern!(frame.py(), "f_code"))?;
        if let Some(&(role, file, function, _)) = self.known.get(&(code.as_ptr() as usize)) {
            return Ok((role, file, function));
        }
        let text = |name| PyResult::Ok(code.getattr(name)?.str()?.to_string_lossy().into_owned());
        let path = text("co_filename")?;
        let role = match () {
            _ if code.is(&probes.module_call) => Code::ModuleCall,
            _ if code.is(&probes.engine_call) => Code::EngineCall,
            _ if code.is(&probes.optimizer_call) => Code::OptimizerCall,
            _ => Code::in_file(&path, &probes.torch_folder, &probes.own_folder),
        };
        let (file, function) = (labels.name(&path), labels.name(&text("co_name")?));
        self.known.insert(code.as_ptr() as usize, (role, file, function, code.unbind()));
        Ok((role, file, function))
    }
}
