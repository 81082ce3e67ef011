//! Which op made each autograd node, so that an op of backward has the place of its forward.

use std::collections::VecDeque;
use std::thread::{self, ThreadId};

use rustc_hash::FxHashMap;

use crate::Site;

/// The autograd nodes that are remembered. Older ones are placed at the call of `backward`.
const NODES_KEPT: usize = 1 << 18;

/// Ascending node numbers. A node that is not listed belongs with the one before it.
type Nodes = VecDeque<(u64, Option<Site>)>;

/// The sites of autograd's nodes, which each thread numbers for itself.
#[derive(Default)]
pub struct NodeSites {
    /// The thread that runs the forward.
    owner: Option<ThreadId>,
    nodes: Nodes,
    /// The nodes of the reentrant replays that autograd's own threads are running.
    replayed: FxHashMap<ThreadId, Nodes>,
}

impl NodeSites {
    /// The calling thread begins, or stops, to record the nodes after `newest`.
    pub fn interrupt(&mut self, newest: u64) {
        if self.owner.replace(thread::current().id()) != self.owner {
            self.nodes.clear();
        }
        self.replayed.clear();
        push(&mut self.nodes, newest + 1, None);
    }

    /// Credits this thread's `newest` node to `site`, unless it has an owner.
    pub fn claim(&mut self, newest: u64, site: &Site) {
        let thread = thread::current().id();
        if self.owner == Some(thread) {
            push(&mut self.nodes, newest, Some(site.clone()));
        } else if let Some(nodes) = self.replayed.get_mut(&thread) {
            push(nodes, newest, Some(site.clone()));
        }
    }

    /// A reentrant replay begins on this thread. Returns whether it is the outermost.
    pub fn begin_replay(&mut self) -> bool {
        let thread = thread::current().id();
        let is_outermost = !self.replayed.contains_key(&thread);
        self.replayed.entry(thread).or_default();
        is_outermost
    }

    /// The outermost reentrant replay of this thread has been differentiated.
    pub fn end_replay(&mut self) {
        self.replayed.remove(&thread::current().id());
    }

    /// The forward op that made the node with this number, if that is known.
    pub fn site_of(&self, number: u64) -> Option<&Site> {
        let replayed = self.replayed.get(&thread::current().id()).filter(|it| !it.is_empty());
        let nodes = replayed.unwrap_or(&self.nodes);
        let before = nodes.partition_point(|(own, _)| *own <= number).checked_sub(1)?;
        // Nodes that accumulate into a leaf have the largest number.
        nodes[before].1.as_ref().filter(|_| number != u64::MAX)
    }
}

fn push(nodes: &mut Nodes, number: u64, site: Option<Site>) {
    match nodes.back_mut() {
        Some((last, gap @ None)) if *last == number => *gap = site,
        Some((last, _)) if *last >= number => {}
        _ => nodes.push_back((number, site)),
    }
    if nodes.len() > NODES_KEPT {
        nodes.pop_front();
    }
}
