//! Moves PyTorch's storages to a tier, and copies them back.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use lowtide_hooks::{Shelf, Spill, Tier};
use lowtide_offload::{Link, Role};
use lowtide_tape::{Away, Moved, Mover, Scope, Standing, StorageKey};
use lowtide_text::Obstacle;
use lowtide_units::Bytes;
use pyo3::intern;
use pyo3::prelude::*;
use rustc_hash::FxHashMap;

use super::checks::{Checks, differs};
use super::finder::{Finder, Found, Movable};
use super::outlet::Outlet;
use super::shelved::{SharedShelf, Shelved, locked};
use super::storages::{self, block_of};
use crate::backend::Torch;
use crate::buffer::Buffer;
use crate::checksums::Digest;
use crate::devices::{Device, StreamId};
use crate::tensors::{bytes_of, key_of};
use crate::torch::bindings;

/// A `lowtide._torch.transfers.Transfer`.
struct Transfer(Py<PyAny>);

impl Transfer {
    /// From here on, the current stream's work comes after it.
    fn finish(&self, py: Python<'_>) -> PyResult<()> {
        bindings(py)?.helper(py, &self.0.getattr(py, intern!(py, "finish"))?, ()).map(drop)
    }
}

/// A storage that is on its way out. It keeps its own memory until it has arrived.
struct Sending {
    storage: Py<PyAny>,
    /// Owns the block.
    target: Py<PyAny>,
    away: Away,
    transfer: Transfer,
    /// For a saved value: the stream that wrote it. On another, a checksum may take a new workspace.
    writer: Option<StreamId>,
    /// For a gradient: what has arrived, and the tensor with its version then.
    arrival: Option<(Digest, Py<PyAny>, u64)>,
}

/// A copy on the device.
struct Fetched {
    storage: Py<PyAny>,
    transfer: Transfer,
    is_checked: bool,
}

/// The copies that [`Mover::lend_copy`] has set aside for a replay.
#[derive(Default)]
pub struct Lent(Vec<(StorageKey, Py<PyAny>, Transfer)>);

impl Lent {
    /// Its copy, ready for the current stream, or else itself.
    pub fn for_storage<'a, 'py>(
        &'a self,
        storage: &'a Bound<'py, PyAny>,
    ) -> PyResult<&'a Bound<'py, PyAny>> {
        let Some((_, copy, transfer)) = self.0.iter().find(|it| it.0 == key_of(storage)) else {
            return Ok(storage);
        };
        transfer.finish(storage.py()).map(|()| copy.bind(storage.py()))
    }
}

/// One budget's transfers on one device.
pub struct TorchMover {
    pub(super) outlet: Arc<Outlet>,
    pub(super) device: Arc<Device>,
    /// The one that the device can address.
    pub(super) tier: Option<Tier>,
    shelf: Option<SharedShelf>,
    /// The address and size of each block that has been used.
    known: FxHashMap<u64, (usize, Bytes)>,
    /// `None` stands for one that has arrived already.
    sending: VecDeque<Option<Sending>>,
    copies: FxHashMap<u64, Fetched>,
    pub lent: Lent,
    checks: Checks,
    pub finder: Finder,
    pub(super) obstacle: Option<Obstacle>,
}

impl TorchMover {
    /// `None` if a `lowtide._torch.devices.Device` has nowhere to move anything.
    pub fn new(outlet: &Arc<Outlet>, object: &Bound<'_, PyAny>) -> PyResult<Option<TorchMover>> {
        let device = Arc::new(Device::new(object.clone())?);
        let index = object.getattr_opt("index")?.map(|it| it.extract()).transpose()?;
        let mut tier = outlet.tier(index).filter(|_| device.is_cpu || device.is_cuda);
        if tier.is_some()
            && !(storages::are_recognised() && object.call_method0("may_offload")?.is_truthy()?)
        {
            tier = None;
        }
        if tier.is_none() && (device.is_cpu || outlet.disk.is_none()) {
            return Ok(None);
        }
        if let Some(bytes_per_nano) = object.getattr("link_speed")?.extract()? {
            outlet.links[0].get_or_init(|| Link { bytes_per_nano, ..Link::BUS });
        }
        let (shelf, known, sending, copies, lent) = Default::default();
        let (finder, obstacle) = Default::default();
        Ok(Some(TorchMover {
            checks: Checks::new(outlet.clone(), device.clone()),
            outlet: outlet.clone(),
            device,
            tier,
            shelf,
            known,
            sending,
            copies,
            lent,
            finder,
            obstacle,
        }))
    }

