//! A lossy choice beside keeping and recomputing: storing a saved value as FP8.
//!
//! The codes are a value made from the exact one, so they can be evicted like any other, and the
//! exact value is then recomputed after all. What is decoded from them never enters the graph. It
//! goes to backward's formulas alone, so every replay still reads, and must give, exact bytes.
//!
//! The trace describes the step as if nothing were rounded, whatever was.

use lowtide_plan::{Input, NewOp, Residence, Roundable, ValueId};
use lowtide_text::Rounded;

use crate::backend::{Backend, Done};
use crate::episode::REPLAY_NANOS;
use crate::packing::Codec;
use crate::record::Intent;
use crate::tape::{Recipe, Tape};
use crate::values::{Entry, ValueRef};

/// Smaller values are not worth two calls, and are often statistics that must stay exact.
const SMALLEST_ROUNDED: u64 = 64 << 10;
/// A guess at what recomputing would cost follows at most this many ops.
const LONGEST_WALK: usize = 16;

/// A saved value's FP8 copy.
pub(crate) struct RoundedCopy<B: Backend> {
    codes: ValueRef,
    decode: B::Call,
    was_served: bool,
}

/// What backward has been lent in place of an exact value.
pub(crate) struct Decoded<B: Backend> {
    value: ValueRef,
    traced: Option<(u64, ValueId)>,
    buffer: B::Buffer,
}

impl<B: Backend> Tape<B> {
    /// Whether the open block may round.
    pub fn is_lossy(&self) -> bool {
        self.block.as_ref().is_some_and(|block| block.budget.is_lossy)
    }

    /// The first op to run under a new autograd node is the one whose derivative that node holds.
    pub(crate) fn note_tolerance(&mut self, intent: Intent) {
        if let Some(episode) = self.episode_mut()
            && let Some(is_tolerant) = intent.tolerates_rounding
            && episode.newest_node.replace(intent.node) != Some(intent.node)
            && is_tolerant
        {
            episode.tolerant_nodes.insert(intent.node);
        }
    }

    /// How to round a private value, if all who saved it can do with that.
    fn rounding_codec(&mut self, id: ValueId) -> Option<Codec<B::Call>> {
        let block = self.block.as_ref().filter(|block| block.budget.is_lossy)?;
        let (episode, entry) = (block.episode.as_ref()?, &self.entries[id]);
        let is_tolerant = |&(handle, _): &_| {
            self.saved.get(handle).is_some_and(|it| episode.tolerant_nodes.contains(&it.node))
        };
        // An op's later results are statistics, such as a norm's.
        let is_eligible = self.graph[self.graph[id].producer()?].outputs[0] == Some(id)
            && self.graph[id].bytes() > 0
            && !entry.waiting.is_empty()
            && entry.waiting.iter().all(is_tolerant)
            && !(entry.is_cast || entry.replayed || episode.trace.dictated)
            && (entry.packed.is_none() && entry.region.is_none() && entry.rounded.is_none())
            && self.backward.is_none();
        let buffer = entry.buffer.as_ref().filter(|_| is_eligible)?;
        self.backend.rounding(buffer)
    }

    /// The user has let go of `id`. Tells the planner that it has the option, and follows its plan.
    pub(crate) fn offer_rounding(&mut self, id: ValueId) -> Done<(), B> {
        let (Some(codec), Some(value)) = (self.rounding_codec(id), self.traced(id)) else {
            return Ok(());
        };
        let (is_large, checksum) =
            (self.graph[id].bytes() >= SMALLEST_ROUNDED, self.checksum_cost(id));
        let Some(episode) = self.episode_mut() else { return Ok(()) };
        let (step, cost) = (episode.trace.problem.steps.len(), codec.cost + checksum / 4);
        let option = Roundable { value, step, bytes: codec.bytes, cost };
        episode.trace.roundable.extend(is_large.then_some(option));
        match episode.plan().is_some_and(|plan| plan.rounds(value)) {
            true => self.round(id, codec),
            false => Ok(()),
        }
    }

