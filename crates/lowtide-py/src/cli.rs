//! The command line: its options as Python takes them, its progress bar and tables.

use std::collections::HashMap;
use std::ffi::OsString;

use indicatif::{ProgressBar, ProgressStyle};
use lowtide_cli::Training;
use lowtide_text::DemoRun;
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PySystemExit;
use pyo3::prelude::*;

/// The name and options of a subcommand that Python must run.
/// For help, a mistake or a subcommand that needs no Python, prints and raises `SystemExit`.
#[pyfunction]
pub fn parse_command_line(
    py: Python<'_>,
    arguments: Vec<OsString>,
) -> PyResult<(&'static str, HashMap<&'static str, Py<PyAny>>)> {
    Ok(match py.detach(|| lowtide_cli::start(arguments)).map_err(PySystemExit::new_err)? {
        Training::Run(run) => {
            let options = [
                ("target", run.target().into_py_any(py)?),
                ("budget", run.budget.into_py_any(py)?),
                ("extra", run.extra.into_py_any(py)?),
                ("host", run.host.into_py_any(py)?),
                ("disk", run.disk.into_py_any(py)?),
                ("inexact", run.inexact.into_py_any(py)?),
                ("audit", run.audit.into_py_any(py)?),
                ("report", run.report.into_py_any(py)?),
                ("force", run.force.into_py_any(py)?),
            ];
            ("run", options.into())
        }
        Training::Check { device, json, only } => {
            let options = [
                ("device", device.into_py_any(py)?),
                ("as_json", json.into_py_any(py)?),
                ("only", only.into_py_any(py)?),
            ];
            ("check", options.into())
        }
        Training::Demo { model, steps, batch, length, device } => {
            let options = [
                ("model", model.into_py_any(py)?),
                ("steps", steps.into_py_any(py)?),
                ("batch", batch.into_py_any(py)?),
                ("length", length.into_py_any(py)?),
                ("device", device.into_py_any(py)?),
            ];
            ("demo", options.into())
        }
    })
}

/// A progress bar on a terminal, and a line for each step elsewhere.
#[pyclass(frozen, module = "lowtide._native")]
pub struct Progress(ProgressBar);

#[pymethods]
impl Progress {
    #[new]
    fn new(title: String, steps: u64) -> Progress {
        let style = ProgressStyle::with_template("{prefix:24} {bar:24} {pos}/{len} {msg}");
        let style = style.unwrap_or_else(|_| ProgressStyle::default_bar());
        let bar = ProgressBar::new(steps).with_style(style).with_prefix(title);
        bar.tick();
        Progress(bar)
    }

    fn advance(&self, message: String) {
        let bar = &self.0;
        bar.inc(1);
        if bar.is_hidden() {
            eprintln!(
                "{:24} step {}/{} {message}",
                bar.prefix(),
                bar.position(),
                bar.length().unwrap_or(0)
            );
        }
        bar.set_message(message);
        if Some(bar.position()) == bar.length() {
            bar.finish();
            if !bar.is_hidden() {
                eprintln!();
            }
        }
    }
}

/// Compares runs, each a name, peak, step times, last loss and whether its weights are the first's.
#[pyfunction]
pub fn demo_table(runs: Vec<(String, u64, Vec<f64>, f64, bool)>) -> String {
    let run =
        |(name, peak, seconds, loss, identical)| DemoRun { name, peak, seconds, loss, identical };
    lowtide_text::demo_table(&runs.into_iter().map(run).collect::<Vec<_>>())
}
