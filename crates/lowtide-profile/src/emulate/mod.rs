//! Predicts what a GPU would allocate, from ops that ran on tensors with no data.

mod chains;
mod floor;

use std::collections::BTreeSet;

use lowtide_hooks::journal::Change;
use lowtide_ops::cuda::{Allocations, Gpu, Launch, Unknown, is_in_place_in_backward};
use lowtide_ops::rows::RowOp;
use lowtide_ops::{OpClass, Rule, TensorShape};
use lowtide_timeline::{Device, DeviceKind};
use rustc_hash::{FxHashMap, FxHashSet};

use self::chains::Chains;
pub(crate) use self::floor::Flow;
use self::floor::Usage;
use crate::profile::Profile;

/// The device that an estimate speaks of.
pub const EMULATED: Device = Device { kind: DeviceKind::Cuda, index: 0 };

/// A tensor that an op reads or returns.
#[derive(Clone, Debug)]
pub struct Operand {
    /// Identifies its storage, for as long as that lives, and is its address. It is even.
    pub key: u64,
    /// The size of its storage.
    pub bytes: u64,
    /// Its layout.
    pub shape: TensorShape,
    /// It is a view, so its base holds the storage too.
    pub is_view: bool,
    /// The op writes to it.
    pub is_written: bool,
}

/// An op that has run.
#[derive(Debug)]
pub struct Call<'a> {
    /// As in `addmm`.
    pub name: &'a str,
    /// What the tape knows of it.
    pub rule: &'a Rule,
    /// What it does with rows, given its scalars.
    pub rows: Option<RowOp>,
    /// In the order of the arguments.
    pub inputs: Vec<Operand>,
    /// In order.
    pub outputs: Vec<Operand>,
    /// Its argument `dim`, if it has one.
    pub dims: Vec<i64>,
    /// Its argument `accumulate`.
    pub accumulates: bool,
    /// Identifies the autograd node that is running, in backward.
    pub node: Option<u64>,
    /// It runs in a custom Function or in `keep()`, so a budget would keep its results.
    pub is_kept: bool,
    /// It runs in a budget's step.
    pub is_managed: bool,
    /// It runs where a budget may tile it.
    pub may_tile: bool,
}

impl Call<'_> {
    /// The results that have storages of their own.
    fn fresh_results(&self) -> impl Iterator<Item = &Operand> {
        self.outputs.iter().filter(|result| self.inputs.iter().all(|it| it.key != result.key))
    }
}

#[derive(Clone, Copy)]
struct Placed {
    address: u64,
    bytes: u64,
}

/// Writes into a [`Profile`] what the CUDA allocator would be asked for.
pub struct Emulator {
    gpu: Gpu,
    storages: FxHashMap<u64, Placed>,
    blocks: u64,
    active: u64,
    usage: Usage,
    /// A result that may turn out to have been written over this operand's storage.
    postponed: Option<(Operand, u64)>,
    /// By size, and by whether autograd's thread has it.
    workspaces: FxHashSet<(u64, bool)>,
    flow: Flow,
    chains: Chains,
    /// The same steps, with their logits tiled.
    tiled_flow: Flow,
    largest_unmanaged: u64,
    unknowns: BTreeSet<Unknown>,
    /// The code has read integers, and was told that they are 0.
    has_read_integers: bool,
}

impl Emulator {
    /// An empty device.
    pub fn new(gpu: Gpu) -> Emulator {
        Emulator {
            gpu,
            storages: FxHashMap::default(),
            blocks: 0,
            active: 0,
            usage: Usage::default(),
            postponed: None,
            workspaces: FxHashSet::default(),
            flow: Flow::default(),
            chains: Chains::default(),
            tiled_flow: Flow::default(),
            largest_unmanaged: 0,
            unknowns: BTreeSet::new(),
            has_read_integers: false,
        }
    }

    /// What is emulated.
    pub fn gpu(&self) -> Gpu {
        self.gpu
    }

    /// The bytes in use.
    pub fn active(&self) -> u64 {
        self.active
    }

    /// The code has read integers, which may become sizes.
    pub fn note_integers_read(&mut self) {
        self.has_read_integers = true;
    }

