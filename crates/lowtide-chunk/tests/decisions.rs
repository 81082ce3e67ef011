//! What is split, what is joined, and how large automatic chunks are.

use lowtide_chunk::{
    Batch, BatchError, Content, Cut, JoinError, Joint, Leaf, Ranks, Sizer, probe_rows,
};

fn leaf(path: &str, position: Option<usize>, content: Content) -> Leaf {
    Leaf { path: path.split('.').map(Into::into).collect(), position, content }
}

fn tensor(path: &str, shape: &[u64]) -> Leaf {
    leaf(path, None, Content::Tensor(shape.into()))
}

#[test]
fn scalars_lists_and_broadcast_rows_pass_whole() {
    let texts = leaf("texts", None, Content::Items(9));
    let leaves = [tensor("position", &[1, 4]), tensor("x", &[9, 4]), tensor("heat", &[]), texts];
    let batch = Batch::find(&leaves, None).unwrap();
    assert_eq!((batch.rows, batch.is_split), (9, vec![false, true, false, false]));
    assert_eq!(Batch::find(&leaves[..1], None).unwrap().rows, 1);
}

#[test]
fn selectors_go_by_position_path_or_key() {
    let ids = leaf("batch.ids", Some(0), Content::Tensor(vec![9, 4]));
    let leaves = [ids, tensor("mask", &[4, 4])];
    assert!(matches!(Batch::find(&leaves, None), Err(BatchError::Mismatch { .. })));
    for selector in ["0", "batch", "batch.ids", "ids"] {
        let batch = Batch::find(&leaves, Some(&[selector.into()])).unwrap();
        assert_eq!(batch.is_split, [true, false], "{selector}");
    }
    assert!(matches!(Batch::find(&leaves, Some(&["1".into()])), Err(BatchError::Unknown { .. })));
}

#[test]
fn the_signature_ignores_the_batch_size_only() {
    let signature = |shape| Batch::find(&[tensor("x", shape)], None).unwrap().row_signature;
    assert_eq!(signature(&[9, 4]), signature(&[5, 4]));
    assert_ne!(signature(&[9, 4]), signature(&[9, 5]));
}

#[test]
fn outputs_must_agree_in_all_but_rows() {
    let first = [tensor("output.z", &[4, 3]), leaf("output.tag", None, Content::Other)];
    let check =
        |later: &[Leaf], is_same| Joint::new(first.to_vec(), 4, &[]).add(later, 2, |_| is_same);
    let later = [tensor("output.z", &[2, 3]), first[1].clone()];
    assert_eq!(check(&later, true), Ok(()));
    assert_eq!(check(&later, false), Err(JoinError::Varies("output.tag".into())));
    assert_eq!(check(&later[..1], true), Err(JoinError::Varies("output.tag".into())));
    let with = |shape| check(&[tensor("output.z", shape), first[1].clone()], true);
    assert!(matches!(with(&[]), Err(JoinError::NoBatch { .. })));
    assert!(matches!(with(&[2, 5]), Err(JoinError::Ragged { .. })));
    assert_eq!(with(&[4, 3]), Ok(()));
}

#[test]
fn ranks_of_unknown_counts_compare_until_one_ends() {
    let mut ranks = [Ranks::default(), Ranks::default()];
    for (left, agree) in [([None, None], true), ([None, Some(1)], false)] {
        let [ours, theirs] = [0, 1].map(|rank| {
            ranks[rank].begin_chunk(left[rank], rank == 1);
            ranks[rank].ask().unwrap()
        });
        for rank in &mut ranks {
            rank.hear(std::array::from_fn(|index| ours[index].max(theirs[index])));
            assert_eq!((rank.check().is_ok(), rank.any_probes), (agree, true));
        }
    }
}

/// The sizes of one call, in which each row saves 1,000 bytes and leaves 10 of output.
fn sizes(sizer: &mut Sizer, rows: u64, room: u64) -> Vec<u64> {
    let mut cut = Cut { row_signature: 0, remaining: rows, room: Some(room) };
    let mut sizes = Vec::new();
    while cut.remaining > 0 {
        let size = sizer.next(cut);
        sizer.learn(cut, size, 1000 * size, || 20_000);
        cut =
            Cut { remaining: cut.remaining - size, room: cut.room.map(|it| it - 10 * size), ..cut };
        sizes.push(size);
    }
    sizes
}

#[test]
fn automatic_chunks_fill_the_room_after_one_probe_and_then_stay() {
    let mut sizer = Sizer::default();
    assert_eq!(sizes(&mut sizer, 300, 140_000), [2, 75, 75, 74, 74]);
    assert_eq!(sizes(&mut sizer, 300, 140_000), [75; 4]);
    assert_eq!(sizes(&mut sizer, 300, 139_000), [75; 4]);
    assert_eq!(sizes(&mut sizer, 300, 900_000), [300]);
    assert_eq!(sizes(&mut sizer, 7, 1000), [2, 2, 3]);
}

#[test]
fn the_probe_keeps_the_order_of_rows_and_meets_the_longest_only_once() {
    for rows in 2..20 {
        assert!(
            probe_rows(rows, &[]).iter().all(|run| run.is_sorted() && run[run.len() - 1] < rows)
        );
        for longest in (0..rows).filter(|_| rows > 3) {
            let lengths = (0..rows).map(|row| i64::from(row == longest)).collect();
            let runs = probe_rows(rows, &[vec![7; rows], lengths]);
            assert!(runs.iter().all(|run| run.is_sorted()));
            assert_eq!(runs.map(|run| run.contains(&longest)), [false, false, true, false]);
        }
    }
}