    /// `id` is about to be evicted with no plan to ask. Rounds it if that looks the cheaper.
    pub(crate) fn round_if_cheaper(&mut self, id: ValueId) -> Done<(), B> {
        let is_cautious = self.ceiling().is_some() && !self.follows_plan();
        let is_large = self.graph[id].bytes() >= SMALLEST_ROUNDED;
        match (is_cautious && is_large).then(|| self.rounding_codec(id)).flatten() {
            Some(codec) if self.recompute_cost(id) > 2 * codec.cost => self.round(id, codec),
            _ => Ok(()),
        }
    }

    /// Roughly: of the inputs that are resident now, only roots are sure to be so in backward.
    fn recompute_cost(&self, id: ValueId) -> u64 {
        let mut ops: Vec<_> = self.graph[id].producer().into_iter().collect();
        for index in 0..LONGEST_WALK {
            let Some(&op) = ops.get(index) else { break };
            let is_passing = |&input: &ValueId| self.graph[input].residence() != Residence::Private;
            for input in self.graph[op].operands().filter(is_passing) {
                ops.extend(self.graph[input].producer().filter(|it| !ops.contains(it)));
            }
        }
        ops.into_iter().map(|op| self.graph[op].cost + REPLAY_NANOS).sum()
    }

    fn round(&mut self, id: ValueId, codec: Codec<B::Call>) -> Done<(), B> {
        if self.is_capturing(id)? {
            return Ok(());
        }
        let now = self.observe()?.map_or(0, |reading| reading.now);
        if self.ceiling().is_some_and(|ceiling| now + codec.bytes > ceiling) {
            if let Some(episode) = self.episode_mut().filter(|episode| episode.plan().is_none()) {
                episode.rounding_room = episode.rounding_room.max(codec.bytes);
            }
            return Ok(());
        }
        let (Some(exact), Some(producer)) = (&self.entries[id].buffer, self.graph[id].producer())
        else {
            return Ok(());
        };
        let Some(buffer) = self.backend.run(&codec.pack, &[exact])?.pop() else { return Ok(()) };
        let (site, rounds) = (self.recipes[&producer].site, Some(self.reference(id)));
        let entry = Entry { buffer: Some(buffer), module: site.module, rounds, ..Entry::default() };
        let codes = self.add_value(codec.bytes, Residence::Private, entry);
        let op = NewOp {
            inputs: [Input { value: id, overwritten: false }].into_iter().collect(),
            outputs: [Some(codes)].into_iter().collect(),
            cost: codec.cost,
            growth: codec.bytes,
        };
        let op = self.edit(codes, |tape| tape.graph.add_op(op));
        self.recipes.insert(op, Recipe::new(codec.pack, site));
        let codes = self.reference(codes);
        self.entries[id].rounded =
            Some(RoundedCopy { codes, decode: codec.unpack, was_served: false });
        self.count_rounded(id, 1);
        if let Some(block) = &mut self.block {
            block.replay_cost += 2 * codec.cost;
        }
        self.observe().map(|_| ())
    }

    fn count_rounded(&mut self, id: ValueId, sign: i64) {
        let (Some(block), value) = (&mut self.block, &self.graph[id]) else { return };
        let Some(site) = value.producer().map(|op| self.recipes[&op].site) else { return };
        let (count, bytes) = block.rounded.entry(site.in_any_layer()).or_default();
        *count = count.saturating_add_signed(sign);
        *bytes = bytes.saturating_add_signed(sign * value.bytes() as i64);
    }

    /// What the open block has rounded; `None` unless it may.
    pub(crate) fn rounded_so_far(&self) -> Option<Vec<Rounded>> {
        let block = self.block.as_ref().filter(|block| block.budget.is_lossy)?;
        let sites = block.rounded.iter().filter(|(_, (count, _))| *count > 0);
        let describe =
            |(&site, &(count, bytes))| Rounded { site: self.backend.describe(site), count, bytes };
        Some(sites.map(describe).collect())
    }

