//! The arguments of `lowtide run`, checked before the script starts.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use clap::Args;
use lowtide_render::Medium;
use lowtide_text::Limit;

const EXAMPLES: &str = "\
Examples:
  lowtide run --budget 4GiB train.py --epochs 3
  lowtide run --budget min --report memory.html -m my_package.train
  torchrun --nproc-per-node 2 -m lowtide run --budget auto train.py
  accelerate launch -m lowtide run --budget auto train.py";

/// The options of `lowtide run`.
#[derive(Args)]
#[command(after_help = EXAMPLES, override_usage = "lowtide run [OPTIONS] <SCRIPT | -m MODULE> [ARGS]...")]
pub struct Run {
    /// The most tensor bytes in a step, weights included: a size such as 4GiB, auto, min, or off
    /// [default: auto]
    #[arg(long, value_name = "SIZE", value_parser = limit_or_off)]
    pub budget: Option<String>,
    /// Instead of --budget, the most growth within a step.
    #[arg(long, value_name = "SIZE", value_parser = limit, conflicts_with = "budget")]
    pub extra: Option<String>,
    /// The most host memory to offload to. With a size it is also used where that is faster, and 0
    /// forbids it [default: what the machine can spare, and only if a step does not fit]
    #[arg(long, value_name = "SIZE", value_parser = host)]
    pub host: Option<String>,
    /// A folder on a fast disk to offload to.
    #[arg(long, value_name = "DIR")]
    pub disk: Option<PathBuf>,
    /// Also tile matrix products, so that logits never exist. Results then agree only to rounding.
    #[arg(long)]
    pub inexact: bool,
    /// Check every op against a reference, and name any that makes a gradient wrong. It is slow.
    #[arg(long)]
    pub audit: bool,
    /// Write a page on where the memory went, also after an error. Ranks write OUT.rankN.html.
    #[arg(long, value_name = "OUT.html")]
    pub report: Option<PathBuf>,
    /// Replace the report if it exists.
    #[arg(long, requires = "report")]
    pub force: bool,
    /// Run a module, as `python -m` does. What follows it are its arguments.
    #[arg(short, value_name = "MODULE", num_args = 1.., allow_hyphen_values = true)]
    module: Vec<OsString>,
    /// The script, and then its arguments.
    #[arg(value_name = "SCRIPT", trailing_var_arg = true, required_unless_present = "module")]
    script: Vec<OsString>,
}

impl Run {
    /// What follows `python` in the command that would run the script plainly.
    pub fn target(&self) -> Vec<OsString> {
        let switch = (!self.module.is_empty()).then(|| OsString::from("-m"));
        switch.iter().chain(&self.module).chain(&self.script).cloned().collect()
    }
}

fn limit(text: &str) -> Result<String, String> {
    Limit::parse_typed(text).map(|_| text.to_owned()).map_err(|error| error.to_string())
}

fn host(text: &str) -> Result<String, String> {
    lowtide_text::parse_host(text).map(|_| text.to_owned())
}

fn limit_or_off(text: &str) -> Result<String, String> {
    if text == "off" { Ok(text.to_owned()) } else { limit(text) }
}

/// Where a rank's report goes: `out.html` becomes `out.rank1.html`.
pub fn report_path(path: PathBuf, rank: Option<u32>) -> PathBuf {
    let Some(rank) = rank else { return path };
    let mut extension = OsString::from(format!("rank{rank}"));
    if let Some(own) = path.extension() {
        extension.extend([".".as_ref(), own]);
    }
    path.with_extension(extension)
}

/// Why the report could not be written to `path`. Hours of training should not end with that news.
pub fn report_obstacle(path: PathBuf, force: bool) -> Option<String> {
    let (name, folder) = (path.display(), path.parent().unwrap_or(Path::new(".")));
    if path.is_dir() {
        Some(format!("{name} is a folder\nhelp: name a file, as in --report memory.html"))
    } else if !folder.is_dir() {
        Some(format!("the folder of {name} does not exist\nhelp: make it first"))
    } else if path.exists() && !force {
        Some(format!("{name} exists\nhelp: pick another name, or pass --force to replace it"))
    } else {
        Medium::obstacle(&path)
    }
}

#[cfg(test)]
mod tests {
    use crate::{Training, start};

    #[test]
    fn what_follows_the_script_or_the_module_is_its_own() {
        for target in ["train.py --budget 1", "-m train --audit"] {
            let line = format!("run --budget min {target}");
            let Ok(Training::Run(run)) = start(line.split(' ').map(Into::into).collect()) else {
                panic!("{line} is refused");
            };
            assert_eq!(run.target(), Vec::from_iter(target.split(' ')));
            assert_eq!((run.budget.as_deref(), run.audit), (Some("min"), false));
        }
    }
}