    /// Whether it was made for this `lowtide._torch.devices.Device`.
    pub fn serves(&self, device: &Bound<'_, PyAny>) -> bool {
        self.device.object.is(device)
    }

    /// FSDP has shown itself.
    pub fn note_sharded(&self) {
        self.outlet.is_sharded.store(true, Relaxed);
    }

    /// Where `storage` is, if it is away or on its way.
    pub(super) fn locate(&mut self, storage: &Bound<'_, PyAny>) -> Option<Away> {
        let Some((address, block)) = block_of(storage) else {
            return self
                .sending
                .iter()
                .flatten()
                .find(|it| it.storage.is(storage))
                .map(|it| it.away);
        };
        self.known.insert(block.serial, (address, block.bytes));
        Some(Away { block: block.serial, bytes: block.bytes })
    }

    /// The copy of `block`, ready for the current stream. It is checksummed if it `is_checked`.
    pub(super) fn copy_of<'py>(
        &mut self,
        py: Python<'py>,
        block: u64,
        is_checked: bool,
    ) -> PyResult<Option<Bound<'py, PyAny>>> {
        let Some(copy) = self.copies.get_mut(&block) else { return Ok(None) };
        let storage = copy.storage.bind(py).clone();
        copy.transfer.finish(py)?;
        if is_checked && !std::mem::replace(&mut copy.is_checked, true) {
            self.checks.witness(block, &storage, false)?;
        }
        Ok(Some(storage))
    }

    /// `block` is about to change, in plain sight.
    pub(super) fn forget_checksum(&mut self, py: Python<'_>, block: u64) -> PyResult<()> {
        if self.checks.unconfirmed().any(|it| it == block) {
            self.confirm_one(py, block)?;
        }
        self.checks.forget(block);
        Ok(())
    }

    /// A node is about to read `storage` where it has been sent, and may write to it.
    pub fn check_in_place(&mut self, storage: &Bound<'_, PyAny>) -> PyResult<()> {
        let Some(away) = self.locate(storage).filter(|it| self.checks.knows(it.block)) else {
            return Ok(());
        };
        self.confirm_one(storage.py(), away.block)?;
        self.checks.forget(away.block);
        Ok(())
    }

    fn confirm_one(&mut self, py: Python<'_>, block: u64) -> PyResult<()> {
        let Some(&place) = self.known.get(&block).filter(|_| self.is_away(block)) else {
            return Ok(());
        };
        self.checks.witness(block, &storages::over(py, &self.device, place)?, false)
    }

    fn warm_up(&self, py: Python<'_>) -> PyResult<()> {
        self.outlet.serving(|| self.device.call(py, "prepare", ()).map(drop))
    }

    /// Room for the bytes of `storage` in the tier.
    fn allocate<'py>(
        &mut self,
        storage: &Bound<'py, PyAny>,
    ) -> PyResult<Option<Bound<'py, PyAny>>> {
        let Some(tier) = &self.tier else { return Ok(None) };
        let request = (tier, Bytes(bytes_of(storage)?), storages::skew_of(storage)?);
        let target = storages::in_tier(storage.py(), &self.device, request)?;
        Ok(target.map_err(|obstacle| self.obstacle = Some(obstacle)).ok())
    }

    fn uses_host(&self) -> bool {
        matches!(self.tier, Some(Tier::Host(..)))
    }

    fn synchronize(&self, py: Python<'_>) -> PyResult<()> {
        let torch = bindings(py)?;
        torch.helper(py, &torch.offload.synchronize, (&self.device.torch_device,)).map(drop)
    }

    /// Gives each storage the memory of its target. None changes unless all have arrived intact.
    fn exchange(&mut self, py: Python<'_>, pairs: &[[Bound<'_, PyAny>; 2]]) -> PyResult<()> {
        let (torch, mut digests) = (bindings(py)?, Vec::new());
        for [storage, target] in pairs {
            let copy = || torch.helper(py, &torch.offload.copy, (target, storage));
            self.outlet.timed(
                || self.synchronize(py),
                (Bytes(bytes_of(storage)?), self.uses_host()),
                copy,
            )?;
            if !self.device.is_cpu {
                digests.push([self.checks.digest(storage)?, self.checks.digest(target)?]);
            } else if crate::bytes::checksum(storage)? != crate::bytes::checksum(target)? {
                return Err(differs(py));
            }
        }
        self.checks.compare(py, &digests)?;
        pairs.iter().try_for_each(|[storage, target]| storages::swap(storage, target))
    }

    /// On the CPU each old block goes before the next is read, which may bring a file's pages in.
    fn exchange_all(&mut self, py: Python<'_>, pairs: Vec<[Bound<'_, PyAny>; 2]>) -> PyResult<()> {
        if !self.device.is_cpu {
            return self.exchange(py, &pairs);
        }
        pairs.into_iter().try_for_each(|pair| {
            self.exchange(py, std::slice::from_ref(&pair))?;
            let [_, old] = pair;
            storages::give_up(old)
        })
    }

    /// The storages that nobody would miss if they moved. `None` if none may move at this moment.
    fn movable<'py>(
        &mut self,
        py: Python<'py>,
        scope: Scope,
    ) -> PyResult<Option<Vec<Movable<'py>>>> {
        if self.tier.is_none() {
            return Ok(Some(Vec::new()));
        }
        let found = self.finder.find(py, (&self.outlet, &self.device), scope)?;
        let Some(Found { mut movable, obstacle }) = found else { return Ok(None) };
        self.obstacle = self.obstacle.take().or(obstacle);
        movable.retain(|own| self.sending.iter().flatten().all(|it| !it.storage.is(&own.2)));
        Ok(Some(movable))
    }

    /// Starts to move `storage`, which is that of `gradient` if there is one.
    pub(super) fn start_send(
        &mut self,
        storage: &Bound<'_, PyAny>,
        gradient: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Option<Away>> {
        let (py, torch, bytes) = (storage.py(), bindings(storage.py())?, Bytes(bytes_of(storage)?));
        let is_free = !self.finder.is_exposed(storage) || gradient.is_none();
        let target = if is_free { self.allocate(storage)? } else { None };
        let Some((away, target)) = target.and_then(|it| Some((self.locate(&it)?, it))) else {
            return Ok(None);
        };
        if self.device.is_cpu {
            self.exchange(py, &[[storage.clone(), target]])?;
            self.sending.push_back(None);
            return Ok(Some(away));
        }
        let start = || torch.helper(py, &torch.offload.start, (&target, storage));
        let transfer =
            Transfer(self.outlet.timed(|| self.synchronize(py), (bytes, true), start)?.unbind());
        let mut sending = Sending {
            storage: storage.clone().unbind(),
            target: target.clone().unbind(),
            away,
            transfer,
            writer: None,
            arrival: None,
        };
        // Nothing fetches a gradient, so it is read back where it has arrived.
        let read_back = gradient.map(|gradient| {
            let lane: i64 =
                sending.transfer.0.getattr(py, intern!(py, "stream_id"))?.extract(py)?;
            let device = self.device.clone();
            let digest =
                device.on_stream(py, Some(StreamId(lane)), || self.checks.digest(&target))?;
            torch.helper(py, &sending.transfer.0.getattr(py, intern!(py, "extend"))?, ())?;
            let version = crate::versions::version_of(gradient)?;
            Ok::<_, PyErr>((digest, gradient.clone().unbind(), version))
        });
        match read_back.transpose() {
            Ok(arrival) => sending.arrival = arrival,
            Err(error) => return sending.transfer.finish(py).and(Err(error)),
        }
        self.sending.push_back(Some(sending));
        Ok(Some(away))
    }

    fn shelve(&mut self, py: Python<'_>, buffer: &Buffer) -> PyResult<Option<Away>> {
        let Some(folder) = self.outlet.disk.clone().filter(|_| !self.device.is_cpu) else {
            return Ok(None);
        };
        let shelf = self
            .shelf
            .clone()
            .map_or_else(|| Shelf::new(folder).map(|it| Arc::new(Mutex::new(it))), Ok);
        let storage = buffer.storage.bind(py);
        let shelved = match shelf {
            Ok(shelf) => {
                self.shelf = Some(shelf.clone());
                self.outlet.timed(
                    || self.synchronize(py),
                    (Bytes(bytes_of(storage)?), false),
                    || Shelved::new(&shelf, storage),
                )?
            }
            Err(obstacle) => Err(obstacle),
        };
        self.obstacle = shelved.as_ref().err().cloned();
        let Ok(shelved) = shelved else { return Ok(None) };
        self.sending.push_back(None);
        Ok(Some(buffer.shelved.borrow_mut().insert(Box::new(shelved)).away))
    }
}

