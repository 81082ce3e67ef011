//! A standalone script that shows a faulty kernel to its maintainers.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use super::{Arg, Call, Case};
use crate::Finding;
use crate::words::{list, shape};

const TEMPLATE: &str = include_str!("script.py.in");

/// The smallest case known to show a fault.
#[derive(Clone, Debug)]
pub struct Reproduction {
    /// The call and its data.
    pub case: Case,
    error: f64,
    is_stale: bool,
}

impl Reproduction {
    pub(crate) fn new(case: Case, error: f64, is_stale: bool) -> Reproduction {
        Reproduction { case, error, is_stale }
    }

    /// Writes the script under a name that is free, as is the `.pt` file of that name, from which
    /// it loads a list of the operands, row-major.
    pub fn save(
        &self,
        folder: &Path,
        finding: &Finding,
        torch_version: &str,
    ) -> io::Result<PathBuf> {
        fs::create_dir_all(folder)?;
        let op = self.case.call.rule.op.split('.').nth(1).unwrap_or("op").trim_matches('_');
        let suffixes =
            std::iter::once(String::new()).chain((2u32..).map(|copy| format!("_{copy}")));
        let paths = suffixes.map(|suffix| folder.join(format!("repro_{op}{suffix}.py")));
        for path in paths.filter(|path| !path.with_extension("pt").exists()) {
            match File::create_new(&path) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
                file => {
                    return file?
                        .write_all(self.script(finding, torch_version).as_bytes())
                        .map(|()| path);
                }
            }
        }
        Err(ErrorKind::AlreadyExists.into())
    }

    fn script(&self, finding: &Finding, torch_version: &str) -> String {
        let Case { call, operands } = &self.case;
        let layouts = operands.iter().enumerate().map(|(index, operand)| {
            let spec = operand.spec();
            format!(
                "    ({}, {}, \"{}\"),  # {}: {}{}\n",
                shape(&spec.strides),
                spec.offset,
                spec.device.as_deref().unwrap_or("cpu"),
                call.operand_name(index),
                spec.dtype.name(),
                shape(&spec.sizes),
            )
        });
        let trigger = finding.trigger.iter().map(|trigger| format!("trigger: {trigger}"));
        let notes = finding.message.lines().map(String::from).chain(trigger);
        let has_own_statistics = call.is_decomposed && !call.rule.is_backward;
        let outputs = (0..8).filter(|&it| call.leaves_open(it) || (has_own_statistics && it > 0));
        TEMPLATE
            .replace("@OP@", &call.rule.op)
            .replace("@VERSION@", torch_version)
            .replace("@NOTES@", &notes.collect::<Vec<_>>().join("\n"))
            .replace("@LAYOUTS@\n", &layouts.collect::<String>())
            .replace("@SCRATCH@", &list(outputs.map(|index| index.to_string())))
            .replace("@LIMIT@", &format!("{:.1e}", self.error.min(1.0) / 4.0))
            .replace("@STALE@", &Arg::Bool(self.is_stale).source(&|_| String::new()))
            .replace("@REFERENCE@", &reference(call))
            .replace("@ARGUMENTS@", &arguments(call))
    }
}

fn reference(call: &Call) -> String {
    let (op, arguments) = (&call.rule.op, arguments(&call.for_reference()));
    match call.is_decomposed {
        true => format!("torch._decomp.decomposition_table[torch.ops.{op}]({arguments})"),
        false => format!("torch.ops.{op}({arguments})"),
    }
}

fn arguments(call: &Call) -> String {
    list(call.args.iter().enumerate().map(|(index, (parameter, arg))| {
        let value = arg.source(&|operand| format!("x[{operand}]"));
        let name = &call.rule.parameters[*parameter];
        if index < call.positional { value } else { format!("{name}={value}") }
    }))
}
