//! Runs jobs within the step's limit, and puts a sweep in forward on the tape as one op.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use lowtide_budget::forward::{Fresh, Operand, PendingOp, Ran};
use lowtide_budget::offloading;
use lowtide_budget::{Signature, tiling};
use lowtide_tape::Site;
use lowtide_tile::{Body, Demand};
use lowtide_units::{Bytes, Digest, Nanos};
use pyo3::prelude::*;

use super::cache::Cache;
use super::job::{self, Collect, Job};
use super::kernels::{Tiler, matrix_of, op_of, pins};
use super::leaves::{self, Leaf, leaves_of};
use super::{Node, Schedule};
use crate::backend::{Call, Torch};
use crate::buffer::Buffer;
use crate::devices::{Device, StreamId};
use crate::shared::SharedSession;
use crate::tensors::{bytes_of, each_tensor, storage_of};
use crate::torch::bindings;

/// Where a sweep runs.
#[derive(Clone, Copy)]
pub struct Place<'a> {
    pub shared: &'a SharedSession,
    /// The stream on which its ops were called.
    pub stream: Option<StreamId>,
    /// Present if the recorder's op at this site has asked for it.
    pub site: Option<Site>,
}

/// How the tape runs a sweep again.
pub struct Program {
    job: Arc<Job>,
    /// One for each of its inputs.
    leaves: Vec<Arc<Leaf>>,
    /// The rows of each.
    tile_and_strip: (u64, u64),
    /// See [`Tiler::pins`].
    pins: u64,
    stream: Option<StreamId>,
}

impl Program {
    pub fn run(
        &self,
        py: Python<'_>,
        backend: &mut Torch,
        inputs: &[&Buffer],
    ) -> PyResult<Vec<Buffer>> {
        let jobs = std::slice::from_ref(&self.job);
        let (schedule, torch) = (job::schedule(jobs), bindings(py)?);
        let lent = backend.take_lent();
        let replay = || {
            let mut tiler = Tiler::new(py)?;
            tiler.pins = self.pins;
            for (leaf, buffer) in self.leaves.iter().zip(inputs) {
                tiler.substitute(leaf, lent.for_storage(buffer.acquire(py, false)?)?.clone());
            }
            let mut results = None;
            for (node, _) in schedule.graph().wholes() {
                let whole = tiler.make_whole(node)?;
                tiler.set_whole(node, &storage_of(&whole)?)?;
                results = Arc::ptr_eq(node, &self.job.nodes[0]).then(|| vec![whole]);
            }
            let jobs = (jobs, &schedule);
            let results = results
                .map_or_else(|| job::run(&mut tiler, py, jobs, self.tile_and_strip, None), Ok)?;
            Ok(fresh_in(backend, &results[0])?.into_iter().map(|it| it.buffer).collect())
        };
        self.job.nodes[0].kind.device.on_stream(py, self.stream, || torch.bare(py, replay))
    }
}

fn fresh_in(backend: &mut Torch, result: &Bound<'_, PyAny>) -> PyResult<Vec<Fresh<Torch>>> {
    let mut fresh = Vec::new();
    each_tensor(bindings(result.py())?, result, &mut |tensor| {
        let Some(parts) = backend.kinds.take_apart(tensor)? else { return Ok(()) };
        let (bytes, kind) = (bytes_of(&parts.storage)?, &parts.layout.kind);
        fresh.push(Fresh {
            bytes: Bytes(bytes),
            device: kind.device.tag,
            repeatable: parts.layout.covers(bytes),
            is_boolean: kind.is_boolean,
            is_workspace: false,
            buffer: backend.made(parts.storage.clone(), bytes, kind)?,
        });
        Ok(())
    })?;
    Ok(fresh)
}

/// Jobs on the same rows, which share their tiles.
pub struct Sweep<'a> {
    place: Place<'a>,
    jobs: &'a [Arc<Job>],
    schedule: Schedule,
    demand: Demand,
    /// Its one job makes all of a deferred tensor.
    fills: bool,
}

