//! `lowtide report`.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use clap::Args;
use lowtide_render::{Medium, Named, peaks_json, summary};
use lowtide_timeline::{Device, create_atomically, write_atomically};

use crate::files::{Outcome, load, parse_device};

#[derive(Args)]
pub struct Report {
    /// Files from profile.save, torch.cuda.memory._dump_snapshot or torch.profiler, gzipped or not.
    /// Later ones are compared with the first.
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Also write a page (.html) or a picture (.svg, .png).
    #[arg(short, long, value_name = "OUT")]
    output: Option<PathBuf>,
    /// Overwrite OUT if it exists.
    #[arg(long)]
    force: bool,
    /// Print each device's peaks as JSON, in place of the summary.
    #[arg(long)]
    json: bool,
    /// Show only this device, such as cuda:1.
    #[arg(long, value_parser = parse_device)]
    device: Option<Device>,
}

impl Report {
    pub fn run(self) -> Outcome {
        let output = self.output.as_deref().map(|path| self.check_output(path)).transpose()?;
        let timelines = self.files.iter().map(|path| load(path, self.device));
        let timelines = timelines.collect::<Result<Vec<_>, _>>()?;
        let names: Vec<_> = self.files.iter().map(|path| path.to_string_lossy()).collect();
        let named = names.iter().zip(&timelines).map(|(name, timeline)| Named { name, timeline });
        let files: Vec<_> = named.collect();

        let mut text = if self.json { peaks_json(&files) } else { summary(&files) };
        if let Some((path, medium)) = output {
            let bytes =
                medium.render(&files).ok_or("the picture is too large\nhelp: give fewer files")?;
            let write = if self.force { write_atomically } else { create_atomically };
            write(path, &bytes).map_err(|error| match error.source.kind() {
                ErrorKind::AlreadyExists => exists(path),
                _ => error.to_string(),
            })?;
            if !self.json {
                text += &format!("\n\nWrote {}", path.display());
            }
        }
        Ok((text, 0))
    }

    /// Finds what is wrong with the output before any time goes into reading.
    fn check_output<'a>(&self, path: &'a Path) -> Result<(&'a Path, Medium), String> {
        let Some(medium) = Medium::of(path) else {
            let help = "help: end its name with .html, .svg or .png";
            return Err(format!("cannot tell what to write to {}\n{help}", path.display()));
        };
        if !self.force && path.symlink_metadata().is_ok() {
            return Err(exists(path));
        }
        let target = path.canonicalize().ok();
        if target.is_some() && self.files.iter().any(|file| file.canonicalize().ok() == target) {
            return Err(format!("{} is also an input\nhelp: choose another name", path.display()));
        }
        Ok((path, medium))
    }
}

fn exists(path: &Path) -> String {
    format!("{} exists\nhelp: pass --force to overwrite it", path.display())
}
