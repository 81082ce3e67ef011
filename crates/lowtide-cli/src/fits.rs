//! `lowtide fits`.

use std::path::PathBuf;

use clap::Args;
use lowtide_render::{Named, no_history_text, partial_text, verdict_json, verdict_text};
use lowtide_text::{Limit, LimitError};
use lowtide_timeline::cuda::Settings;
use lowtide_timeline::{Device, Lack, Trace, fits};

use crate::files::{Outcome, load, parse_device};

#[derive(Args)]
pub struct Fits {
    /// A file from profile.save, torch.cuda.memory._dump_snapshot or torch.profiler, gzipped or not.
    file: PathBuf,
    /// What the allocator may use, such as 4GiB: the card's memory less the CUDA context's share.
    #[arg(long, value_name = "SIZE", value_parser = parse_capacity, allow_hyphen_values = true)]
    capacity: u64,
    /// Allocator settings, as in PYTORCH_CUDA_ALLOC_CONF [default: those of the recording]
    #[arg(long, value_name = "SETTINGS", value_parser = parse_settings)]
    alloc_conf: Option<Settings>,
    /// Print the answer as JSON.
    #[arg(long)]
    json: bool,
    /// Judge this device, such as cuda:1 [default: the accelerator that needs most]
    #[arg(long, value_parser = parse_device)]
    device: Option<Device>,
}

impl Fits {
    pub fn run(self) -> Outcome {
        let timeline = load(&self.file, self.device)?;
        let file = Named { name: &self.file.to_string_lossy(), timeline: &timeline };
        let main = timeline.main_trace();
        // One moment can prove a no, but never a yes.
        let answerable = |trace: &&Trace| {
            main.is_some_and(|main| main.device.kind == trace.device.kind)
                && (trace.has_history() || trace.peaks().active > self.capacity)
        };
        let verdicts = timeline.traces.iter().filter(answerable).map(|trace| {
            let recorded = || Settings::recorded(&trace.settings);
            (trace, fits(trace, self.capacity, &self.alloc_conf.clone().unwrap_or_else(recorded)))
        });
        let neediest = verdicts.rev().max_by_key(|(_, it)| (!it.fits, it.smallest_capacity));
        let (trace, verdict) = neediest.ok_or_else(|| no_history_text(file, main))?;
        if verdict.fits && trace.lacks == Some(Lack::OlderBlocks) {
            return Err(partial_text(file, &verdict));
        }
        let text =
            if self.json { verdict_json(&verdict) } else { verdict_text(file, trace, &verdict) };
        Ok((text, if verdict.fits { 0 } else { 1 }))
    }
}

fn parse_capacity(text: &str) -> Result<u64, String> {
    match Limit::parse_typed(text) {
        Ok(Limit::Bytes(bytes)) => Ok(bytes),
        Ok(Limit::Auto | Limit::Min) | Err(LimitError::Unreadable(_)) => {
            Err("it is not a size\nhelp: write a number and a unit, as in 4GiB or 3.83GB".into())
        }
        Err(error) => Err(error.to_string()),
    }
}

/// People paste the whole assignment, quotes and all.
fn parse_settings(text: &str) -> Result<Settings, String> {
    let value = text.split_once("ALLOC_CONF=").map_or(text, |(_, value)| value);
    Settings::parse(value.trim().trim_matches(['"', '\''])).map_err(|error| error.to_string())
}
