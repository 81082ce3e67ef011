use lowtide_timeline::{By, Timeline, from_bytes, usage};

fn at_peak(timeline: &Timeline, by: By) -> String {
    let groups = usage(&timeline.traces[0], &timeline.labels, by).into_iter();
    let groups = groups.filter(|it| it.at_peak > 0).map(|it| format!("{}={}", it.name, it.at_peak));
    groups.collect::<Vec<_>>().join(" ")
}

#[test]
fn a_block_is_labelled_by_the_spans_of_its_own_thread() {
    let timeline = from_bytes(include_bytes!("../data/profiler-trace.json")).unwrap();
    assert_eq!(at_peak(&timeline, By::Kind), "activations=4096 other=1024 gradients=512");
    assert_eq!(at_peak(&timeline, By::Module), "Linear_0=4096 =1536");
    assert_eq!(at_peak(&timeline, By::Line), "train.py:4 (step)=4096 =1024 MmBackward0=512");
}

#[test]
fn a_stray_byte_in_a_name_does_not_lose_the_trace() {
    let text = include_str!("../data/profiler-trace.json").replace("Linear_0", "Linear_~");
    let bytes: Vec<_> = text.bytes().map(|byte| if byte == b'~' { 0xe9 } else { byte }).collect();
    assert_eq!(at_peak(&from_bytes(&bytes).unwrap(), By::Module), "Linear_\u{fffd}=4096 =1536");
}

#[test]
fn a_tensor_that_changes_its_category_counts_once() {
    let rows = "[[-1,1,100,0],[5000,2,1024,4],[6000,3,-1024,4],[6000,3,1024,5],[7000,2,512,4],\
                [8000,4,-1024,7],[9000,2,512,1]]";
    let timeline = from_bytes(rows.as_bytes()).unwrap();
    assert_eq!(at_peak(&timeline, By::Kind), "gradients=1024 activations=512 weights=100");
    assert_eq!(timeline.traces[0].levels().last().unwrap().active, 1124);
    assert_eq!(timeline.traces[0].device.to_string(), "cuda:0");
}
