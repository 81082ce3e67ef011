//! A finished timeline, for Python: its figures, its views and its file.

use std::io::ErrorKind;
use std::iter::once;
use std::path::PathBuf;

use lowtide_render::{Medium, Named};
use lowtide_timeline::{
    By, Kind, Level, SaveError, Timeline, Trace, create_atomically, to_bytes, usage,
    write_atomically,
};
use pyo3::exceptions::{PyFileExistsError, PyOSError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyDict;

/// The memory of one kind, phase, module, line or tensor. Sizes are bytes.
#[pyclass(frozen, get_all, module = "lowtide._native.profile")]
pub struct Usage {
    /// What it is.
    name: String,
    /// What it held when active memory was highest.
    at_peak: u64,
    /// What it allocated in all.
    allocated: u64,
    /// How many blocks it allocated.
    count: u64,
    /// The most that was active on the device while it allocated.
    peak_active: u64,
    /// The most that was reserved then.
    peak_reserved: u64,
}

#[pymethods]
impl Usage {
    fn __repr__(&self) -> String {
        let Usage { name, at_peak, allocated, count, peak_active, peak_reserved } = self;
        format!(
            "Usage(name={name:?}, at_peak={at_peak}, allocated={allocated}, count={count}, \
             peak_active={peak_active}, peak_reserved={peak_reserved})"
        )
    }
}

/// A timeline, and the name under which views show it.
#[pyclass(frozen, module = "lowtide._native.profile")]
pub struct Recording {
    timeline: Timeline,
    name: &'static str,
    /// The figures are those of this device.
    #[pyo3(get)]
    device: String,
    #[pyo3(get)]
    peak_active: u64,
    #[pyo3(get)]
    peak_reserved: u64,
}

impl Recording {
    pub fn new(mut timeline: Timeline, name: &'static str) -> Recording {
        if timeline.traces.is_empty() {
            timeline.traces.push(Trace::default());
        }
        let main = main_trace(&timeline);
        let (device, peaks) = (main.device.to_string(), main.peaks());
        Recording {
            timeline,
            name,
            device,
            peak_active: peaks.active,
            peak_reserved: peaks.reserved,
        }
    }

    fn named(&self) -> [Named<'_>; 1] {
        [Named { name: self.name, timeline: &self.timeline }]
    }
}

fn main_trace(timeline: &Timeline) -> &Trace {
    timeline.main_trace().unwrap_or(&timeline.traces[0])
}

#[pymethods]
impl Recording {
    #[getter]
    fn notes(&self) -> Vec<String> {
        self.timeline.notes.clone()
    }

    /// The rows, and their table.
    fn usage(&self, by: &str) -> PyResult<(Vec<Usage>, String)> {
        let grouping = match by {
            "kind" => By::Kind,
            "phase" => By::Phase,
            "module" => By::Module,
            "line" => By::Line,
            "library line" => By::LibraryLine,
            "tensor" => By::Tensor,
            _ => {
                return Err(PyValueError::new_err(format!(
                    "memory cannot be grouped by {by:?}\nhelp: use \"kind\", \"phase\", \
                     \"module\", \"line\", \"library line\" or \"tensor\""
                )));
            }
        };
        let mut rows = usage(main_trace(&self.timeline), &self.timeline.labels, grouping);
        rows.iter_mut()
            .filter(|row| row.name.is_empty())
            .for_each(|row| row.name = "(none)".into());
        let table = lowtide_profile::usage_table(by, &rows);
        let convert = |it: lowtide_timeline::Usage| Usage {
            name: it.name,
            at_peak: it.at_peak,
            allocated: it.allocated,
            count: it.count,
            peak_active: it.peak_active,
            peak_reserved: it.peak_reserved,
        };
        Ok((rows.into_iter().map(convert).collect(), table))
    }

    /// Columns with a row for the start, and one for each event.
    fn over_time<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let trace = main_trace(&self.timeline);
        let levels: Vec<_> =
            once(Level::default()).chain(trace.levels()).skip(trace.opening).collect();
        let columns = PyDict::new(py);
        let times = trace.events[trace.opening..].iter().map(|event| event.time_us as f64 / 1e6);
        let seconds = once(0.0).chain(times);
        columns.set_item("seconds", seconds.collect::<Vec<_>>())?;
        let column = |name, read: &dyn Fn(&Level) -> u64| {
            columns.set_item(name, levels.iter().map(read).collect::<Vec<_>>())
        };
        column("active", &|level| level.active)?;
        column("reserved", &|level| level.reserved)?;
        for kind in Kind::ALL {
            column(kind.name(), &|level| level.by_kind[kind as usize])?;
        }
        column("cached", &|level| level.reserved.saturating_sub(level.active))?;
        Ok(columns)
    }

    fn summary(&self, py: Python<'_>) -> String {
        py.detach(|| lowtide_render::summary(&self.named()))
    }

    fn notebook(&self, py: Python<'_>) -> String {
        py.detach(|| lowtide_render::notebook(&self.named()))
    }

    /// Writes a page or a picture if the name says so, and otherwise the timeline itself.
    fn save(&self, py: Python<'_>, path: PathBuf, force: bool) -> PyResult<()> {
        if let Some(obstacle) = Medium::obstacle(&path) {
            return Err(PyValueError::new_err(obstacle));
        }
        let contents = py.detach(|| match Medium::of(&path) {
            Some(medium) => medium.render(&self.named()),
            None => Some(to_bytes(&self.timeline)),
        });
        let contents = contents.ok_or_else(|| PyValueError::new_err("the picture is too large"))?;
        let write = if force { write_atomically } else { create_atomically };
        py.detach(|| write(&path, &contents)).map_err(|SaveError { path, source }| {
            if source.kind() == ErrorKind::AlreadyExists {
                let help = "help: pass force=True to overwrite it";
                return PyFileExistsError::new_err(format!("{} exists\n{help}", path.display()));
            }
            let cause = match source.kind() {
                ErrorKind::NotFound => {
                    format!("cannot save the {}: its folder is missing", self.name)
                }
                kind => format!("cannot save the {}: {kind}", self.name),
            };
            PyOSError::new_err((source.raw_os_error(), cause, path.into_os_string()))
        })
    }
}
