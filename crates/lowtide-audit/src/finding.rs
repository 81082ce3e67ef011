//! What an audit reports, as text and as JSON.

use std::fmt;
use std::sync::Arc;

use serde::Serialize;

use crate::Spec;
use crate::words::{counted, list, shape};

/// A finding lists no more inputs than this in its text.
const INPUTS_SHOWN: usize = 4;

/// What a check makes of a kernel's result, or of a formula.
#[derive(Clone, Debug, PartialEq)]
pub enum Verdict<How> {
    /// Within what rounding explains.
    Right,
    /// Rounding, overflow or a kink could explain almost anything.
    Unsure,
    /// Beyond it.
    Wrong(How),
}

/// What sort of thing went wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    /// An op's result differs from the reference.
    Kernel,
    /// An op's result depends on what a reused buffer held.
    StaleMemory,
    /// PyTorch's checkpoint's second run differs from its first.
    Recompute,
    /// A backward is not the derivative of its forward.
    Formula,
    /// A compiled region differs from its eager run.
    Compiled,
}

/// The part of the step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Phase {
    Forward,
    Backward,
    Optimizer,
}

impl Kind {
    /// As users see it.
    pub fn name(self) -> &'static str {
        ["kernel", "stale-memory", "recompute", "formula", "compiled"][self as usize]
    }
}

impl Phase {
    /// As users see it.
    pub fn name(self) -> &'static str {
        ["forward", "backward", "optimizer"][self as usize]
    }
}

/// An op, and the user's code that called it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Place {
    /// As in `aten.mm.default`, or a Function's class name.
    pub op: String,
    /// As in `train.py:12`.
    pub location: String,
    /// The innermost running module, as in `blocks.0.up (Linear)`.
    pub module: Option<String>,
}

/// A shared [`Place`].
pub type Site = Arc<Place>;

/// One root cause.
#[derive(Clone, Debug)]
pub struct Finding {
    /// What sort of thing went wrong.
    pub kind: Kind,
    /// Where it was first seen.
    pub place: Place,
    /// When it was first seen.
    pub phase: Phase,
    /// The op's tensor arguments.
    pub inputs: Vec<Spec>,
    /// The norm of the error over that of the right result; infinite if they cannot be compared.
    pub error: f64,
    /// A fixed word or two for the cause, for programs to match.
    pub cause: &'static str,
    /// What happened, in a line or a few.
    pub message: String,
    /// What it takes to set the fault off, where that was found.
    pub trigger: Option<String>,
    /// What to do.
    pub help: String,
    /// How often it has happened.
    pub count: u64,
    /// Whether the right result was put in place of the wrong one.
    pub repaired: bool,
}

#[derive(Serialize)]
pub(crate) struct Record<'a> {
    kind: &'static str,
    #[serde(flatten)]
    place: &'a Place,
    phase: &'static str,
    shapes: Vec<&'a [usize]>,
    strides: Vec<&'a [usize]>,
    dtypes: Vec<&'static str>,
    /// JSON has no infinity, so that becomes `null`.
    error: f64,
    cause: &'static str,
    message: &'a str,
    trigger: Option<&'a str>,
    help: &'a str,
    count: u64,
    repaired: bool,
}

impl Finding {
    /// A first sighting in backward, with no trigger and no words yet.
    pub(crate) fn new(kind: Kind, cause: &'static str, place: Place, error: f64) -> Finding {
        Finding {
            kind,
            place,
            phase: Phase::Backward,
            inputs: Vec::new(),
            error,
            cause,
            message: String::new(),
            trigger: None,
            help: String::new(),
            count: 1,
            repaired: false,
        }
    }

    pub(crate) fn record(&self) -> Record<'_> {
        Record {
            kind: self.kind.name(),
            place: &self.place,
            phase: self.phase.name(),
            shapes: self.inputs.iter().map(|spec| &spec.sizes[..]).collect(),
            strides: self.inputs.iter().map(|spec| &spec.strides[..]).collect(),
            dtypes: self.inputs.iter().map(|spec| spec.dtype.name()).collect(),
            error: self.error,
            cause: self.cause,
            message: &self.message,
            trigger: self.trigger.as_deref(),
            help: &self.help,
            count: self.count,
            repaired: self.repaired,
        }
    }

    /// Whether it is about an op's kernel, whatever the cause.
    pub fn blames_kernel(&self) -> bool {
        self.kind == Kind::Kernel || (self.kind == Kind::StaleMemory && self.cause != UNWRITTEN)
    }
}

/// The cause of a finding about a buffer that the user's code left uninitialised.
pub(crate) const UNWRITTEN: &str = "unwritten-buffer";

pub(crate) fn describe(spec: &Spec) -> String {
    let mut text = format!("{}{}", spec.dtype.name(), shape(&spec.sizes));
    if !spec.is_row_major() {
        text += &format!(" with strides {}", shape(&spec.strides));
    }
    text
}

impl fmt::Display for Finding {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Place { op, location, module } = &self.place;
        write!(out, "{}: {op} in {}, at {location}", self.kind.name(), self.phase.name())?;
        module.iter().try_for_each(|module| write!(out, " in {module}"))?;
        if self.count > 1 {
            write!(out, " ({})", counted(self.count, "time"))?;
        }
        self.message.lines().try_for_each(|line| write!(out, "\n  {line}"))?;
        if !self.inputs.is_empty() {
            let shown = list(self.inputs.iter().take(INPUTS_SHOWN).map(describe));
            let more = if self.inputs.len() > INPUTS_SHOWN { ", ..." } else { "" };
            write!(out, "\n  inputs: {shown}{more}")?;
        }
        self.trigger.iter().try_for_each(|trigger| write!(out, "\n  trigger: {trigger}"))?;
        write!(out, "\n  help: {}", self.help)
    }
}
