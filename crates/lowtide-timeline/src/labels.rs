//! Names and call stacks, each stored once.

use std::hash::Hash;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::sources::Author;

const INNER_FRAMES: usize = 32;
const OUTER_FRAMES: usize = 4;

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
    /// Of each name, should it be a path.
    authors: Vec<Author>,
}

impl Default for Labels {
    fn default() -> Labels {
        let mut labels =
            Labels { names: Interner::new(), stacks: Interner::new(), authors: Vec::new() };
        labels.name("");
        labels.stack(&[]);
        labels
    }
}

impl Labels {
    /// The id of `text`, which is added if it is new.
    pub fn name(&mut self, text: &str) -> NameId {
        let id = self.names.intern(text);
        if id as usize == self.authors.len() {
            self.authors.push(Author::of(text));
        }
        NameId(id)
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

    /// Gives `name` another text, under which it is not looked up.
    pub fn rename(&mut self, name: NameId, text: &str) {
        let old = std::mem::replace(&mut self.names.items[name.0 as usize], text.into());
        self.names.ids.remove(&old);
    }

    /// The frame to blame: the innermost of the user's own, or else of a library, or else any.
    pub fn source(&self, stack: StackId) -> Option<Frame> {
        self.frames(stack).iter().rev().max_by_key(|frame| self.author(frame)).copied()
    }

    /// The innermost frame of a library that the user's line has called, if there is one.
    pub fn library_source(&self, stack: StackId) -> Option<Frame> {
        let frames = self.frames(stack);
        let own = frames.iter().position(|frame| self.author(frame) == Author::User)?;
        frames[..own].iter().find(|frame| self.author(frame) == Author::Library).copied()
    }

    /// The frames worth keeping: the innermost, and the first of the user's however far out.
    pub(crate) fn abridge(&self, frames: &[Frame]) -> Vec<Frame> {
        let (inner, outer) = frames.split_at(frames.len().min(INNER_FRAMES));
        let own = outer.iter().filter(|frame| self.author(frame) == Author::User);
        inner.iter().chain(own.take(OUTER_FRAMES)).copied().collect()
    }

    fn author(&self, frame: &Frame) -> Author {
        self.authors[frame.file.0 as usize]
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
