//! Names and call stacks, each stored once.

use std::hash::Hash;
use std::sync::Arc;

use rustc_hash::FxHashMap;

/// A string in [`Labels`]. The default is the empty string, which means unknown.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct NameId(pub(crate) u32);

/// A call stack in [`Labels`]. The default is the empty stack.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct StackId(pub(crate) u32);

/// One line of source.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Frame {
    /// The file's path.
    pub file: NameId,
    /// Counted from 1, or 0 if unknown.
    pub line: u32,
    /// The enclosing function.
    pub function: NameId,
}

/// The text of a timeline. All of it comes from users' code.
#[derive(Clone, Debug, PartialEq)]
pub struct Labels {
    pub(crate) names: Interner<str>,
    pub(crate) stacks: Interner<[Frame]>,
}

impl Default for Labels {
    fn default() -> Labels {
        let mut labels = Labels { names: Interner::new(), stacks: Interner::new() };
        labels.name("");
        labels.stack(&[]);
        labels
    }
}

impl Labels {
    /// The id of `text`, which is added if it is new.
    pub fn name(&mut self, text: &str) -> NameId {
        NameId(self.names.intern(text))
    }

    /// The id of a stack, innermost frame first, which is added if it is new.
    pub fn stack(&mut self, frames: &[Frame]) -> StackId {
        StackId(self.stacks.intern(frames))
    }

    /// What [`Labels::name`] was given.
    pub fn text(&self, name: NameId) -> &str {
        &self.names.items[name.0 as usize]
    }

    /// What [`Labels::stack`] was given.
    pub fn frames(&self, stack: StackId) -> &[Frame] {
        &self.stacks.items[stack.0 as usize]
    }

    /// The frame to blame: the innermost outside PyTorch and lowtide, or else the innermost.
    pub fn source(&self, stack: StackId) -> Option<Frame> {
        let frames = self.frames(stack);
        let ours = |frame: &&Frame| !is_framework(self.text(frame.file));
        frames.iter().find(ours).or(frames.first()).copied()
    }

    /// A frame as `train.py:12 (step)`, with the file's whole path.
    pub fn describe(&self, frame: Frame) -> String {
        let place = format!("{}:{}", self.text(frame.file), frame.line);
        match self.text(frame.function) {
            "" => place,
            function => format!("{place} ({function})"),
        }
    }
}

/// Whether a path lies in an installed PyTorch or lowtide, or is the interpreter's own.
pub(crate) fn is_framework(path: &str) -> bool {
    let mut folders = path.rsplit(['/', '\\']).skip(1).peekable();
    while let Some(folder) = folders.next() {
        let installed = folders.peek().is_some_and(|parent| parent.ends_with("-packages"));
        if installed && matches!(folder, "torch" | "lowtide") {
            return true;
        }
    }
    path.starts_with("<frozen ") || path.ends_with("/contextlib.py")
}

#[derive(Debug)]
pub(crate) struct Interner<T: ?Sized> {
    pub(crate) items: Vec<Arc<T>>,
    ids: FxHashMap<Arc<T>, u32>,
}

impl<T: ?Sized + Hash + Eq> Interner<T>
where
    for<'a> Arc<T>: From<&'a T>,
{
    fn new() -> Self {
        Interner { items: Vec::new(), ids: FxHashMap::default() }
    }

    fn intern(&mut self, item: &T) -> u32 {
        if let Some(&id) = self.ids.get(item) {
            return id;
        }
        let (item, id) = (Arc::from(item), self.items.len() as u32);
        self.items.push(Arc::clone(&item));
        self.ids.insert(item, id);
        id
    }
}

impl<T: ?Sized> Clone for Interner<T> {
    fn clone(&self) -> Self {
        Interner { items: self.items.clone(), ids: self.ids.clone() }
    }
}

impl<T: ?Sized + PartialEq> PartialEq for Interner<T> {
    fn eq(&self, other: &Self) -> bool {
        self.items == other.items
    }
}
