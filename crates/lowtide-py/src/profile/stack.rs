//! Reads the Python stack: the source lines, the running modules and the part of the step.

use lowtide_timeline::{Frame, Labels, NameId, StackId};
use pyo3::intern;
use pyo3::prelude::*;
use rustc_hash::FxHashMap;

/// So many of the user's frames are kept, from the innermost.
const DEEPEST: usize = 12;

/// Mirrors `lowtide._profile.probes.Probes`, which describes each field.
#[derive(FromPyObject)]
pub struct Probes {
    pub get_frame: Py<PyAny>,
    pub graph_task: Py<PyAny>,
    pub next_sequence: Py<PyAny>,
    pub set_eval_frame: Py<PyAny>,
    pub module_call: Py<PyAny>,
    pub engine_call: Py<PyAny>,
    pub optimizer_call: Py<PyAny>,
    pub torch_folder: String,
    pub own_folder: String,
    pub holdings: Py<PyAny>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    ModuleCall,
    EngineCall,
    OptimizerCall,
    Torch,
    Own,
    User,
}

/// What one look at the stack found.
#[derive(Default)]
pub struct Calls<'py> {
    pub stack: StackId,
    /// The frames of the innermost and the outermost module call.
    pub modules: Option<(Bound<'py, PyAny>, Bound<'py, PyAny>)>,
    /// A module was called after the latest backward or optimizer step began.
    pub in_module: bool,
    pub in_optimizer: bool,
    /// Only autograd's own threads have no frame from outside PyTorch and lowtide.
    pub has_user: bool,
    /// How many backwards are running on this thread.
    pub engines: u32,
    /// No Python but ours has been called since autograd's engine was, or since the thread began.
    pub at_engine: bool,
}

#[derive(Default)]
pub struct Codes {
    /// The code objects are held so that their addresses stay theirs.
    known: FxHashMap<usize, (Role, NameId, NameId, Py<PyAny>)>,
}

impl Codes {
    pub fn walk<'py>(
        &mut self,
        py: Python<'py>,
        probes: &Probes,
        labels: &mut Labels,
    ) -> PyResult<Calls<'py>> {
        let (mut calls, mut frames) = (Calls { at_engine: true, ..Calls::default() }, Vec::new());
        let mut next = probes.get_frame.bind(py).call0().ok();
        while let Some(frame) = next {
            let (role, file, function) = self.describe(&frame, probes, labels)?;
            if frames.is_empty() && role != Role::Own {
                calls.at_engine = role == Role::EngineCall;
            }
            let is_shown = if frames.is_empty() { role != Role::Own } else { role == Role::User };
            if is_shown && frames.len() < DEEPEST {
                let line = frame.getattr(intern!(py, "f_lineno"))?.extract().unwrap_or(0);
                frames.push(Frame { file, line, function });
            }
            match role {
                Role::ModuleCall => {
                    calls.in_module |= calls.engines == 0 && !calls.in_optimizer;
                    let innermost = calls.modules.map_or(frame.clone(), |(first, _)| first);
                    calls.modules = Some((innermost, frame.clone()));
                }
                Role::EngineCall => calls.engines += 1,
                Role::OptimizerCall => calls.in_optimizer = true,
                Role::User => calls.has_user = true,
                Role::Torch | Role::Own => {}
            }
            next = Some(frame.getattr(intern!(py, "f_back"))?).filter(|frame| !frame.is_none());
        }
        calls.stack = labels.stack(&frames);
        Ok(calls)
    }

    fn describe(
        &mut self,
        frame: &Bound<'_, PyAny>,
        probes: &Probes,
        labels: &mut Labels,
    ) -> PyResult<(Role, NameId, NameId)> {
        let code = frame.getattr(intern!(frame.py(), "f_code"))?;
        if let Some(&(role, file, function, _)) = self.known.get(&(code.as_ptr() as usize)) {
            return Ok((role, file, function));
        }
        let text = |name| PyResult::Ok(code.getattr(name)?.str()?.to_string_lossy().into_owned());
        let path = text("co_filename")?;
        let role = match () {
            _ if code.is(&probes.module_call) => Role::ModuleCall,
            _ if code.is(&probes.engine_call) => Role::EngineCall,
            _ if code.is(&probes.optimizer_call) => Role::OptimizerCall,
            _ if path.starts_with(&probes.torch_folder) => Role::Torch,
            _ if path.starts_with(&probes.own_folder) => Role::Own,
            // Inductor's generated files mean nothing to the user.
            _ if path.contains("torchinductor_") => Role::Own,
            _ => Role::User,
        };
        let (file, function) = (labels.name(&path), labels.name(&text("co_name")?));
        self.known.insert(code.as_ptr() as usize, (role, file, function, code.unbind()));
        Ok((role, file, function))
    }
}
