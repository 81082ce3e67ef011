//! Serves saved tensors to backward.

use lowtide_plan::{Residence, ValueId};
use smallvec::SmallVec;

use crate::backend::{Backend, Done};
use crate::forecast::{BackwardGraph, Forecast, Stretch};
use crate::saved::HandleId;
use crate::tape::Tape;
use crate::values::ValueRef;

/// A backward pass in progress.
pub(crate) struct Backward {
    forecast: Forecast,
    knows_every_node: bool,
    /// The node that unpacked last.
    node: Option<u64>,
    /// How far back along the tape the pass has come.
    pub position: u64,
    /// The handle being unpacked.
    pub handle: Option<HandleId>,
    /// The first position of the checkpoint region that was last replayed in one go.
    pub whole_from: u64,
    pub retains_graph: bool,
    served: Vec<HandleId>,
    pub replayed: Vec<ValueRef>,
}

impl<B: Backend> Tape<B> {
    /// Whether a backward has begun and not ended.
    pub fn in_backward(&self) -> bool {
        self.backward.is_some()
    }

    /// Whether every node of the backward in progress is known by its sequence number.
    pub fn knows_every_node(&self) -> bool {
        self.backward.as_ref().is_some_and(|backward| backward.knows_every_node)
    }

    /// Starts a backward through `graph`. [`Tape::end_backward`] must follow, even if this fails.
    pub fn begin_backward(&mut self, graph: &BackwardGraph, retains_graph: bool) -> Done<(), B> {
        let closed = self.close_step().and_then(|()| self.poll_all());
        let forecast = Forecast::new(graph, |node| self.saved.saves(node), self.workspace());
        let opening = forecast.opening();
        self.backward = Some(Backward {
            forecast,
            knows_every_node: graph.is_whole,
            node: None,
            position: self.graph.next_position(),
            handle: None,
            whole_from: u64::MAX,
            retains_graph,
            served: Vec::new(),
            replayed: Vec::new(),
        });
        for value in self.shared.clone() {
            self.resolve(value).into_iter().for_each(|id| self.reclaim(id));
        }
        closed?;
        self.start_episode()?;
        self.open_step(Some(opening.mark), false)?;
        self.reserve_stretch(opening, 0)
    }

    /// The storage behind a handle, made again if need be; `None` if the caller has the tensor.
    /// `running` is the autograd node that asks, where that may not be the one that saved.
    pub fn unpack(&mut self, id: HandleId, running: Option<u64>) -> Done<Option<&B::Buffer>, B> {
        let Some(handle) = self.saved.get(id) else { return Ok(None) };
        let node = running.unwrap_or(handle.node);
        let at_hand = handle.value.is_none_or(|id| self.graph[id].residence() == Residence::Shared);
        let backward = self.backward.as_ref().filter(|backward| backward.node != Some(node));
        let stretch = backward.and_then(|backward| {
            let saves = self.saved.saves(node).filter(|_| !backward.knows_every_node);
            let guess = saves.map(|saves| Stretch::around(saves, self.workspace()));
            backward.forecast.at_node(node).or(guess)
        });
        if !at_hand || stretch.is_some() {
            self.serve(id, node, stretch)?;
        } else {
            self.mark_served(id);
        }
        let value = self.saved.get(id).and_then(|handle| handle.value);
        Ok(value.and_then(|id| self.entries[id].buffer.as_ref()))
    }

    /// Brings in all that `node` saved, and makes room for the nodes up to the next unpack.
    fn serve(&mut self, id: HandleId, node: u64, stretch: Option<Stretch>) -> Done<(), B> {
        self.close_step()?;
        let mut handles = SmallVec::<[HandleId; 8]>::from_slice(&[id]);
        if stretch.is_some() {
            handles.extend(self.saved.of_node(node).iter().copied().filter(|&other| other != id));
        }
        let records = || handles.iter().filter_map(|&handle| self.saved.get(handle));
        let mut needs: SmallVec<[ValueId; 8]> = records().filter_map(|it| it.value).collect();
        needs.sort_unstable();
        needs.dedup();
        // A stock checkpoint unpacks its inputs from a node deep inside it.
        let foreign = self.saved.get(id).filter(|handle| handle.node != node);
        let hint = foreign.and_then(|it| self.saved.saves(it.node)).map_or(0, |it| it.hint);
        let position = records().map(|handle| handle.position).max().unwrap_or(0);
        if let Some(backward) = &mut self.backward {
            (backward.node, backward.position, backward.handle) = (Some(node), position, Some(id));
        }

        self.open_step(Some(stretch.unwrap_or_default().mark), true)?;
        let mut targets = needs.to_vec();
        targets.extend(self.planned_loads());
        targets.extend(self.rest_of_region(id)?);
        self.with_replayer(|replayer, tape| replayer.restore(tape, &targets))?;
        for value in needs {
            self.lend(value);
        }
        handles.into_iter().for_each(|handle| self.mark_served(handle));
        self.reserve_stretch(stretch.unwrap_or_default(), hint)
    }

