//! Tells the program's calls of `empty_cache`, which have no event, from the allocator's own
//! releases. A replay must repeat the first kind and decide the second for itself.

use super::history::Draft;
use super::stacks::SiteFacts;
use crate::cuda::SMALL_REQUEST;
use crate::roles::Role;
use crate::trace::{Action, Event, SegmentId};

/// Puts an `EmptyCache` before each run of releases that the program asked for.
pub(super) fn mark_emptied_caches(draft: &mut Draft, sites: &[SiteFacts]) {
    let trace = &draft.trace;
    let released = |event: &Event| match event.action {
        Action::Release(id) => Some(id),
        _ => None,
    };
    if !trace.events.iter().any(|event| released(event).is_some()) {
        return;
    }
    let mut events = Vec::with_capacity(trace.events.len());
    // Sizes are not checked yet, so nothing here may overflow.
    let (mut reserved, mut levels) = (0u64, Vec::new());
    let runs = || trace.events.chunk_by(|a, b| released(a).and(released(b)).is_some());
    for run in runs() {
        levels.push(reserved);
        for event in run {
            match event.action {
                Action::Reserve(id) => reserved = reserved.saturating_add(trace[id].size),
                Action::Release(id) => reserved = reserved.saturating_sub(trace[id].size),
                _ => {}
            }
        }
    }
    let known_room = trace.capacity.or(levels.iter().copied().max()).unwrap_or(0).max(reserved);
    let mut end = 0;
    for (run, before) in runs().zip(levels) {
        end += run.len();
        let ids: Vec<_> = run.iter().filter_map(released).collect();
        // A private pool's segments go when its owner does.
        if ids.iter().any(|&id| trace[id].lane.pool == 0)
            && !is_forced(
                draft,
                sites,
                &ids,
                &trace.events[end..],
                known_room.saturating_sub(before),
            )
        {
            events.push(Event { action: Action::EmptyCache, ..run[0] });
        }
        events.extend_from_slice(run);
    }
    draft.trace.events = events;
}

/// Whether the request that follows a run of releases caused it. `room` is known to have been free.
fn is_forced(
    draft: &Draft,
    sites: &[SiteFacts],
    run: &[SegmentId],
    after: &[Event],
    room: u64,
) -> bool {
    let trace = &draft.trace;
    let mut after = after.iter().map(|event| event.action).peekable();
    let grew = matches!(after.peek(), Some(Action::Reserve(_)));
    let request = match after.take(8).find(|action| !matches!(action, Action::Reserve(_))) {
        Some(Action::Alloc(id)) if grew => id,
        Some(Action::Refuse(id)) => id,
        _ => return false,
    };
    let asker = draft.facts[request.0 as usize].site;
    let site = |id: &SegmentId| draft.segment_sites[id.0 as usize];
    let role = |id: &SegmentId| sites[site(id).0 as usize].role;
    if run.iter().any(|id| role(id) == Role::EmptyCache) {
        return false;
    }
    // A forced release carries the stack of the request.
    if sites[asker.0 as usize].role != Role::Silent {
        return run.iter().all(|id| site(id) == asker);
    }
    let (block, settings) = (&trace[request], &draft.settings);
    let size = settings.round(block.requested);
    let would_have_served = |&id: &SegmentId| {
        let same_pool = trace[id].lane == block.lane && trace[id].small == (size <= SMALL_REQUEST);
        same_pool && trace[id].size >= size && settings.may_take(size, trace[id].size)
    };
    let short = settings.segment_size(size) > room || settings.gc_threshold.is_some();
    short && !run.iter().any(would_have_served)
}