    /// From here on, a budget may give up identical bits to tile more, or may not.
    pub fn allow_inexact(&mut self, is_allowed: bool) {
        self.chains.is_inexact = is_allowed;
    }

    /// The code holds this storage beyond its last use, or has its address.
    pub fn hold(&mut self, key: u64) {
        self.flow.hold(key);
        self.tiled_flow.hold(key);
        self.chains.make_whole(key);
    }

    /// These storages have been freed, in this order, since the last op.
    pub fn release(&mut self, profile: &mut Profile, keys: &[u64]) {
        if let Some((result, operand)) = self.postponed.take() {
            match keys.contains(&operand).then(|| self.storages.remove(&operand)).flatten() {
                Some(placed) => {
                    profile.relocate(EMULATED, operand, result.key);
                    self.storages.insert(result.key, Placed { address: result.key, ..placed });
                }
                None => self.place(profile, &result),
            }
            self.flow.raise_last_peak(self.active);
            self.tiled_flow.raise_last_peak(self.chains.in_use(self.active));
        }
        for key in keys {
            self.flow.release(*key);
            self.tiled_flow.release(*key);
            self.chains.release(*key);
            if let Some(placed) = self.storages.remove(key) {
                self.give(profile, placed);
            }
        }
    }

    /// Allocates what `call` did. [`Emulator::conclude`] must follow.
    pub fn run(&mut self, profile: &mut Profile, call: &Call<'_>) {
        let shapes: Vec<_> = call.inputs.iter().map(|input| &input.shape).collect();
        let results: Vec<_> = call.outputs.iter().map(|output| &output.shape).collect();
        let launch = Launch {
            name: call.name,
            inputs: &shapes,
            results: &results,
            dims: &call.dims,
            accumulates: call.accumulates,
        };
        self.unknowns.extend(Unknown::of(launch, call.rule, self.gpu));
        if self.has_read_integers && launch.makes_nothing_of_something() {
            self.unknowns.insert(Unknown::SizeRead);
        }
        // Some tensors, such as literals, are made without an op.
        call.inputs.iter().for_each(|input| self.place(profile, input));
        self.usage = Usage { before: self.active, peak: self.active };
        let order = Allocations::of(launch, self.gpu);
        if let ([result], [operand, ..]) = (&call.outputs[..], &call.inputs[..])
            && call.node.is_some()
            && is_in_place_in_backward(call.name)
            && !operand.is_view
            && (result.bytes == operand.bytes && result.key != operand.key)
        {
            self.pass(profile, order.passing);
            self.postponed = Some((result.clone(), operand.key));
            return;
        }

        let mut held: Vec<_> = order.before.iter().map(|&it| self.take(profile, it)).collect();
        let (late, early) = call.outputs.split_at(order.late_results);
        early.iter().chain(late).for_each(|result| self.place(profile, result));
        held.extend(order.after.iter().map(|&bytes| self.take(profile, bytes)));
        self.pass(profile, order.passing);
        match order.workspace {
            Some(bytes) if !self.gpu.keeps_workspaces => held.push(self.take(profile, bytes)),
            Some(bytes) if self.workspaces.insert((bytes, call.node.is_some())) => {
                let address = self.take(profile, bytes).address;
                let tensor = profile.labels.name("cuBLAS workspace");
                let kind = Some(lowtide_timeline::Kind::Scratch);
                profile.own(EMULATED, address, crate::Owner { kind, tensor, ..Default::default() });
            }
            _ => {}
        }
        held.into_iter().rev().for_each(|block| self.give(profile, block));
    }

    /// Takes each group of blocks, and gives it back.
    fn pass(&mut self, profile: &mut Profile, groups: Vec<Vec<u64>>) {
        for group in groups {
            let blocks: Vec<_> = group.into_iter().map(|bytes| self.take(profile, bytes)).collect();
            blocks.into_iter().for_each(|block| self.give(profile, block));
        }
    }

