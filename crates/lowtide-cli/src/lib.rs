//! The grammar of the command line, and the commands that need no PyTorch.

mod files;
mod fits;
mod report;
mod run;

use std::ffi::OsString;

use clap::{Parser, Subcommand};

use crate::fits::Fits;
use crate::report::Report;
pub use crate::run::{Run, report_obstacle, report_path};

/// Fit a PyTorch training step in the memory you have, with the same gradients.
#[derive(Parser)]
#[command(name = "lowtide", bin_name = "lowtide", version)]
struct CommandLine {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    #[command(flatten)]
    Training(Training),
    /// Show where the memory goes in profiles or PyTorch memory snapshots, and compare them.
    Report(Report),
    /// Tell whether a recorded step fits a GPU of some capacity. Exits with 0 if so, and 1 if not.
    Fits(Fits),
}

// A doc comment here would become the program's description.
#[allow(missing_docs)]
#[derive(Subcommand)]
pub enum Training {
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
        #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u32).range(1..))]
        steps: u32,
        /// Sequences in a batch.
        #[arg(long, default_value_t = 8, value_parser = clap::value_parser!(u32).range(1..))]
        batch: u32,
        /// Tokens in a sequence.
        #[arg(long, default_value_t = 256, value_parser = clap::value_parser!(u32).range(2..))]
        length: u32,
        /// cpu, cuda or mps [default: the best there is]
        #[arg(long)]
        device: Option<String>,
    },
}

/// The command that needs PyTorch, or else the exit status once all has been done and printed.
pub fn start(arguments: Vec<OsString>) -> Result<Training, i32> {
    let words = std::iter::once("lowtide".into()).chain(arguments);
    let line = CommandLine::try_parse_from(words).map_err(|error| {
        // A closed pipe leaves nobody to tell.
        let _ = error.print();
        error.exit_code()
    })?;
    match line.command {
        Command::Training(command) => Ok(command),
        Command::Report(report) => Err(files::conclude(|| report.run())),
        Command::Fits(fits) => Err(files::conclude(|| fits.run())),
    }
}
