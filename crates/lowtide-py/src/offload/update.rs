//! Sets an optimizer's step up to stay inside its budget's limit.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use lowtide_budget::failures::Shortage;
use lowtide_budget::offloading::UpdateSizes;
use lowtide_budget::{Error, Session, blocks};
use lowtide_hooks::Spill;
use lowtide_text::Note;
use lowtide_units::Bytes;
use pyo3::prelude::*;

use super::outlet::Outlet;
use crate::backend::Torch;
use crate::budget::BudgetState;
use crate::errors::SessionResult;

/// An optimizer is about to step with `now` bytes in use, in the open block if it `is_in_block`.
/// Raises, before it has touched anything, if its state can fit nowhere. Returns the most bytes of
/// weights that one of its lists may have. [`end_update`] follows.
pub fn begin_update(
    session: &mut Session<Torch>,
    state: &mut BudgetState,
    (now, sizes): (Bytes, UpdateSizes),
    is_in_block: bool,
) -> SessionResult<Option<Bytes>> {
    let mover = session.backend().mover.as_deref().or(state.mover.as_deref());
    let outlet: Arc<Outlet> = state.outlet.clone();
    let tier = mover.and_then(|it| it.tier.clone()).filter(|_| !outlet.is_sharded.load(Relaxed));
    let is_elective = mover.is_some_and(|it| outlet.is_elective(it.device.is_cuda));
    let terms = state.terms.clone();
    let Some(budget) = state.idle_budget().or(blocks::budget(session)) else { return Ok(None) };
    let update = budget.plan_update((now, sizes), is_in_block, is_elective);
    let reserve = |bytes| tier.as_ref().map(|tier| lowtide_hooks::reserve_in(tier, bytes));
    let mut amounts = [update.spilled, update.over_limit.max(update.over_device)]
        .into_iter()
        .filter(|&it| it > Bytes::ZERO);
    let mut obstacle = None;
    let reserved = amounts.find(|&bytes| {
        reserve(bytes).is_some_and(|done| done.map_err(|it| obstacle = Some(it)).is_ok())
    });
    let reserved = reserved.unwrap_or_default();
    let staying = sizes.new_state.above(reserved);
    let notes = Vec::from_iter(obstacle.map(Note::NotOffloaded));
    // A block judges its own limit, once it has made what room it can. Without a tier, the device's
    // own error says more.
    let is_over_device = tier.is_some() && reserved < update.over_device;
    if let Some(terms) =
        terms.filter(|_| is_over_device || (!is_in_block && reserved < update.over_limit))
    {
        let need = staying + if is_over_device { sizes.temporaries } else { Bytes::ZERO };
        let shortage = Shortage::before_update(terms, (now, now + need), notes);
        return Err(Error::Budget(Box::new(shortage)));
    }
    if is_in_block {
        notes.into_iter().for_each(|note| session.note(note));
        blocks::before_update(session, staying)?;
    }
    Outlet::set_own(tier.is_some().then_some(outlet));
    lowtide_hooks::set_spill(
        tier.zip(update.spill_level).map(|(tier, level)| Spill { tier, level }),
    );
    Ok(Some(update.list_bytes))
}

/// This thread's requests are the device's to serve again.
#[pyfunction]
pub fn end_update() {
    Outlet::set_own(None);
    lowtide_hooks::set_spill(None);
}

/// The start and the end of each run of at most `most` bytes.
#[pyfunction]
pub fn runs_of(sizes: Vec<u64>, most: u64) -> Vec<(usize, usize)> {
    let sizes = Vec::from_iter(sizes.into_iter().map(Bytes));
    lowtide_offload::runs_of(&sizes, Bytes(most)).into_iter().map(|it| (it.start, it.end)).collect()
}