    /// Notes how `call` fits into its step, once it is known whether it belongs to a forward.
    pub fn conclude(&mut self, call: &Call<'_>, is_forward: bool) {
        if !call.is_managed && self.flow.iterations() + usize::from(is_forward) > 0 {
            let largest = call.fresh_results().map(|it| it.bytes).max().unwrap_or(0);
            self.largest_unmanaged = self.largest_unmanaged.max(largest);
        }
        let tiled_usage = self.chains.follow(call, self.usage);
        if call.rule.class != OpClass::View {
            self.flow.record(call, is_forward, self.usage);
            let is_made =
                !call.inputs.iter().chain(&call.outputs).any(|it| self.chains.defers(it.key));
            self.tiled_flow.record(call, is_forward && is_made, tiled_usage);
        }
    }

    /// A backward has returned.
    pub fn end_backward(&mut self) {
        self.flow.end_iteration();
        self.tiled_flow.end_iteration();
        self.chains.end_backward();
    }

    /// The largest result that was made outside a budget, once training had begun.
    pub(crate) fn largest_unmanaged(&self) -> u64 {
        self.largest_unmanaged
    }

    /// The steps as they are, and then with their logits tiled, if that is sure to work.
    pub(crate) fn flows(&self) -> impl Iterator<Item = &Flow> {
        [&self.flow].into_iter().chain(self.chains.are_sure().then_some(&self.tiled_flow))
    }

    /// What the ops that ran add to the estimate's assumptions.
    pub fn caveats(&self) -> Vec<String> {
        let caveats = self.unknowns.iter().filter_map(|unknown| match unknown {
            Unknown::ConvolutionWorkspace => {
                Some("cuDNN's workspaces for convolutions are not counted.")
            }
            Unknown::AttentionKernel => Some(
                "Where this GPU picks cuDNN's attention, the flash or efficient kernel stands in.",
            ),
            Unknown::ResultSize => {
                Some("Where a size depends on values, every element is taken to be selected.")
            }
            Unknown::SizeRead | Unknown::Buffers(_) => None,
        });
        let one_step = (self.flow.iterations() == 1).then_some(
            "Only one step ran. Later ones often need more, as optimizer state is there from their \
             start: run two.",
        );
        caveats.chain(one_step).map(String::from).collect()
    }

    /// Why the ops that ran may need more than was counted.
    pub fn doubts(&self) -> Vec<String> {
        let names = self.unknowns.iter().filter_map(|unknown| match unknown {
            Unknown::Buffers(name) => Some(name.as_str()),
            _ => None,
        });
        let names = names.collect::<Vec<_>>().join(", ");
        let buffers = (!names.is_empty())
            .then(|| format!("The temporary buffers of these ops are not known: {names}."));
        let size = self.unknowns.contains(&Unknown::SizeRead).then(|| {
            "A tensor came out empty after the code read an integer, which is 0 here. Use a fixed \
             size in its place."
                .to_owned()
        });
        buffers.into_iter().chain(size).collect()
    }

    /// Gives `operand`'s storage a block, if it is new or has been resized.
    fn place(&mut self, profile: &mut Profile, operand: &Operand) {
        if self.storages.get(&operand.key).is_none_or(|placed| placed.bytes != operand.bytes) {
            if let Some(old) = self.storages.remove(&operand.key) {
                self.give(profile, old);
            }
            let placed = self.take_at(profile, operand.key, operand.bytes);
            self.storages.insert(operand.key, placed);
        }
    }

    /// A block of no storage, at an odd address.
    fn take(&mut self, profile: &mut Profile, bytes: u64) -> Placed {
        self.take_at(profile, 2 * self.blocks + 1, bytes)
    }

    fn take_at(&mut self, profile: &mut Profile, address: u64, bytes: u64) -> Placed {
        if bytes > 0 {
            profile.note(EMULATED, Change::Alloc { address, bytes, serial: self.blocks });
            self.active += rounded(bytes);
            self.usage.peak = self.usage.peak.max(self.active);
        }
        self.blocks += 1;
        Placed { address, bytes }
    }

    fn give(&mut self, profile: &mut Profile, block: Placed) {
        profile.note(EMULATED, Change::Free { address: block.address });
        self.active -= rounded(block.bytes);
    }
}

/// The allocator's smallest unit.
fn rounded(bytes: u64) -> u64 {
    bytes.next_multiple_of(512)
}
