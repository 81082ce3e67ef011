//! Call stacks: the Python frames are kept, and the C++ frames give the op and the role.

use rustc_hash::FxHashMap;

use crate::labels::{Frame, Labels, NameId, StackId};
use crate::pickle::{Pickle, Value};
use crate::roles::Role;

/// Frames are looked at this far out, C++ frames included.
const MAX_FRAMES: usize = 1024;
/// A file that shares no frames would otherwise grow the caches without gain.
const MAX_CACHED: usize = 1 << 14;

/// An index into the sites of one snapshot. The default has no frames.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Site(pub u32);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct SiteFacts {
    pub stack: StackId,
    pub op: NameId,
    pub role: Role,
}

#[derive(Clone, Copy, Default)]
struct FrameFacts {
    python: Option<Frame>,
    op: Option<NameId>,
    role: Role,
}

pub(super) struct Stacks {
    labels: Labels,
    sites: Vec<SiteFacts>,
    site_ids: FxHashMap<SiteFacts, Site>,
    by_frame: FxHashMap<Value, FrameFacts>,
    by_list: FxHashMap<Box<[Value]>, SiteFacts>,
}

impl Default for Stacks {
    fn default() -> Stacks {
        let (labels, by_frame, by_list) = Default::default();
        let site_ids = [Default::default()].into_iter().collect();
        Stacks { labels, sites: vec![SiteFacts::default()], site_ids, by_frame, by_list }
    }
}

impl Stacks {
    /// The labels, and the facts of each site.
    pub fn finish(self) -> (Labels, Vec<SiteFacts>) {
        (self.labels, self.sites)
    }

    /// The user's `metadata`, if any, stands in for the op.
    pub fn site(
        &mut self,
        pickle: &Pickle,
        frames: Option<Value>,
        metadata: Option<Value>,
    ) -> Site {
        let frames = frames.and_then(|frames| pickle.list(frames)).unwrap_or_default();
        let frames = &frames[..frames.len().min(MAX_FRAMES)];
        let mut facts = self.by_list.get(frames).copied().unwrap_or_else(|| {
            let facts = self.read_stack(pickle, frames);
            if self.by_list.len() == MAX_CACHED {
                self.by_list.clear();
            }
            self.by_list.insert(frames.into(), facts);
            facts
        });
        if let Some(text) = metadata.and_then(|value| pickle.text(value))
            && !text.is_empty()
        {
            facts.op = self.labels.name(&text);
        }
        *self.site_ids.entry(facts).or_insert_with(|| {
            self.sites.push(facts);
            Site(self.sites.len() as u32 - 1)
        })
    }

    fn read_stack(&mut self, pickle: &Pickle, frames: &[Value]) -> SiteFacts {
        let (mut facts, mut kept) = (SiteFacts::default(), Vec::new());
        for &dict in frames {
            let frame = self.by_frame.get(&dict).copied().unwrap_or_else(|| {
                let frame = self.read_frame(pickle, dict);
                if self.by_frame.len() == MAX_CACHED {
                    self.by_frame.clear();
                }
                self.by_frame.insert(dict, frame);
                frame
            });
            facts.role = facts.role.called_from(frame.role);
            // The outermost op below the first Python frame is the one that was called.
            if let Some(op) = frame.op.filter(|_| kept.is_empty()) {
                facts.op = op;
            }
            kept.extend(frame.python);
        }
        SiteFacts { stack: self.labels.stack(&self.labels.abridge(&kept)), ..facts }
    }

    fn read_frame(&mut self, pickle: &Pickle, dict: Value) -> FrameFacts {
        let (mut file, mut function, mut line) = Default::default();
        for (key, value) in pickle.entries(dict).into_iter().flatten() {
            match key {
                b"filename" => file = pickle.text(value).unwrap_or_default(),
                b"name" => function = pickle.text(value).unwrap_or_default(),
                b"line" => line = pickle.unsigned(value).unwrap_or(0) as u32,
                _ => {}
            }
        }
        if is_native(&file, line) {
            let op = native_op(&function).map(|op| self.labels.name(op));
            let engine = function.starts_with("torch::autograd::Engine::");
            return FrameFacts {
                python: None,
                op,
                role: if engine { Role::Backward } else { Role::Unknown },
            };
        }
        let frame =
            Frame { file: self.labels.name(&file), line, function: self.labels.name(&function) };
        FrameFacts { python: Some(frame), op: None, role: Role::of_python(&file, &function) }
    }
}

fn is_native(file: &str, line: u32) -> bool {
    let ending = file.rsplit_once('.').map_or("", |(_, ending)| ending);
    let source =
        matches!(ending, "c" | "cc" | "cpp" | "cxx" | "cu" | "cuh" | "h" | "hpp" | "S" | "tcc");
    // In a binary, the line is an offset.
    let name = file.rsplit('/').next().unwrap_or(file);
    let binary = ending == "so" || name.contains(".so.") || file.contains("/bin/python");
    ending != "py" && (line == 0 || source || binary || matches!(file, "" | "??"))
}

/// `mm` from `at::_ops::mm::call(...)`, and `MmBackward0` from that node's `apply`.
fn native_op(function: &str) -> Option<&str> {
    let prefixes = ["at::_ops::", "torch::autograd::generated::"];
    let rest = prefixes.iter().find_map(|prefix| function.strip_prefix(prefix))?;
    let (name, method) = rest.split_once("::")?;
    (method.starts_with("call") || method.starts_with("apply")).then_some(name)
}