    /// With room to spare, a checkpoint region is replayed in one go, so that no op runs twice.
    fn rest_of_region(&mut self, id: HandleId) -> Done<Vec<ValueId>, B> {
        let absent = |id: &ValueId| !self.graph[*id].is_resident();
        let value = self.saved.get(id).and_then(|handle| handle.value).filter(absent);
        let Some(span) = value.and_then(|value| self.entries[value].region) else {
            return Ok(Vec::new());
        };
        let is_member = |&id: &ValueId| {
            self.entries[id].region == Some(span) && !self.entries[id].waiting.is_empty()
        };
        if self.is_pressed() {
            return Ok(Vec::new());
        }
        let rest: Vec<_> =
            self.saved.between(span.first, id).filter(is_member).filter(absent).collect();
        let bytes: u64 = rest.iter().map(|&id| self.graph[id].bytes()).sum();
        if self.excess_bytes(2 * bytes)? > 0 {
            return Ok(Vec::new());
        }
        self.backward.iter_mut().for_each(|backward| backward.whole_from = span.position);
        Ok(rest)
    }

    fn lend(&mut self, id: ValueId) {
        self.trace_need(id);
        if self.graph[id].residence() != Residence::Shared {
            self.set_residence(id, Residence::Shared);
            self.shared.push(self.reference(id));
        }
        if self.backward.as_ref().is_none_or(|backward| backward.retains_graph) {
            // The borrower may write to it unseen, and a later backward would have to notice.
            self.entries[id].checksum = None;
        }
    }

    fn mark_served(&mut self, id: HandleId) {
        let value = self.saved.get(id).and_then(|handle| handle.value);
        let (Some(value), Some(backward)) = (value, &mut self.backward) else { return };
        let entry = &mut self.entries[value];
        if let Ok(index) = entry.waiting.binary_search_by_key(&id, |&(handle, _)| handle) {
            entry.waiting.remove(index);
            entry.served.push(id);
            backward.served.push(id);
        }
    }

    fn reserve_stretch(&mut self, stretch: Stretch, hint: u64) -> Done<(), B> {
        if let Some(block) = &mut self.block {
            block.expect_gradients(stretch.gradients);
        }
        let growth = self.known_growth(stretch.signature).unwrap_or(stretch.growth + hint);
        self.reserve(stretch.signature, growth)
    }

    /// Ends the backward. If it `completed`, raises for a late checksum or a limit out of reach.
    pub fn end_backward(&mut self, completed: bool) -> Done<(), B> {
        if let Some(block) = &mut self.block {
            block.expect_gradients(0);
        }
        let closed = self.close_step();
        let Some(backward) = self.backward.take() else { return closed };
        for id in backward.served {
            let Some(handle) = self.saved.get(id) else { continue };
            let Some(entry) = handle.value.map(|value| &mut self.entries[value]) else { continue };
            if entry.served.is_empty() {
                continue;
            }
            for served in std::mem::take(&mut entry.served) {
                entry.waiting.extend(self.saved.get(served).map(|it| (served, it.position)));
            }
            entry.waiting.sort_unstable();
        }
        let cleared = self.clear_replayed(backward.replayed, backward.retains_graph);
        let settled = self.settle_checksums();
        let stopped = if self.regions.is_empty() { self.stop_recording() } else { Ok(()) };
        let sound = completed && settled.is_ok();
        let judged = self.judge_backward(sound, backward.retains_graph);
        closed.and(cleared).and(settled).and(stopped).and(judged)
    }

    /// Unused branches would otherwise hold what was replayed for them. A budget that expects
    /// another backward through the same graph evicts as it needs to instead.
    fn clear_replayed(&mut self, replayed: Vec<ValueRef>, retains_graph: bool) -> Done<(), B> {
        if retains_graph && self.follows_plan() {
            return Ok(());
        }
        for value in replayed {
            match self.resolve(value) {
                Some(id) if self.is_free_to_drop(id) && self.entries[id].replayed => {
                    self.drop_value(id)?;
                }
                _ => {}
            }
        }
        Ok(())
    }
}