impl Mover<Torch> for TorchMover {
    fn standing(&self) -> Standing {
        let (mut held, uses_host) = (lowtide_hooks::in_tiers(), self.uses_host());
        // The other tier is another device's.
        *if self.device.is_cpu { &mut held.host } else { &mut held.disk } = Bytes::ZERO;
        held.disk += self.shelf.iter().map(|shelf| locked(shelf).held()).sum();
        Standing {
            held,
            room: self
                .outlet
                .host
                .filter(|_| uses_host)
                .map_or(Bytes::MAX, |size| size.above(held.host)),
            link: self.outlet.link(uses_host),
            is_elective: self.outlet.is_elective(self.device.is_cuda),
            copies: !self.device.is_cpu,
            moves_in_place: uses_host && !self.outlet.is_sharded.load(Relaxed),
        }
    }

    fn take_obstacle(&mut self) -> Option<Obstacle> {
        self.obstacle.take()
    }

    fn move_out(&mut self, bytes: Bytes, scope: Scope) -> PyResult<Option<Moved>> {
        Python::attach(|py| {
            let Some(mut movable) = self.movable(py, scope)? else { return Ok(None) };
            movable.retain(|it| block_of(&it.2).is_none());
            let sizes = Vec::from_iter(movable.iter().map(|it| (it.0, it.1)));
            let (mut pairs, mut moved) = (Vec::new(), Moved::default());
            for index in lowtide_offload::choose(&sizes, bytes) {
                let (role, bytes, storage) = &movable[index];
                let Some(target) = self.allocate(storage)? else { break };
                pairs.push([storage.clone(), target]);
                moved.bytes += *bytes;
                moved.gradients += if *role == Role::Gradient { *bytes } else { Bytes::ZERO };
                moved.saved += if *role == Role::Saved { *bytes } else { Bytes::ZERO };
            }
            if !pairs.is_empty() {
                // Any stream may have work queued on them.
                self.synchronize(py)?;
                self.warm_up(py)?;
                // There may be no room below the limit even for checksums.
                let spill = self
                    .tier
                    .clone()
                    .filter(|_| self.uses_host())
                    .map(|tier| Spill { tier, level: Bytes::ZERO });
                let before = lowtide_hooks::set_spill(spill);
                let exchanged = self.exchange_all(py, pairs);
                lowtide_hooks::set_spill(before);
                exchanged?;
                let torch = bindings(py)?;
                torch.helper(py, &torch.offload.after_moves, (&self.device.torch_device,))?;
            }
            Ok(Some(moved))
        })
    }

