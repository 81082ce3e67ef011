//! Predicts what a GPU would allocate, from ops that ran on tensors with no data.

mod floor;

use std::collections::BTreeSet;

use lowtide_hooks::journal::Change;
use lowtide_ops::cuda::{Allocations, Gpu, Unknown, is_in_place_in_backward};
use lowtide_ops::{OpClass, Rule, TensorShape};
use lowtide_timeline::{Device, DeviceKind};
use rustc_hash::{FxHashMap, FxHashSet};

use self::floor::{Flow, Usage};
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
    /// In the order of the arguments.
    pub inputs: Vec<Operand>,
    /// In order.
    pub outputs: Vec<Operand>,
    /// Identifies the autograd node that is running, in backward.
    pub node: Option<u64>,
    /// A custom Function is running it, so a budget would keep its results.
    pub in_function: bool,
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
    unknowns: BTreeSet<Unknown>,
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
            unknowns: BTreeSet::new(),
        }
    }

    /// What is emulated.
    pub fn gpu(&self) -> Gpu {
        self.gpu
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
        }
        for key in keys {
            self.flow.release(*key);
            if let Some(placed) = self.storages.remove(key) {
                self.give(profile, placed);
            }
        }
    }

    /// Allocates what `call` did. [`Emulator::conclude`] must follow.
    pub fn run(&mut self, profile: &mut Profile, call: &Call<'_>) {
        let shapes: Vec<_> = call.inputs.iter().map(|input| &input.shape).collect();
        self.unknowns.extend(Unknown::of(call.name, call.rule, &shapes, self.gpu));
        // Some tensors, such as literals, are made without an op.
        call.inputs.iter().for_each(|input| self.place(profile, input));
        self.usage = Usage { before: self.active, peak: self.active };
        if let ([result], [operand, ..]) = (&call.outputs[..], &call.inputs[..])
            && call.node.is_some()
            && is_in_place_in_backward(call.name)
            && !operand.is_view
            && (result.bytes == operand.bytes && result.key != operand.key)
        {
            self.postponed = Some((result.clone(), operand.key));
            return;
        }

        let of = |result: &Operand| Allocations::of(call.name, &shapes, &result.shape, self.gpu);
        let order = call.outputs.first().map(of).unwrap_or_default();
        let mut held: Vec<_> = order.before.iter().map(|&it| self.take(profile, it)).collect();
        let (late, early) = call.outputs.split_at(order.late_results);
        early.iter().chain(late).for_each(|result| self.place(profile, result));
        held.extend(order.after.iter().map(|&bytes| self.take(profile, bytes)));
        for group in order.passing {
            let blocks: Vec<_> = group.into_iter().map(|bytes| self.take(profile, bytes)).collect();
            blocks.into_iter().for_each(|block| self.give(profile, block));
        }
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

    /// Notes how `call` fits into its step, once it is known whether it belongs to a forward.
    pub fn conclude(&mut self, call: &Call<'_>, is_forward: bool) {
        if call.rule.class != OpClass::View {
            self.flow.record(call, is_forward, self.usage);
        }
    }

    /// A backward has returned.
    pub fn end_backward(&mut self) {
        self.flow.end_iteration();
    }

    /// About the least total limit at which a budget could run the same steps.
    pub fn floor(&self) -> Result<u64, lowtide_plan::PlanError> {
        self.flow.floor()
    }

    /// What the ops that ran add to the estimate's assumptions.
    pub fn caveats(&self) -> Vec<String> {
        let caveats = self.unknowns.iter().map(|unknown| match unknown {
            Unknown::ConvolutionWorkspace => "cuDNN's workspaces for convolutions are not counted.",
            Unknown::AttentionKernel => {
                "Where this GPU picks cuDNN's attention, the flash or efficient kernel stands in."
            }
            Unknown::ResultSize => {
                "Where a size depends on values, every element is taken to be selected."
            }
        });
        let one_step = (self.flow.iterations() == 1).then_some(
            "Only one step ran. Later ones often need more, as optimizer state is there from their \
             start: run two.",
        );
        caveats.chain(one_step).map(String::from).collect()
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
