//! Serves saved tensors to backward.

use lowtide_plan::{Residence, ValueId};
use lowtide_text::Counting;
use smallvec::SmallVec;

use crate::backend::{Backend, Done};
use crate::block::Block;
use crate::episode::{Episode, Mark};
use crate::forecast::{BackwardGraph, Forecast, Request, Stretch, digest};
use crate::saved::HandleId;
use crate::tape::Tape;
use crate::tuning::Search;
use crate::values::ValueRef;

/// A backward pass in progress.
pub(crate) struct Backward {
    forecast: Forecast,
    /// The graph was read, so asking which one is running costs nothing more.
    knows_every_node: bool,
    /// The node that saved what was unpacked last.
    node: Option<u64>,
    /// How far back along the tape the pass has come.
    pub position: u64,
    /// The handle being unpacked.
    pub handle: Option<HandleId>,
    /// The first position of the checkpoint region that was last replayed in one go.
    pub whole_from: u64,
    pub retains_graph: bool,
    creates_graph: bool,
    served: Vec<HandleId>,
    pub replayed: Vec<ValueRef>,
}

fn opening(request: Request) -> Mark {
    Mark { structure: digest(request), size: 0 }
}

impl<B: Backend> Tape<B> {
    /// Whether a backward has begun and not ended.
    pub fn in_backward(&self) -> bool {
        self.backward.is_some()
    }

    /// Finishes the forward. Returns whether [`Tape::begin_backward`] needs the autograd graph,
    /// which is slow to read: not if this very backward has been measured from this very state.
    pub fn prepare_backward(&mut self, request: Request) -> Done<bool, B> {
        self.close_step()?;
        self.poll_all()?;
        if request.creates_graph {
            self.keep_searched()?;
        }
        self.observe()?;
        let Some(block) = self.block.as_ref().filter(|block| block.coast.is_none()) else {
            return Ok(false);
        };
        let base = block.now.saturating_sub(self.graph.private_bytes());
        let episode = block.episode.as_ref().filter(|_| block.device.counting == Counting::Exact);
        Ok(!episode
            .is_some_and(|episode| episode.expects(opening(request), base, block.device.jitter)))
    }

    /// A backward that makes a graph has to run on autograd's thread, which would search for
    /// kernels of its own. So what such kernels made is brought back now, and kept from now on.
    fn keep_searched(&mut self) -> Done<(), B> {
        let searched = self.recipes.iter().filter(|(_, recipe)| recipe.search == Search::Yes);
        let values: Vec<_> = searched.flat_map(|(&op, _)| self.graph[op].results()).collect();
        let Some(block) = self.block.as_mut().filter(|_| !values.is_empty()) else { return Ok(()) };
        block.budget.keeps_searched = true;
        self.restore_and_pin(&values)
    }

    /// Starts a backward through `graph`. [`Tape::end_backward`] must follow, even if this fails.
    pub fn begin_backward(&mut self, graph: &BackwardGraph, request: Request) -> Done<(), B> {
        let closed = self.close_step().and_then(|()| self.poll_all());
        let saves = |node| self.saved.saves(node);
        let forecast = Forecast::new(graph, request, saves, self.workspace());
        let (stretch, retains_graph) = (forecast.opening(), request.retains_graph);
        self.backward = Some(Backward {
            forecast,
            knows_every_node: !graph.nodes.is_empty(),
            node: None,
            position: self.graph.next_position(),
            handle: None,
            whole_from: u64::MAX,
            retains_graph,
            creates_graph: request.creates_graph,
            served: Vec::new(),
            replayed: Vec::new(),
        });
        for value in self.shared.clone() {
            self.resolve(value).into_iter().for_each(|id| self.reclaim(id));
        }
        closed?;
        self.start_episode()?;
        self.episode_mut().into_iter().for_each(Episode::end_run);
        self.open_step(Some(opening(request)), false)?;
        self.reserve_stretch(stretch)
    }

