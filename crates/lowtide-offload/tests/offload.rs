//! The window, the timeline and the choices, on made-up models.

use std::collections::HashSet;

use lowtide_offload::{Gaps, HostMemory, Name, Prefetcher, Role, Timeline, choose, runs_of};
use lowtide_units::{Bytes, Nanos};

const WEIGHT: Bytes = Bytes(100_000_000);

/// A forward and a backward through 64 weights. Returns the waits, as a share of the work.
fn iterate(prefetcher: &mut Prefetcher, work: Nanos) -> f64 {
    let mut timeline = Timeline::default();
    prefetcher.begin(Bytes::ZERO, Bytes::MAX);
    for block in (0..64).chain((0..64).rev()) {
        prefetcher.note_use((Name::Lasting(block), WEIGHT), &mut timeline, |_| true);
        timeline.run(work);
    }
    prefetcher.end(true);
    timeline.waits().share_of(timeline.work())
}

#[test]
fn transfers_hide_behind_longer_work_once_the_order_is_known() {
    // A weight takes 4 ms to fetch.
    let mut prefetcher = Prefetcher::default();
    assert!((0.79..0.81).contains(&iterate(&mut prefetcher, Nanos(5_000_000))));
    assert!(iterate(&mut prefetcher, Nanos(5_000_000)) < 0.01);
    assert!((0.9..1.0).contains(&iterate(&mut prefetcher, Nanos(2_000_000))));
}

#[test]
fn in_any_order_each_use_has_its_copy_and_the_window_holds() {
    let mut random = fastrand::Rng::with_seed(0);
    let size = |block: u64| Bytes(1 + block * block);
    let (mut prefetcher, mut timeline) = (Prefetcher::default(), Timeline::default());
    let mut uses = Vec::from_iter((0..200).map(|_| random.u64(..40)));
    for _ in 0..50 {
        (0..10).for_each(|_| uses[random.usize(..200)] = random.u64(..40));
        prefetcher.begin(Bytes::ZERO, Bytes(random.u64(..3000)));
        let mut copies = HashSet::new();
        for &block in &uses {
            let name = Name::Lasting(block);
            let transfers = prefetcher.note_use((name, size(block)), &mut timeline, |_| true);
            assert!(transfers.dropped.iter().all(|it| copies.remove(it)));
            assert!(transfers.started.iter().all(|&it| copies.insert(it)));
            assert!(copies.contains(&name));
            let held = (0..40).filter(|&it| copies.contains(&Name::Lasting(it))).map(size);
            let inside: Bytes = held.filter(|&it| it <= prefetcher.window()).sum();
            assert_eq!(inside + prefetcher.unused(), prefetcher.window());
        }
        assert_eq!(HashSet::from_iter(prefetcher.end(true)), copies);
    }
}

#[test]
fn state_leaves_first_and_weights_leave_evenly() {
    let mut tensors = vec![(Role::Weight, Bytes(10)); 100];
    tensors.extend([
        (Role::Weight, Bytes(500)),
        (Role::Gradient, Bytes(5)),
        (Role::State, Bytes(5)),
    ]);
    assert_eq!(choose(&tensors, Bytes(6)), [102, 101]);
    let chosen = choose(&tensors, Bytes(510));
    for first in (0..100).step_by(10) {
        let count = chosen.iter().filter(|it| (first..first + 10).contains(*it)).count();
        assert!((4..=6).contains(&count), "{chosen:?}");
    }
    assert_eq!(choose(&tensors, Bytes::MAX).last(), Some(&100));
}

#[test]
fn runs_cover_a_list_in_order() {
    assert_eq!(runs_of(&[4, 4, 30, 2, 8, 1].map(Bytes), Bytes(10)), [0..2, 2..3, 3..5, 5..6]);
}

#[test]
fn gaps_never_give_a_byte_twice_and_merge_again() {
    let (mut random, mut gaps) = (fastrand::Rng::with_seed(0), Gaps::default());
    let mut taken = Vec::<std::ops::Range<u64>>::new();
    gaps.give(0..1000);
    for _ in 0..5000 {
        let len = random.u64(1..80);
        match gaps.take(len) {
            Some(start) => {
                assert!(taken.iter().all(|it| it.end <= start || start + len <= it.start));
                taken.push(start..start + len);
            }
            None => gaps.give(taken.swap_remove(random.usize(..taken.len()))),
        }
    }
    taken.into_iter().for_each(|it| gaps.give(it));
    assert_eq!((gaps.take(1000), gaps.total()), (Some(0), 0));
}

#[test]
fn ranks_share_what_the_machine_can_spare() {
    let gib = |count: u64| Bytes(count << 30);
    let host = HostMemory { total: gib(20), available: gib(18), ranks: 1 };
    assert_eq!(host.spare(gib(0)), gib(14));
    assert_eq!(HostMemory { ranks: 4, ..host }.spare(gib(1)), gib(3));
    assert_eq!(HostMemory { available: gib(3), ..host }.spare(gib(0)), gib(0));
}

#[test]
fn the_moves_that_save_the_most_for_each_byte_fill_the_link() {
    let moves =
        [(40, 40), (10, 50), (30, 90), (10, 5)].map(|(size, time)| (Bytes(size), Nanos(time)));
    assert_eq!(lowtide_offload::best_moves(&moves, Bytes(55)), [1, 2, 3]);
}
