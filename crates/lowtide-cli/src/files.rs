//! What the commands that read recordings share.

use std::io::{self, Write};
use std::panic::{UnwindSafe, catch_unwind};
use std::path::Path;

use lowtide_timeline::{Device, DeviceKind, Timeline};

/// The exit status for anything but an answer, as for a mistake on the command line.
const TROUBLE: i32 = 2;

/// What to print and the exit status, or the text of an error.
pub type Outcome = Result<(String, i32), String>;

/// Runs a command, prints its outcome, and returns the exit status.
pub fn conclude(command: impl FnOnce() -> Outcome + UnwindSafe) -> i32 {
    // Left to Python, a panic would exit with 1, which `fits` uses for no.
    let outcome = catch_unwind(command)
        .unwrap_or_else(|_| Err("this is a bug in lowtide; please report it".into()));
    let status = outcome.and_then(|(text, status)| match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(format!("cannot print: {error}"))
        }
        _ => Ok(status),
    });
    status.unwrap_or_else(|message| {
        // A closed pipe leaves nobody to tell.
        let _ = writeln!(io::stderr(), "error: {message}");
        TROUBLE
    })
}

/// Reads a file, and keeps only the trace of `device` if one is given.
pub fn load(path: &Path, device: Option<Device>) -> Result<Timeline, String> {
    let mut timeline = lowtide_timeline::load(path).map_err(|error| error.to_string())?;
    let Some(device) = device else { return Ok(timeline) };
    let present: Vec<_> = timeline.traces.iter().map(|trace| trace.device.to_string()).collect();
    timeline.traces.retain(|trace| trace.device == device);
    if timeline.traces.is_empty() {
        let present = if present.is_empty() { "no device".into() } else { present.join(", ") };
        return Err(format!("{} has no {device}\nhelp: it has {present}", path.display()));
    }
    Ok(timeline)
}

pub fn parse_device(text: &str) -> Result<Device, &'static str> {
    let numbered = text.parse().ok().map(|index| Device { kind: DeviceKind::Cuda, index });
    numbered.or(Device::parse(&text.to_lowercase())).ok_or("write cpu, mps, cuda or cuda:N")
}
