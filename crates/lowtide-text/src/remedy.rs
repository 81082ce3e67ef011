//! Works out which remedies would cure a failure, best first. One that would not is not named.

use std::collections::BTreeSet;

use crate::census::Optimizer;
use crate::failure::{BudgetFailure, Stage};
use crate::holders::{Activation, HolderKind, Logits};
use crate::note::Note;
use crate::size::{Bytes, Limit, LimitKind};

/// At the peak of a cross entropy: the logits, their log-softmax and two gradients, in float32.
const BYTES_PER_LOGIT: u64 = 16;
/// An optimizer that takes one weight at a time has at most this many copies of it.
const COPIES_IN_A_LOOP: u64 = 3;
/// A context takes less than this, so the rest is another process's.
const LARGEST_CONTEXT: Bytes = Bytes(1 << 30);

/// The sums that the remedies share.
struct Case<'a> {
    failure: &'a BudgetFailure,
    /// What the step may have.
    room: Bytes,
    /// What it wanted when it failed.
    wanted: Bytes,
    /// What no smaller batch would change: weights, their gradients, state and earlier tensors.
    fixed: Bytes,
    /// Those of the weights, once backward is over.
    gradients: Bytes,
    /// What grows with the batch, apart from logits.
    activations: Bytes,
    /// What the logits take at their peak, if the step failed while it had them.
    logits: Bytes,
}

pub(crate) fn remedies(failure: &BudgetFailure) -> Vec<String> {
    let case = Case::new(failure);
    let mut found = Vec::from_iter(case.add_unit());
    // The census has only what is on the device, so its sums say little of a model that has left.
    let is_tier_full = failure.offloaded.total() > Bytes::ZERO
        && failure.notes.iter().any(|note| matches!(note, Note::NotOffloaded(_)));
    if is_tier_full {
        let others = "train fewer weights, or use an optimizer with less state";
        found.push(format!("make more room for offloading, as the note says; or {others}"));
    }
    found.extend(case.raise_limit());
    found.extend(case.free_the_device());
    if is_tier_full && failure.stage == Stage::Update {
        return found;
    } else if case.is_crowded() {
        let offload =
            |option| format!("let lowtide move weights, gradients and state, with {option}");
        found.extend(failure.unused_tier.map(offload));
        found.extend(case.count_old_tensors());
        found.extend(case.shrink_model());
        found.extend(case.store_frozen());
        found.extend(case.tile_products().or_else(|| case.chunk_loss()));
    } else if failure.stage == Stage::Update {
        found.extend(case.expand_segments());
        found.extend(case.drop_outputs());
        found.extend(case.shrink_temporaries().map_or_else(|| case.shrink_model(), |it| vec![it]));
    } else {
        found.extend(case.lower_limit());
        found.extend(case.expand_segments());
        found.extend(case.tile_products().or_else(|| case.chunk_loss()));
        found.extend(case.drop_cache().or_else(|| case.drop_outputs()));
        found.extend(case.drop_roots());
        // The batch comes last if it has little room to begin with.
        let (batch, place) = (case.shrink_batch(), found.len());
        if case.fixed > case.room / 4 * 3 {
            found.extend(case.shrink_model());
        }
        found.extend(case.store_frozen());
        found.insert(if case.fixed > case.room / 10 * 9 { found.len() } else { place }, batch);
    }
    if found.is_empty() {
        found.push("use a smaller or quantized model, or shard it over devices with FSDP2".into());
    }
    found
}

