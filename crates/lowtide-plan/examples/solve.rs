//! Prints a schedule for a graph as one JSON array of op indices.
//!
//! usage: solve GRAPH.json LIMIT_BYTES [quick|normal|thorough]
//!
//! The graph is `{"ops": [{"cost", "bytes", "inputs"}]}`, in the order of first runs.

use std::error::Error;
use std::process::ExitCode;

use lowtide_plan::sequence::{self, SequenceOp};
use lowtide_plan::{Effort, Planner};
use lowtide_units::Bytes;

const USAGE: &str = "usage: solve GRAPH.json LIMIT_BYTES [quick|normal|thorough]";

#[derive(serde::Deserialize)]
struct GraphFile {
    ops: Vec<SequenceOp>,
}

fn run() -> Result<Option<Vec<usize>>, Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [path, limit, rest @ ..] = &arguments[..] else { return Err(USAGE.into()) };
    let limit =
        limit.parse().map_err(|_| format!("{limit:?} is not a number of bytes\n{USAGE}"))?;
    let effort = match rest.first().map(String::as_str) {
        Some("quick") => Effort::Quick,
        Some("normal") => Effort::Normal,
        Some("thorough") | None => Effort::Thorough,
        Some(_) => return Err(USAGE.into()),
    };
    let text = std::fs::read_to_string(path).map_err(|error| format!("{path}: {error}"))?;
    let file: GraphFile = serde_json::from_str(text.trim_start_matches('\u{feff}'))
        .map_err(|error| format!("{path}: {error}"))?;
    let problem = sequence::problem(&file.ops).ok_or(format!("{path}: an op reads a later op"))?;
    let solution = Planner::new(&problem, effort).within(Bytes(limit), u64::MAX)?;
    Ok(solution.map(|solution| sequence::schedule(&solution.plan)))
}

fn main() -> ExitCode {
    match run() {
        Ok(Some(schedule)) => {
            println!("{schedule:?}");
            ExitCode::SUCCESS
        }
        Ok(None) => {
            eprintln!("no schedule was found within that limit");
            ExitCode::FAILURE
        }
        Err(error) => {
            eprintln!("{error}");
            ExitCode::from(2)
        }
    }
}