    /// The codes from which backward can be served instead of `id`.
    pub(crate) fn codes_of(&self, id: ValueId) -> Option<ValueId> {
        self.resolve(self.entries[id].rounded.as_ref()?.codes)
    }

    /// Frees `codes`, whose value will have to be recomputed if it is asked for again.
    pub(crate) fn discard_codes(&mut self, codes: ValueId) {
        if let Some(id) = self.entries[codes].rounds.and_then(|it| self.resolve(it))
            && self.entries[id].rounded.take().is_some_and(|copy| !copy.was_served)
        {
            self.count_rounded(id, -1);
        }
        self.reclaim(codes);
    }

    pub(crate) fn decoded(&self, id: ValueId) -> Option<&B::Buffer> {
        let is_ours = |decoded: &&Decoded<B>| self.resolve(decoded.value) == Some(id);
        self.decoded.iter().find(is_ours).map(|decoded| &decoded.buffer)
    }

    /// Brings in `needs` and `extras`, and returns the needs that are served rounded.
    pub(crate) fn restore_or_decode(
        &mut self,
        needs: &[ValueId],
        extras: &[ValueId],
    ) -> Done<Vec<ValueId>, B> {
        let has_copy = |&id: &ValueId| self.codes_of(id).is_some() || self.decoded(id).is_some();
        let (rounded, mut targets): (Vec<_>, Vec<_>) = needs.iter().partition(|id| has_copy(id));
        targets.extend(extras);
        // Making room to decode must not evict what has just been restored.
        let codes = rounded.iter().filter_map(|&id| self.codes_of(id));
        let exact = needs.iter().copied().filter(|id| !rounded.is_empty() && !rounded.contains(id));
        let mut locked: Vec<_> = codes.chain(exact).collect();
        locked.iter().for_each(|&id| self.graph.lock(id));
        let mut done = self.with_replayer(|replayer, tape| replayer.restore(tape, &targets));
        for &id in &rounded {
            if self.graph[id].is_resident() {
                self.graph.lock(id);
                locked.push(id);
            } else if self.decoded(id).is_none() {
                done = done.and_then(|()| self.decode(id));
            }
        }
        locked.into_iter().for_each(|id| self.graph.unlock(id));
        done.map(|()| rounded.into_iter().filter(|&id| self.decoded(id).is_some()).collect())
    }

    fn decode(&mut self, id: ValueId) -> Done<(), B> {
        self.make_room(self.graph[id].bytes())?;
        let codes = self.codes_of(id).and_then(|codes| self.entries[codes].buffer.as_ref());
        let (Some(codes), Some(copy)) = (codes, &self.entries[id].rounded) else { return Ok(()) };
        let buffer = self.backend.run(&copy.decode, &[codes])?.pop();
        let (value, traced) = (self.reference(id), self.entries[id].traced);
        self.decoded.extend(buffer.map(|buffer| Decoded { value, traced, buffer }));
        self.edit(id, |tape| tape.entries[id].is_decoded = true);
        self.entries[id].rounded.iter_mut().for_each(|copy| copy.was_served = true);
        self.observe().map(|_| ())
    }

    /// Frees what backward has finished with. To the planner, that ends a hold on the exact value.
    pub(crate) fn poll_decoded(&mut self) {
        let backend = &mut self.backend;
        let finished: Vec<_> =
            self.decoded.extract_if(.., |it| backend.is_private(&it.buffer)).collect();
        for Decoded { value, traced, .. } in finished {
            if let Some(id) = self.resolve(value) {
                self.edit(id, |tape| tape.entries[id].is_decoded = false);
                self.trace_offer(id);
            } else if let Some((number, traced)) = traced {
                self.episode_mut().into_iter().for_each(|episode| episode.lose(number, traced));
            }
        }
    }
}