/// What has been decided about a sweep.
struct Sizes {
    tile_and_strip: (u64, u64),
    growth: Bytes,
    /// The whole product that its result takes the place of.
    overwritten: Option<Arc<Node>>,
}

impl<'a> Sweep<'a> {
    pub fn new(place: Place<'a>, jobs: &'a [Arc<Job>], fills: bool) -> Sweep<'a> {
        let schedule = job::schedule(jobs);
        let mut demand = schedule.demand(jobs[0].nodes[0].kind.device.is_cpu);
        // Sums may take a copy of their tile in float32.
        for job in jobs.iter().filter(|job| job.collect != Collect::Rows) {
            let halves = job.nodes.iter().filter(|node| node.item_bytes < 4);
            demand.row_bytes += Bytes(halves.map(|node| 4 * node.width).sum());
        }
        let blocks = schedule
            .graph()
            .nodes()
            .iter()
            .filter_map(|it| Some(Bytes(op_of(it)?.pinned.get()?.1 * it.row_bytes())));
        demand.fixed_bytes = blocks.max().unwrap_or_default();
        Sweep { place, jobs, schedule, demand, fills }
    }

    fn device(&self) -> &Device {
        &self.jobs[0].nodes[0].kind.device
    }

    /// Returns the result of each job.
    pub fn run<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let (device, own) = (self.device(), self.place.stream);
        let Some(own) = own.filter(|_| device.current_stream(py).ok() != Some(own)) else {
            return self.run_here(py, self.place.site);
        };
        let results = device.on_stream(py, Some(own), || self.run_here(py, None))?;
        device.wait_for(py, own)?;
        let mut record = |tensor: &Bound<'_, PyAny>| device.record_stream(&storage_of(tensor)?);
        results.iter().try_for_each(|it| each_tensor(bindings(py)?, it, &mut record))?;
        Ok(results)
    }

    fn run_here<'py>(
        &self,
        py: Python<'py>,
        site: Option<Site>,
    ) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let (shared, sizes) = (self.place.shared, self.size_up(py)?);
        let repeats = site.is_some() && self.repeats(&sizes);
        let recording = site.map(|site| self.begin(py, site, &sizes, repeats)).transpose()?;
        if recording.is_none() {
            shared.with(py, |session| tiling::make_room(session, sizes.growth))?;
        }
        let ops = || {
            self.schedule
                .graph()
                .nodes()
                .iter()
                .filter(|it| self.will_run(it))
                .filter_map(|it| op_of(it))
        };
        let expected: Nanos = ops().map(|op| op.cost).sum();
        let repeated: Nanos = ops().filter(|op| op.has_run.load(Relaxed)).map(|op| op.cost).sum();
        let started = Instant::now();
        let results = bindings(py)?.bare(py, || self.compute(py, &sizes));
        let cost = match self.device().speeds {
            Some(_) => expected,
            None => Nanos(started.elapsed().as_nanos() as u64),
        };
        let in_step = shared.with(py, |session| {
            tiling::note_sweep(
                session,
                Nanos((cost.0 as f64 * repeated.share_of(expected)) as u64),
            );
            let fresh = results.iter().flatten().map(|it| fresh_in(session.backend(), it));
            let fresh = fresh.collect::<PyResult<Vec<_>>>();
            let Some((pending, leaves)) = recording else {
                return fresh
                    .map_err(Into::into)
                    .and(tiling::make_room(session, Bytes::ZERO))
                    .map(|()| session.in_step());
            };
            let (job, tile_and_strip, stream) =
                (self.jobs[0].clone(), sizes.tile_and_strip, self.place.stream);
            let call = pending.wants_call().then(|| {
                Call::Sweep(Arc::new(Program { job, leaves, tile_and_strip, pins: pins(), stream }))
            });
            match fresh {
                Ok(fresh) => {
                    let ran = Ran { call, fresh: fresh.into_iter().flatten().collect(), cost };
                    pending.finish(session, results.is_ok().then_some(ran))?
                }
                Err(error) => pending.finish(session, None).and(Err(error.into()))?,
            }
            Ok(true)
        });
        let results = results?;
        // No limit would count them, or the tape will make them again for itself.
        if !in_step? || repeats {
            self.schedule
                .graph()
                .wholes()
                .try_for_each(|(node, cache)| cache.take(py, shared, node).map(drop))?;
        }
        Ok(results)
    }

    fn will_run(&self, node: &Node) -> bool {
        !matches!(&node.body, Body::Whole(_, cache) if cache.is_kept())
    }

    /// Frees the whole products that are in the way, and chooses the tiles.
    fn size_up(&self, py: Python<'_>) -> PyResult<Sizes> {
        let shared = self.place.shared;
        let absent = self.schedule.graph().wholes().filter(|(_, cache)| !cache.is_kept());
        let absent = Bytes(absent.map(|(node, _)| node.bytes()).sum());
        let results = Bytes(self.jobs.iter().map(|job| job.bytes()).sum());
        let least_tiles = self.demand.bytes(self.demand.tile_rows(Bytes::ZERO, Bytes::ZERO));
        let (is_short, in_backward) = shared.with(py, |session| {
            Ok((
                tiling::is_short_of(session, absent + results + least_tiles)?,
                session.in_backward(),
            ))
        })?;
        if is_short {
            let is_needed =
                |node: &Arc<Node>| self.schedule.graph().wholes().any(|it| Arc::ptr_eq(it.0, node));
            shared.tiles.free_products(py, shared, |node| !is_needed(node))?;
        }
        let overwritten = self.overwritten(is_short || in_backward, in_backward);
        let fetched = self.fetched_bytes(py)?;
        shared.tell(py, |session| offloading::note_blocking(session, fetched))?;
        let lasting = absent + fetched + if overwritten.is_some() { Bytes::ZERO } else { results };
        let widths: Vec<u64> =
            self.schedule.graph().nodes().iter().map(|node| node.width).collect();
        let tile_rows = shared
            .with(py, |session| tiling::tile_rows(session, (&self.demand, &widths), lasting))?;
        let tile_and_strip = (tile_rows, self.demand.strip_rows(tile_rows));
        Ok(Sizes { tile_and_strip, growth: lasting + self.demand.bytes(tile_rows), overwritten })
    }

    /// The bytes of its products' factors that are in host memory, and get copies.
    fn fetched_bytes(&self, py: Python<'_>) -> PyResult<Bytes> {
        if !self.device().is_cuda || lowtide_hooks::in_tiers().host == Bytes::ZERO {
            return Ok(Bytes::ZERO);
        }
        let running = self.schedule.graph().nodes().iter().filter(|it| self.will_run(it));
        let mut bytes = Bytes::ZERO;
        for input in running.flat_map(|node| &node.inputs) {
            if let Body::Constant(stored) = &input.body {
                bytes += crate::offload::offloaded_bytes(&stored.leaf.storage(py)?);
            }
        }
        Ok(bytes)
    }

    /// A gradient takes the place of its own product, and anything else that of a constant one.
    fn overwritten(&self, is_wanted: bool, in_backward: bool) -> Option<Arc<Node>> {
        let root = &self.jobs[0].nodes[0];
        let is_fit = |(node, cache): &(&Arc<Node>, &Cache)| match Arc::ptr_eq(node, root) {
            true => true,
            false => {
                is_wanted && cache.is_private() && self.schedule.graph().may_overwrite(root, node)
            }
        };
        let fit = self.schedule.graph().wholes().filter(|_| self.fills).filter(is_fit);
        fit.max_by_key(|(_, cache)| cache.needs_grad == in_backward).map(|it| it.0.clone())
    }

    /// Whether the tape could run it again, to the same bits and in the same room.
    fn repeats(&self, sizes: &Sizes) -> bool {
        let is_own = |node: &Arc<Node>| Arc::ptr_eq(node, &self.jobs[0].nodes[0]);
        let is_alone = |(_, cache): (_, &Cache)| self.fills && !cache.is_kept();
        // ROCm's products may add atomically.
        self.jobs.len() == 1
            && !self.device().is_rocm
            && self.schedule.graph().wholes().all(is_alone)
            && sizes.overwritten.as_ref().is_none_or(is_own)
    }

    fn begin(
        &self,
        py: Python<'_>,
        site: Site,
        sizes: &Sizes,
        repeats: bool,
    ) -> PyResult<(PendingOp, Vec<Arc<Leaf>>)> {
        let (mut leaves, mut operands) = (Vec::new(), Vec::<Operand<Torch>>::new());
        for leaf in leaves_of(self.jobs.iter().flat_map(|job| &job.nodes)) {
            if let Some(operand) = leaf.as_operand(py)? {
                operands.push(operand);
                leaves.push(leaf);
            }
        }
        let nodes = self.schedule.graph().nodes().iter();
        let steps: Vec<_> = nodes.map(|node| (node.item_bytes, self.will_run(node))).collect();
        let structure = Digest::of((site.op, steps, sizes.overwritten.is_some()));
        let size =
            Bytes(self.schedule.graph().nodes().iter().map(|node| node.bytes()).max().unwrap_or(0));
        let work = Digest::of((structure, size, sizes.tile_and_strip, sizes.growth));
        let pending = self.place.shared.with(py, |session| {
            let intent =
                tiling::intent(session, (work, Signature { structure, size }), site, repeats);
            PendingOp::begin(session, intent, &operands, |workspace| Ok(sizes.growth + workspace))
        })?;
        Ok((pending, leaves))
    }

    fn compute<'py>(&self, py: Python<'py>, sizes: &Sizes) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let (shared, mut tiler) = (self.place.shared, Tiler::new(py)?);
        let (mut over, mut _kept) = (None, None);
        let tiled =
            self.schedule.graph().nodes().iter().filter(|it| !matches!(it.body, Body::Whole(..)));
        let roots = self.jobs.iter().flat_map(|job| &job.nodes);
        leaves::verify(py, shared, tiled.flat_map(|it| &it.inputs).chain(roots))?;
        for (node, cache) in self.schedule.graph().wholes() {
            let storage = cache.storage(py, shared, &mut tiler, node)?;
            tiler.set_whole(node, &storage)?;
            if sizes.overwritten.as_ref().is_some_and(|it| Arc::ptr_eq(it, node)) {
                over = Some(matrix_of(&self.jobs[0].nodes[0]).rebuild(&storage)?);
            }
        }
        if let Some(node) = &sizes.overwritten
            && let Body::Whole(_, cache) = &node.body
        {
            shared.with(py, |session| tiling::make_room(session, Bytes::ZERO))?;
            _kept = cache.take(py, shared, node)?;
            if Arc::ptr_eq(node, &self.jobs[0].nodes[0]) {
                return Ok(Vec::from_iter(over));
            }
        }
        job::run(&mut tiler, py, (self.jobs, &self.schedule), sizes.tile_and_strip, over)
    }
}

/// The storage of a node that is made whole, for an op that only reads it.
pub fn lend<'py>(
    py: Python<'py>,
    shared: &SharedSession,
    node: &Arc<Node>,
    cache: &Cache,
) -> PyResult<Bound<'py, PyAny>> {
    if !cache.is_kept() {
        let bytes = Bytes(node.bytes());
        if shared.with(py, |session| tiling::is_short_of(session, bytes))? {
            shared.tiles.free_products(py, shared, |_| true)?;
        }
        shared.with(py, |session| tiling::make_room(session, bytes))?;
    }
    bindings(py)?.bare(py, || cache.storage(py, shared, &mut Tiler::new(py)?, node))
}