    /// The storage behind a handle, made again if need be; `None` if the caller has the tensor.
    /// `running` names the autograd node that asks, which may not be the one that saved.
    pub fn unpack(
        &mut self,
        id: HandleId,
        running: impl FnOnce() -> Result<Option<u64>, B::Error>,
    ) -> Done<Option<&B::Buffer>, B> {
        let Some(handle) = self.saved.get(id) else { return Ok(None) };
        let is_lent = |id: ValueId| {
            self.graph[id].residence() == Residence::Shared || self.decoded(id).is_some()
        };
        let at_hand = handle.value.is_none_or(is_lent);
        match self
            .backward
            .as_ref()
            .filter(|backward| backward.node != Some(handle.node) || !at_hand)
        {
            Some(backward) => {
                let saves = self.saved.saves(handle.node).unwrap_or_default();
                let running = if backward.knows_every_node { running()? } else { None };
                let mut stretch = backward.forecast.at_node(running.unwrap_or(handle.node));
                // A stock checkpoint unpacks its inputs from a node deep inside it, and runs again.
                if let Some(stretch) =
                    stretch.as_mut().filter(|_| running.is_some_and(|it| it != handle.node))
                {
                    stretch.growth += saves.hint;
                }
                let stretch = stretch.unwrap_or_else(|| Stretch::around(saves, self.workspace()));
                self.serve(id, Some(handle.node), stretch)?;
            }
            None if at_hand => self.mark_served(id),
            None => self.serve(id, None, Stretch::default())?,
        }
        let value = self.saved.get(id).and_then(|handle| handle.value);
        Ok(value.and_then(|id| self.decoded(id).or(self.entries[id].buffer.as_ref())))
    }

    /// Brings in all that `node` saved, and makes room for the nodes up to the next unpack.
    fn serve(&mut self, id: HandleId, node: Option<u64>, stretch: Stretch) -> Done<(), B> {
        self.close_step()?;
        let mut handles = SmallVec::<[HandleId; 8]>::from_slice(&[id]);
        let siblings = node.map_or(&[][..], |node| self.saved.of_node(node));
        handles.extend(siblings.iter().copied().filter(|&other| other != id));
        let records = || handles.iter().filter_map(|&handle| self.saved.get(handle));
        let mut needs: SmallVec<[ValueId; 8]> = records().filter_map(|it| it.value).collect();
        needs.sort_unstable();
        needs.dedup();
        let traced = needs.iter().map(|&id| digest(self.traced(id)));
        let mark = Mark {
            structure: traced.fold(handles.len() as u64, u64::wrapping_add),
            size: node.and_then(|node| self.saved.saves(node)).map_or(0, |saves| saves.largest),
        };
        let position = records().map(|handle| handle.position).max().unwrap_or(0);
        if let Some(backward) = &mut self.backward {
            (backward.node, backward.position, backward.handle) = (node, position, Some(id));
        }

        self.open_step(Some(mark), true)?;
        let unit = self.saved.get(id).map(|handle| handle.unit).unwrap_or_default();
        let early = self.planned_loads().into_iter().chain(self.rest_of_region(id, &needs)?);
        let extras: Vec<_> =
            early.filter(|&value| self.entries[value].unit.is_open_to(unit)).collect();
        let rounded = self.restore_or_decode(&needs, &extras)?;
        for value in needs {
            if rounded.contains(&value) { self.trace_need(value) } else { self.lend(value) }
        }
        handles.into_iter().for_each(|handle| self.mark_served(handle));
        self.reserve_stretch(stretch)
    }

    /// With room to spare, a checkpoint region is replayed in one go, so that no op runs twice.
    fn rest_of_region(&mut self, id: HandleId, needs: &[ValueId]) -> Done<Vec<ValueId>, B> {
        let absent = |id: &ValueId| !self.graph[*id].is_resident();
        let value = needs.iter().copied().find(absent);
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

    fn reserve_stretch(&mut self, stretch: Stretch) -> Done<(), B> {
        if let Some(block) = &mut self.block {
            block.expect_gradients(stretch.gradients);
        }
        let growth = self.known_growth(stretch.signature).unwrap_or(stretch.growth);
        let forgives = |block: &Block<B>| block.budget.tuning.forgives_backward();
        let is_trial = stretch.may_tune && self.block.as_ref().is_some_and(forgives);
        self.reserve(stretch.signature, growth, is_trial)
    }

    /// Ends the backward. If it `completed`, raises for a late checksum or a limit out of reach.
    pub fn end_backward(&mut self, completed: bool) -> Done<(), B> {
        if let Some(block) = &mut self.block {
            block.expect_gradients(0);
        }
        let closed = self.close_step();
        let Some(backward) = self.backward.take() else { return closed };
        if let Some(block) = &mut self.block {
            block.calls.differentiated |= !backward.creates_graph;
        }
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
