//! What a thread's call stack tells of the part of the step that it is in.

use lowtide_timeline::{Author, Frame, NameId};

use crate::profile::{Phase, Site};

/// So many frames from outside PyTorch are kept, from the innermost.
const DEEPEST: usize = 12;
/// The user's own are kept however deep a library's calls go, until there are this many in all.
const MOST_FRAMES: usize = 16;

/// Whose code a frame runs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Code {
    /// What calls a module's `forward`.
    ModuleCall,
    /// What starts autograd's engine.
    EngineCall,
    /// What calls an optimizer's `step`.
    OptimizerCall,
    /// The rest of PyTorch.
    Torch,
    /// lowtide's, or generated.
    Own,
    /// Another package's, or Python's.
    Library,
    /// The user's.
    User,
}

impl Code {
    /// For a function in the file at `path` that is none of the three calls.
    pub fn in_file(path: &str, torch_folder: &str, own_folder: &str) -> Code {
        if path.starts_with(torch_folder) {
            Code::Torch
        } else if path.starts_with(own_folder) || path.contains("torchinductor_") {
            Code::Own
        } else if Author::of(path) == Author::User {
            Code::User
        } else {
            Code::Library
        }
    }
}

/// What one look at a stack found.
#[derive(Default)]
pub struct Calls {
    frames: Vec<Frame>,
    /// A module was called after the latest backward or optimizer step began.
    in_module: bool,
    in_optimizer: bool,
    /// Only autograd's own threads have no frame from outside PyTorch and lowtide.
    has_user: bool,
    /// How many backwards are running on this thread.
    engines: u32,
    /// Code other than ours has been called since autograd's engine was, or since the thread began.
    is_past_engine: bool,
}

impl Calls {
    /// Adds the next frame outwards. `read` is asked only if it will be shown.
    pub fn visit<E>(
        &mut self,
        code: Code,
        read: impl FnOnce() -> Result<Frame, E>,
    ) -> Result<(), E> {
        let is_innermost = self.frames.is_empty() && code != Code::Own;
        if is_innermost {
            self.is_past_engine = code != Code::EngineCall;
        }
        let room = match code {
            Code::User => MOST_FRAMES,
            Code::Library => DEEPEST,
            _ => usize::from(is_innermost),
        };
        if self.frames.len() < room {
            self.frames.push(read()?);
        }
        match code {
            Code::ModuleCall => self.in_module |= self.engines == 0 && !self.in_optimizer,
            Code::EngineCall => self.engines += 1,
            Code::OptimizerCall => self.in_optimizer = true,
            Code::User | Code::Library => self.has_user = true,
            Code::Torch | Code::Own => {}
        }
        Ok(())
    }

    /// The frames to show, innermost first. Autograd's own threads get those of `backward()` later.
    pub fn frames(&self) -> &[Frame] {
        if self.has_user { &self.frames } else { &[] }
    }

    /// Whether the call into PyTorch that is returning is that of autograd's engine.
    pub fn is_at_engine(&self) -> bool {
        !self.is_past_engine && self.engines > 0
    }

    /// Whether backward is running. `in_node`: the engine says so, which it does not between nodes
    /// and in its last callbacks.
    pub fn is_in_backward(&self, in_node: bool) -> bool {
        in_node || !self.has_user || (self.engines > 0 && self.is_past_engine)
    }

    /// Adds the phase to `site`. `builds_graph`: autograd has made a node since the last op.
    pub fn place(&self, site: Site, in_node: bool, builds_graph: bool) -> Site {
        let is_forward = self.in_module || builds_graph;
        let phase = match () {
            _ if self.is_in_backward(in_node) => Some(Phase::Backward),
            _ if is_forward => Some(Phase::Forward),
            _ => self.in_optimizer.then_some(Phase::Optimizer),
        };
        // An op with a name came through a dispatch mode, which sees the engine's own ops too.
        let replays = !self.is_past_engine && self.engines < 2 && site.op == NameId::default();
        Site { phase, recomputes: is_forward || replays, ..site }
    }
}

#[cfg(test)]
mod tests {
    use super::Code::*;
    use super::*;

    #[test]
    fn the_phase_follows_from_the_innermost_call_that_tells() {
        for (stack, phase, recomputes) in [
            (&[User][..], None, false),
            (&[Torch, User, ModuleCall, User], Some(Phase::Forward), true),
            (&[Torch, OptimizerCall, User], Some(Phase::Optimizer), false),
            (&[User, ModuleCall, User, OptimizerCall, User], Some(Phase::Forward), true),
            (&[User, EngineCall, User, ModuleCall, User], Some(Phase::Backward), false),
            (&[User, ModuleCall, EngineCall, User], Some(Phase::Backward), true),
            (&[Own], Some(Phase::Backward), true),
        ] {
            let mut calls = Calls::default();
            stack
                .iter()
                .try_for_each(|&it| calls.visit(it, || Ok::<_, ()>(Frame::default())))
                .unwrap();
            let site = calls.place(Site::default(), false, false);
            assert_eq!((site.phase, site.recomputes), (phase, recomputes));
        }
    }
}