impl Case<'_> {
    fn new(failure: &BudgetFailure) -> Case<'_> {
        let BudgetFailure { holders, census, refusal, room, .. } = failure;
        let requested = refusal.as_ref().and_then(|it| it.requested).unwrap_or_default();
        let wanted = match refusal {
            Some(_) => holders.total() + requested,
            None => failure.floor.bytes + failure.offset,
        };
        // Whether a limit covers the update is not known until that begins.
        let is_updated = refusal.is_some() || failure.stage == Stage::Update;
        let optimizer = census.optimizer.as_ref().filter(|_| is_updated);
        let missing = optimizer.map_or(Bytes::ZERO, |it| it.missing_state);
        let is_cut_short = refusal.is_some() && failure.stage != Stage::Update;
        let gradients = if is_cut_short { census.trained } else { census.gradients };
        let fixed = holders.lasting() + gradients + missing;
        let varying = wanted.above(holders.lasting() + holders.gradients.min(census.trained));
        let whole = |it: &Logits| {
            failure
                .tiled_logits
                .unwrap_or(Bytes(it.rows).saturating_mul(it.width * BYTES_PER_LOGIT))
        };
        let (logits, activations) = match (&failure.logits, refusal) {
            (Some(logits), Some(_)) if failure.is_at_logits => {
                let held = holders.logits + requested;
                (whole(logits).max(held), varying.above(held))
            }
            _ => (holders.logits, varying.above(holders.logits)),
        };
        Case { failure, room: *room, wanted, fixed, gradients, activations, logits }
    }

    /// The room, less what an allocator loses between blocks.
    fn usable(&self) -> Bytes {
        let lost = if self.failure.refusal.is_some() { 7 } else { 2 };
        self.room - self.room.above(self.failure.offset) / 100 * lost
    }

    /// The room, less what even a step that hardly allocates cannot use.
    fn brim(&self) -> Bytes {
        if self.failure.refusal.is_some() { self.room / 100 * 98 } else { self.room }
    }

    /// Whether what lasts leaves no room to work in.
    fn is_crowded(&self) -> bool {
        self.fixed > self.brim()
    }

    /// What activations and logits can count on.
    fn spare(&self) -> Bytes {
        self.usable().above(self.fixed).max(self.brim().above(self.fixed) / 2)
    }

    /// The least that the whole step is known to need.
    fn need(&self) -> Bytes {
        let at_logits = self.failure.holders.lasting() + self.activations + self.logits;
        self.wanted.max(self.fixed).max(at_logits)
    }

    fn shortage(&self) -> Bytes {
        self.need().above(self.room)
    }

    fn matters(&self, bytes: Bytes) -> bool {
        bytes > self.shortage() / 2 && bytes > (self.activations + self.logits) / 5
    }

    /// A limit of 1 is how programs ask for the floor.
    fn add_unit(&self) -> Option<String> {
        let Bytes(limit) = self.failure.limit.filter(|it| (2..Limit::SMALL).contains(&it.0))?;
        Some(format!("write \"{limit}GiB\" if you mean gigabytes; a bare number counts bytes"))
    }

    fn raise_limit(&self) -> Option<String> {
        let BudgetFailure { kind, floor, census, stage, limit, refusal, .. } = self.failure;
        let missing = census.optimizer.as_ref().map(|it| it.missing_state);
        let later = match missing.filter(|&it| it > Bytes::ZERO && *stage != Stage::Update) {
            Some(bytes) => format!("; {bytes} of optimizer state comes on top, in its first step"),
            None => String::new(),
        };
        let advice = format!("try Budget({kind}={}) or more{later}", floor.bytes.0);
        (refusal.is_none() && limit.is_some()).then_some(advice)
    }

    fn count_old_tensors(&self) -> Option<String> {
        let BudgetFailure { kind, offloaded, .. } = self.failure;
        (*kind == LimitKind::Extra && offloaded.total() > Bytes::ZERO).then(|| {
            "an extra limit leaves the weights on the device: use \"auto\" or a total".into()
        })
    }

    fn lower_limit(&self) -> Option<String> {
        let BudgetFailure { limit, holders, refusal, .. } = self.failure;
        let is_cause =
            *limit > Some(self.room) && holders.of_kind(HolderKind::Saved) > self.shortage();
        (refusal.is_some() && is_cause).then(|| {
            format!("the device has room for {}, less than the limit: use \"auto\"", self.room)
        })
    }

    fn free_the_device(&self) -> Vec<String> {
        let outside = self.failure.refusal.as_ref().map_or(Bytes::ZERO, |it| it.outside);
        let earlier = self.failure.holders.above(self.failure.offset).earlier;
        let is_enough = |bytes| bytes > self.shortage() && bytes > self.room / 10;
        let processes = is_enough(outside.above(LARGEST_CONTEXT)).then(|| {
            format!(
                "{outside} of the device is held outside PyTorch's allocator: stop the other \
                 processes on it, or use another device"
            )
        });
        let is_cause = is_enough(earlier) || (self.is_crowded() && earlier > self.room / 10);
        let tensors = is_cause.then(|| {
            format!(
                "{earlier} is in inputs and other tensors that are no part of the model: make the \
                 batch smaller, delete what is not needed, and keep loss.item() in place of outputs"
            )
        });
        processes.into_iter().chain(tensors).collect()
    }

    fn expand_segments(&self) -> Option<String> {
        let refusal = self.failure.refusal.as_ref().filter(|_| self.failure.census.may_expand)?;
        (refusal.requested > Some(refusal.free) && self.need() <= self.brim()).then(|| {
            format!(
                "there is room, but {} of it is in fragments: set \
                 PYTORCH_ALLOC_CONF=expandable_segments:True",
                refusal.fragmented
            )
        })
    }

    fn tile_products(&self) -> Option<String> {
        let BudgetFailure { inexact_floor, tiled_logits, refusal, kind, .. } = self.failure;
        let gain = match (inexact_floor, tiled_logits) {
            (Some(floor), _) => format!("would need about {kind}={:#}", floor.bytes),
            (None, Some(saving)) if refusal.is_some() && self.matters(*saving) => {
                format!("would save {saving}")
            }
            _ => return None,
        };
        Some(format!(
            "with Budget(..., exact=False) or lowtide run --inexact, wide products are made a few \
             rows at a time, and the step {gain}; results then agree only to rounding"
        ))
    }

    fn chunk_loss(&self) -> Option<String> {
        let untiled = self.failure.logits.as_ref().filter(|_| self.failure.tiled_logits.is_none());
        let Logits { rows, width, head, .. } = untiled?;
        let spare = self.spare().above(self.activations);
        let size = 1 << (spare.0 / 4 / (width * BYTES_PER_LOGIT).max(1)).clamp(32, 1024).ilog2();
        let head = head.as_ref().map_or(String::new(), |head| format!(" from {head}"));
        (self.matters(self.logits) && *rows > 2 * size).then(|| {
            format!(
                "the logits{head}, {rows} rows of {width}, take about {} with their gradients. \
                 Use a chunked loss, which never holds them all:\n      \
                 loss_of = lambda h, y: F.cross_entropy(head(h).float(), y, reduction=\"none\")\n      \
                 loss = lowtide.chunked(loss_of, size={size})(hidden_rows, labels).mean()",
                self.logits
            )
        })
    }

    /// Many attention layers whose results are all still in use have put them in a cache.
    fn drop_cache(&self) -> Option<String> {
        let is_cached =
            |it: &&Activation| it.kind == HolderKind::InUse && it.group.contains("Attention");
        let cached = || self.failure.holders.activations.iter().filter(is_cached);
        let bytes: Bytes = cached().map(|it| it.bytes).sum();
        let layers: BTreeSet<_> = cached().map(|it| &it.module).collect();
        (layers.len() > 2 && self.matters(bytes)).then(|| {
            format!(
                "{bytes} looks like a cache of keys and values, which training does not need: pass \
                 use_cache=False to a transformers model, as its own checkpointing does"
            )
        })
    }

    fn drop_outputs(&self) -> Option<String> {
        let BudgetFailure { holders, stage, .. } = self.failure;
        let logits = if *stage == Stage::Update { holders.logits } else { Bytes::ZERO };
        let held = holders.of_kind(HolderKind::InUse) + logits;
        let is_enough = held > self.shortage() && self.matters(held);
        (is_enough && *stage != Stage::Forward && held > holders.workspace * 2).then(|| {
            format!("up to {held} is held by your code: delete outputs and caches before backward")
        })
    }

    fn drop_roots(&self) -> Option<String> {
        let roots = self.failure.holders.of_kind(HolderKind::Root);
        self.matters(roots).then(|| {
            format!(
                "{roots} is kept because lowtide cannot recompute it: put torch.utils.checkpoint \
                 around the layers marked so"
            )
        })
    }

    fn shrink_batch(&self) -> String {
        let BudgetFailure { refusal, stage, logits, is_at_logits, .. } = self.failure;
        // A step that was cut short had not reached its peak.
        let activations = match stage {
            _ if refusal.is_none() || *is_at_logits => self.activations,
            Stage::Forward => self.activations * 2,
            _ => self.activations / 2 * 3,
        };
        let share = self.spare().share_of(activations + self.logits).min(0.9);
        let amount = match logits.as_ref().filter(|it| it.is_whole && self.matters(self.logits)) {
            _ if share < 0.01 => return "use a far smaller batch, or shorter inputs".into(),
            Some(Logits { rows, .. }) => {
                format!("{} tokens in place of {rows}", two_digits(*rows as f64 * share))
            }
            None => format!("{}% of this one", (100.0 * share) as u64),
        };
        format!("use a smaller batch with gradient accumulation, or shorter inputs: try {amount}")
    }

    fn store_frozen(&self) -> Option<String> {
        let saving = self.failure.census.fp8_saving.min(self.failure.holders.weights);
        (self.failure.offset == Bytes::ZERO && saving > self.shortage() && saving > self.room / 10)
            .then(|| {
                format!(
                    "lowtide.fp8.convert(model, store_frozen=True) frees {saving} by rounding the \
                 frozen weights to FP8"
                )
            })
    }

    /// For an update that has room for its state, but not for its temporaries.
    fn shrink_temporaries(&self) -> Option<String> {
        let Some(Optimizer { name, largest, may_fuse, may_loop, .. }) =
            &self.failure.census.optimizer
        else {
            return Some("after backward, work on one tensor at a time, and in place".into());
        };
        let may_loop = *may_loop && self.fixed + *largest * COPIES_IN_A_LOOP <= self.usable();
        let options = match (may_fuse, may_loop) {
            (true, true) => "fused=True, which needs none, or foreach=False, which needs few",
            (true, false) => "fused=True, which needs none",
            (false, true) => "foreach=False, which needs few",
            (false, false) => return None,
        };
        Some(format!(
            "the optimizer's state fits, but its temporaries do not: give {name} {options}"
        ))
    }

    /// For when the batch is not the trouble.
    fn shrink_model(&self) -> Vec<String> {
        let BudgetFailure { census, holders, .. } = self.failure;
        let (frozen, usable) = (holders.weights + holders.earlier, self.usable());
        let state = self.fixed.above(frozen + self.gradients);
        let mut found = Vec::new();
        if let Some(Optimizer { name, elements, largest, .. }) = &census.optimizer {
            let stateless = frozen + self.gradients + *largest * COPIES_IN_A_LOOP;
            let in_8_bits = Bytes(2 * elements);
            let mut choices = Vec::new();
            if in_8_bits < state / 4 * 3 && stateless + in_8_bits <= usable {
                choices.push(format!(
                    "an 8-bit Adam, as in bitsandbytes or torchao, keeps {in_8_bits}"
                ));
            }
            if state > self.gradients / 2 && stateless <= usable {
                choices.push("torch.optim.Adafactor keeps almost none".into());
            }
            found.extend((!choices.is_empty()).then(|| {
                format!(
                    "use an optimizer with less state than {name}'s {state}: {}",
                    choices.join("; ")
                )
            }));
        }
        // The weights that have left the device are not among the holders.
        if frozen < usable
            && self.failure.offloaded.total() == Bytes::ZERO
            && self.gradients > holders.weights / 10
            && self.gradients > self.room / 20
        {
            found.push(format!(
                "train LoRA adapters, or fewer layers: the weights themselves take only {}",
                holders.weights
            ));
        }
        found
    }
}

/// The sentence for a model that no batch is small enough for.
pub(crate) fn hopeless(failure: &BudgetFailure) -> Option<String> {
    let (case, holders) = (Case::new(failure), &failure.holders);
    // Other tensors may be the batch itself.
    let model = case.fixed.above(holders.earlier);
    let room = case.room;
    let is_hopeless = case.is_crowded() && (model > room || holders.earlier <= room / 10);
    (is_hopeless && failure.offset + failure.offloaded.total() == Bytes::ZERO).then(|| {
        format!(
            "no batch is small enough: weights, gradients and optimizer state alone need {model}, \
             of the {room} that the step can have"
        )
    })
}

/// Rounds down.
fn two_digits(count: f64) -> u64 {
    let count = (count as u64).max(1);
    let unit = 10_u64.pow(count.ilog10().saturating_sub(1));
    count / unit * unit
}