    fn move_back(&mut self, bytes: Bytes) -> PyResult<Bytes> {
        Python::attach(|py| {
            let (torch, mut pairs, mut left) = (bindings(py)?, Vec::new(), bytes);
            let mut movable = self.movable(py, Scope::default())?.unwrap_or_default();
            movable.retain(|it| {
                block_of(&it.2).is_some() && storages::skew_of(&it.2).is_ok_and(|it| it == 0)
            });
            let sizes = Vec::from_iter(movable.iter().map(|it| (it.0, it.1)));
            for index in lowtide_offload::choose(&sizes, Bytes::MAX).into_iter().rev() {
                let (_, bytes, storage) = &movable[index];
                let request = (bytes.0, &self.device.torch_device);
                let target =
                    (*bytes <= left).then(|| torch.helper(py, &torch.offload.allocate, request));
                if let Some(target) = target.transpose()?.filter(|it| !it.is_none()) {
                    pairs.push([storage.clone(), target]);
                    left -= *bytes;
                }
            }
            self.synchronize(py)?;
            self.exchange(py, &pairs).map(|()| bytes - left)
        })
    }

    fn send(&mut self, buffer: &Buffer) -> PyResult<Option<Away>> {
        Python::attach(|py| {
            let storage = buffer.storage.bind(py);
            let is_movable = buffer.is_on(&self.device)
                && self.find(buffer)?.is_none()
                && crate::tensors::is_sole_reference(&buffer.storage)
                && storage.call_method0(intern!(py, "resizable"))?.is_truthy()?;
            if !is_movable {
                return Ok(None);
            }
            let Some(away) = self.start_send(buffer.acquire(py, false)?, None)? else {
                return self.shelve(py, buffer);
            };
            if let Some(Some(sending)) = self.sending.back_mut() {
                sending.writer = buffer.on_own_stream(py, || self.device.current_stream(py))?;
            }
            Ok(Some(away))
        })
    }

