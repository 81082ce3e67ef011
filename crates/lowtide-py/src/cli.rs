//! The command line: its grammar, progress bar and tables.

use std::collections::HashMap;
use std::ffi::OsString;

use clap::{Parser, Subcommand};
use indicatif::{ProgressBar, ProgressStyle};
use lowtide_text::DemoRun;
use pyo3::exceptions::PySystemExit;
use pyo3::prelude::*;

use crate::files::{self, Fits, Report};
use crate::launch::Run;

/// Fit a PyTorch training step in the memory you have, with the same gradients.
#[derive(Parser)]
#[command(name = "lowtide", bin_name = "lowtide", version)]
struct CommandLine {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a training script unchanged, with each of its steps under a budget.
    Run(Run),
    /// Test lowtide on this machine with small built-in models. Exits with 1 on a fault of its own.
    Check {
        /// cpu, cuda, cuda:N or mps [default: the best there is]
        #[arg(long)]
        device: Option<String>,
        /// Print one JSON document, and send the table to standard error.
        #[arg(long)]
        json: bool,
        /// Run only these cases, or families of cases such as `attention`.
        #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
        only: Vec<String>,
    },
    /// Fine-tune a pretrained language model three ways, and compare memory, time and weights.
    Demo {
        /// A causal language model on the Hugging Face hub, or a folder [default: distilgpt2]
        #[arg(long)]
        model: Option<String>,
        /// Optimizer steps for each way.
        #[arg(long, default_value_t = 4, value_parser = clap::value_parser!(u32).range(1..))]
        steps: u32,
        /// Sequences in a batch.
        #[arg(long, default_value_t = 4, value_parser = clap::value_parser!(u32).range(1..))]
        batch: u32,
        /// Tokens in a sequence.
        #[arg(long, default_value_t = 256, value_parser = clap::value_parser!(u32).range(2..))]
        length: u32,
        /// cpu, cuda or mps [default: the best there is]
        #[arg(long)]
        device: Option<String>,
    },
    /// Show where the memory goes in profiles or PyTorch memory snapshots, and compare them.
    Report(Report),
    /// Tell whether a recorded step fits a GPU of some capacity. Exits with 0 if so, and 1 if not.
    Fits(Fits),
}

/// The name and options of a subcommand that Python must run.
/// For help, a mistake or a subcommand that needs no Python, prints and raises `SystemExit`.
#[pyfunction]
pub fn parse_command_line(
    py: Python<'_>,
    arguments: Vec<OsString>,
) -> PyResult<(&'static str, HashMap<&'static str, Py<PyAny>>)> {
    use pyo3::IntoPyObjectExt;
    let words = std::iter::once("lowtide".into()).chain(arguments);
    let line = CommandLine::try_parse_from(words).map_err(|error| {
        // A closed pipe leaves nobody to tell.
        let _ = error.print();
        PySystemExit::new_err(error.exit_code())
    })?;
    match line.command {
        Command::Run(run) => Ok(("run", run.options(py)?)),
        Command::Check { device, json, only } => {
            let options = [
                ("device", device.into_py_any(py)?),
                ("as_json", json.into_py_any(py)?),
                ("only", only.into_py_any(py)?),
            ];
            Ok(("check", options.into()))
        }
        Command::Demo { model, steps, batch, length, device } => {
            let options = [
                ("model", model.into_py_any(py)?),
                ("steps", steps.into_py_any(py)?),
                ("batch", batch.into_py_any(py)?),
                ("length", length.into_py_any(py)?),
                ("device", device.into_py_any(py)?),
            ];
            Ok(("demo", options.into()))
        }
        Command::Report(report) => Err(files::run_and_exit(py, || report.run())),
        Command::Fits(fits) => Err(files::run_and_exit(py, || fits.run())),
    }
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
