//! The two snapshots were dumped on the mock GPU, from a recording that began mid-run.

use lowtide_timeline::{Malformed, Peaks, from_bytes};

const PLAIN: &[u8] = include_bytes!("../data/mock-gpu.pickle");
const EXPANDABLE: &[u8] = include_bytes!("../data/mock-gpu-expandable.pickle");

fn error(body: &[&[u8]]) -> Malformed {
    from_bytes(&[b"\x80\x04", &body.concat()[..]].concat()).unwrap_err()
}

#[test]
fn snapshots_give_the_allocators_own_peaks() {
    for (bytes, active, reserved) in
        [(PLAIN, 92277248, 125829120), (EXPANDABLE, 91982336, 127926272)]
    {
        let trace = from_bytes(bytes).unwrap().traces.remove(0);
        assert_eq!((trace.peaks(), trace.capacity), (Peaks { active, reserved }, Some(256 << 20)));
    }
}

#[test]
fn every_prefix_is_cut() {
    for length in 1..PLAIN.len() {
        assert_eq!(from_bytes(&PLAIN[..length]), Err(Malformed::Cut), "{length}");
    }
}

#[test]
fn a_declared_length_is_not_believed() {
    assert_eq!(error(&[b"\x8d", &[0xff; 8], b"short."]), Malformed::Cut);
    assert!(matches!(error(&[b"Nr\xff\xff\xff\x7f."]), Malformed::Damaged(_)));
}

#[test]
fn opcodes_that_run_code_are_refused() {
    for code in b"c\x93Rbio\x81\x92\x82\x83\x84PQ" {
        assert_eq!(error(&[b"NN", &[*code], b"."]), Malformed::Code);
    }
}

#[test]
fn nesting_is_limited_however_it_is_built() {
    assert_eq!(error(&[&[b'('; 1000]]), Malformed::TooDeep);
    assert_eq!(error(&[&[b']'; 1000], &[b'a'; 999], b"."]), Malformed::TooDeep);
    assert_eq!(error(&[b"N", &[0x85; 1000], b"."]), Malformed::TooDeep);
}

#[test]
fn values_cannot_outgrow_the_file() {
    assert_eq!(error(&[&vec![b']'; 8 << 20], b"."]), Malformed::TooDense);
}

#[test]
fn a_misused_stack_is_damage() {
    let bodies: [&[u8]; 8] =
        [b".", b"a.", b"NNa.", b"]e.", b"}(Nu.", b"h\x00.", b"\x94.", b"]N(au."];
    for body in bodies {
        assert!(matches!(error(&[body]), Malformed::Damaged(_)), "{body:?}");
    }
}