    fn finish_send(&mut self) -> PyResult<()> {
        let Some(Some(sending)) = self.sending.pop_front() else { return Ok(()) };
        Python::attach(|py| {
            let Sending { storage, target, away, transfer, writer, arrival } = sending;
            transfer.finish(py)?;
            let storage = storage.bind(py);
            if let Some((_, gradient, version)) = &arrival
                && crate::versions::version_of(gradient.bind(py))? != *version
            {
                // It has been added to meanwhile, so it stays.
                return Ok(());
            }
            if bytes_of(storage)? != away.bytes.0 {
                return Ok(());
            }
            match arrival {
                Some((arrived, ..)) => self.checks.expect(storage, arrived)?,
                None => {
                    let witness = || self.checks.witness(away.block, storage, true);
                    self.device.on_stream(py, writer, witness)?
                }
            }
            storages::swap(storage, target.bind(py))
        })
    }

    fn find(&mut self, buffer: &Buffer) -> PyResult<Option<Away>> {
        let shelved = buffer.shelved.borrow().as_ref().map(|it| it.away);
        if shelved.is_some() || !buffer.is_on(&self.device) {
            return Ok(shelved);
        }
        Ok(Python::attach(|py| self.locate(buffer.storage.bind(py))))
    }

    fn is_away(&self, block: u64) -> bool {
        let found = self.known.get(&block).and_then(|it| lowtide_hooks::block_at(it.0));
        found.is_some_and(|it| it.serial == block)
            && self.sending.iter().flatten().all(|it| it.away.block != block)
    }

    fn start_copy(&mut self, block: u64) -> PyResult<bool> {
        let Some(&(address, bytes)) = self.known.get(&block).filter(|_| self.is_away(block)) else {
            return Ok(false);
        };
        if self.device.is_cpu {
            lowtide_hooks::read_ahead(address, bytes);
            return Ok(true);
        }
        Python::attach(|py| {
            let torch = bindings(py)?;
            let request = (bytes.0, &self.device.torch_device);
            let storage = torch.helper(py, &torch.offload.allocate, request)?;
            if storage.is_none() || self.device.is_capturing(py)? {
                return Ok(false);
            }
            let source = storages::over(py, &self.device, (address, bytes))?;
            let transfer = torch.helper(py, &torch.offload.start, (&storage, source))?.unbind();
            let copy = Fetched {
                storage: storage.unbind(),
                transfer: Transfer(transfer),
                is_checked: false,
            };
            self.copies.insert(block, copy);
            Ok(true)
        })
    }

    fn drop_copy(&mut self, block: u64) -> PyResult<()> {
        // Its memory may be given out again only behind the transfer.
        self.copies.remove(&block).map_or(Ok(()), |it| Python::attach(|py| it.transfer.finish(py)))
    }

    fn lend_copy(&mut self, buffer: &Buffer, block: u64) -> PyResult<()> {
        Python::attach(|py| {
            if let Some(copy) = self.copy_of(py, block, true)? {
                let transfer = Transfer(self.copies[&block].transfer.0.clone_ref(py));
                self.lent.0.push((key_of(buffer.storage.bind(py)), copy.unbind(), transfer));
            }
            Ok(())
        })
    }

    fn adopt_copy(&mut self, buffer: &Buffer, block: u64) -> PyResult<()> {
        Python::attach(|py| {
            let Some(copy) = self.copy_of(py, block, true)? else {
                return buffer.acquire(py, false).map(drop);
            };
            storages::swap(buffer.storage.bind(py), &copy)?;
            self.copies.remove(&block);
            self.checks.forget(block);
            buffer.renew_streams(py)
        })
    }

    fn confirm(&mut self, will_be_copied: &dyn Fn(u64) -> bool) -> PyResult<()> {
        let due = Vec::from_iter(self.checks.unconfirmed().filter(|&it| !will_be_copied(it)));
        Python::attach(|py| due.into_iter().try_for_each(|block| self.confirm_one(py, block)))
    }

    fn settle(&mut self, is_final: bool) -> PyResult<()> {
        if is_final {
            self.finder.forget_exposed();
            self.lent = Lent::default();
            self.known.retain(|&block, it| {
                lowtide_hooks::block_at(it.0).is_some_and(|it| it.serial == block)
            });
        }
        Python::attach(|py| self.checks.settle(py, is_final))
    }
}
