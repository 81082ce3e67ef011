//! Where ops are called from. An op of backward has the place of the forward op that it serves.

use std::collections::VecDeque;
use std::sync::Arc;
use std::thread::{self, ThreadId};

use lowtide_audit::{Place, Site};
use pyo3::intern;
use pyo3::prelude::*;
use rustc_hash::FxHashMap;

use crate::sites::Sites;
use crate::torch::bindings;

/// The autograd nodes that are remembered. Older ones are placed at the call of `backward`.
const NODES_KEPT: usize = 1 << 18;

/// Ascending node numbers. A node that is not listed belongs with the one before it.
type Nodes = VecDeque<(u64, Option<Site>)>;

#[derive(Default)]
pub struct Places {
    sites: Sites,
    /// By line and module, and then by op.
    known: FxHashMap<(u32, u32), Vec<Site>>,
    /// Each thread numbers its nodes. This one runs the forward.
    owner: Option<ThreadId>,
    nodes: Nodes,
    /// The nodes of the reentrant replays that autograd's own threads are running.
    replayed: FxHashMap<ThreadId, Nodes>,
}

impl Places {
    /// The calling thread begins, or stops, to record its nodes.
    pub fn interrupt(&mut self, py: Python<'_>) -> PyResult<()> {
        if self.owner.replace(thread::current().id()) != self.owner {
            self.nodes.clear();
        }
        self.replayed.clear();
        push(&mut self.nodes, bindings(py)?.newest_node(py)? + 1, None);
        Ok(())
    }

    /// The place of the running op, and whether compiled code called it.
    pub fn here(&mut self, py: Python<'_>, op: &str) -> PyResult<(Site, bool)> {
        let (site, is_compiled) = self.sites.here(py, 0)?;
        let known = self.known.entry((site.line, site.module)).or_default();
        if let Some(place) = known.iter().find(|place| place.op == op) {
            return Ok((place.clone(), is_compiled));
        }
        let (location, module) = (self.sites.line(site), self.sites.module_name(site.module));
        let place = Arc::new(Place { op: op.into(), location, module });
        known.push(place.clone());
        Ok((place, is_compiled))
    }

    /// Credits the newest autograd node to `site`, unless it has an owner.
    pub fn claim_node(&mut self, py: Python<'_>, site: &Site) -> PyResult<()> {
        let thread = thread::current().id();
        let nodes = if self.owner == Some(thread) {
            Some(&mut self.nodes)
        } else {
            self.replayed.get_mut(&thread)
        };
        if let Some(nodes) = nodes {
            push(nodes, bindings(py)?.newest_node(py)?, Some(site.clone()));
        }
        Ok(())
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

    /// The forward op whose node backward is running, if that is known.
    pub fn of_running_node(&self, py: Python<'_>) -> PyResult<Option<Site>> {
        let node = bindings(py)?.current_node.bind(py).call0()?;
        if node.is_none() {
            return Ok(None);
        }
        // Nodes that accumulate into a leaf have the largest number.
        let number: u64 = node.call_method0(intern!(py, "_sequence_nr"))?.extract()?;
        let replayed = self.replayed.get(&thread::current().id()).filter(|it| !it.is_empty());
        let nodes = replayed.unwrap_or(&self.nodes);
        let before = nodes.partition_point(|(own, _)| *own <= number).checked_sub(1);
        Ok(before.filter(|_| number != u64::MAX).and_then(|at| nodes[at].1.clone()))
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
