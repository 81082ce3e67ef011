//! What `lowtide fits` prints.

use lowtide_text::{Bytes, table};
use lowtide_timeline::mps::Bounds;
use lowtide_timeline::{
    Action, DeviceKind, Failure, Labels, Trace, Verdict, advise, fatal_shortage,
};

use crate::Named;
use crate::words::{self, HOW_TO_RECORD, paragraph, plain};

const CONTEXT: &str = "The capacity is what PyTorch's allocator may use. The CUDA context, libraries \
    and other processes take their share of a card first, commonly several hundred MiB. \
    torch.cuda.mem_get_info() tells what is left.";
const FROM_CPU: &str = "This trace was recorded on the CPU and replayed under CUDA's allocator. A \
    GPU's kernels need other workspaces, which lowtide.estimate accounts for.";
const RAN_OUT: &str = "The recording itself ran out of memory, so it lacks what would have come \
    next. The real need may be higher.";
const REPACKED: &str = "Recording began with memory in use. Those blocks were packed closely for \
    this replay, so a real run may need more.";
const UNVERIFIED: &str = "These bounds are unverified: they follow PyTorch's source for MPS, and \
    were never checked on a Mac. They leave out what Metal and MPSGraph allocate for themselves. \
    The capacity to give is the high watermark or the free memory, whichever is lower.";

/// The answer, its figures, the request that fails and what to try.
pub fn verdict_text(file: Named, trace: &Trace, verdict: &Verdict) -> String {
    let subject = format!("{} ({})", plain(file.name), trace.device);
    let mut parts = match verdict.bounds {
        Some(bounds) => mps(&subject, trace, verdict.capacity, bounds),
        None => cuda(&subject, trace, &file.timeline.labels, verdict),
    };
    let own = file.timeline.notes.iter().map(|note| paragraph("note: ", note));
    let notes: Vec<_> =
        own.chain(caveats(trace, verdict).map(|note| paragraph("note: ", note))).collect();
    parts.push(notes.join("\n"));
    parts.join("\n\n")
}

/// Why a file with nothing to replay gets no answer.
pub fn no_history_text(file: Named, trace: Option<&Trace>) -> String {
    let held = trace.map_or_else(String::new, |trace| {
        let peaks = trace.peaks();
        let (active, reserved) = (Bytes(peaks.active), Bytes(peaks.reserved));
        format!(", only one moment of {}: {active} active, {reserved} reserved", trace.device)
    });
    let help = paragraph("help: ", HOW_TO_RECORD);
    format!("{} has no trace of allocations to replay{held}\n{help}", plain(file.name))
}

/// Why a trace that lacks the older tensors gets no yes.
pub fn partial_text(file: Named, verdict: &Verdict) -> String {
    format!(
        "cannot tell whether {} fits: what it records needs {}, but on the CPU torch.profiler leaves \
         out tensors that were made before it started, such as the weights\nhelp: record the steps \
         under lowtide.profile()",
        plain(file.name),
        Bytes(verdict.smallest_capacity)
    )
}

fn figure(name: &str, bytes: u64) -> Vec<String> {
    vec![name.into(), Bytes(bytes).to_string(), format!("{bytes} bytes")]
}

fn mps(subject: &str, trace: &Trace, capacity: u64, bounds: Bounds) -> Vec<String> {
    let size = Bytes(capacity);
    let answer = match capacity {
        _ if capacity >= bounds.upper => format!("Yes: {subject} should fit in {size}."),
        _ if capacity >= bounds.lower => format!("Uncertain: {subject} may not fit in {size}."),
        _ => format!("No: {subject} does not fit in {size}."),
    };
    let rows = [
        figure("needs at least", bounds.lower),
        figure("needs at most", bounds.upper),
        figure("reserved as recorded", trace.peaks().reserved),
    ];
    vec![answer, table(rows, &[1, 2])]
}

fn cuda(subject: &str, trace: &Trace, labels: &Labels, verdict: &Verdict) -> Vec<String> {
    let (answer, verb) = if verdict.fits { ("Yes", "fits") } else { ("No", "does not fit") };
    let settings = match verdict.settings.to_string() {
        text if text.is_empty() => "the default allocator settings".into(),
        text => text,
    };
    let mut reserved = figure("peak reserved", verdict.peaks.reserved);
    reserved.extend(
        (verdict.peaks.reserved > verdict.capacity).then(|| "at the smallest capacity".into()),
    );
    let rows = [
        figure("peak active", verdict.peaks.active),
        reserved,
        figure("smallest capacity", verdict.smallest_capacity),
    ];
    let mut parts = vec![
        format!("{answer}: {subject} {verb} in {}, with {settings}.", Bytes(verdict.capacity)),
        table(rows, &[1, 2]),
    ];
    match verdict.failure {
        Some(failure) => {
            parts.push(paragraph("", &failing_request(trace, labels, verdict, failure)));
            let help: Vec<_> =
                help(trace, verdict).iter().map(|it| paragraph("help: ", it)).collect();
            parts.push(help.join("\n"));
        }
        None if verdict.retries > 0 => parts.push(format!(
            "The allocator has to release its cache to make room {}, which stalls the GPU.",
            if verdict.retries == 1 { "once".into() } else { format!("{} times", verdict.retries) }
        )),
        None => {}
    }
    parts
}

fn failing_request(trace: &Trace, labels: &Labels, verdict: &Verdict, failure: Failure) -> String {
    let refusal = failure.refusal;
    let (active, reserved) = (Bytes(refusal.active), Bytes(refusal.reserved));
    let request = failure.event.and_then(|event| match trace.events[event].action {
        Action::Alloc(id) | Action::Refuse(id) => Some((event, &trace[id])),
        _ => None,
    });
    let Some((event, block)) = request else {
        return format!(
            "It fails at the start: {active} were in use when recording began, and they keep \
             {reserved} of segments from being released."
        );
    };
    let when = match event.checked_sub(trace.opening) {
        Some(index) => format!("event {} of {}", index + 1, trace.events.len() - trace.opening),
        None => "made before recording began".into(),
    };
    let left = verdict.settings.usable(verdict.capacity).saturating_sub(refusal.reserved);
    format!(
        "The allocation that fails is {}{}{} ({when}). By then {active} are active and {reserved} \
         cannot be released. The largest free block that it could use is {}, so it needs {} more \
         from the driver, and {} are left.",
        Bytes(refusal.requested),
        words::place(block, labels),
        words::during(trace, labels, event),
        Bytes(refusal.largest_free),
        Bytes(refusal.wanted),
        Bytes(left),
    )
}

fn help(trace: &Trace, verdict: &Verdict) -> Vec<String> {
    let advice = advise(trace, verdict);
    let mut help = Vec::new();
    help.extend(advice.settings.as_ref().map(|settings| match settings.to_string() {
        text if text.is_empty() => "It fits with the default settings.".into(),
        text => format!("It fits with PYTORCH_CUDA_ALLOC_CONF={text}"),
    }));
    if advice.fits_if_packed {
        help.push(
            "It fits if the blocks that were live when recording began lie close together, as they \
             may on a smaller card. Record from the program's start to be sure."
                .into(),
        );
    }
    if verdict.smallest_capacity < verdict.capacity {
        help.push(
            "A smaller capacity happens to work, since the cache is released at other moments. \
             Leave a margin rather than rely on that."
                .into(),
        );
    }
    if advice.settings.is_none() {
        let reason = if advice.tensors_exceed {
            "No setting is enough, since the tensors alone need more."
        } else {
            "None of the usual settings makes it fit."
        };
        help.push(format!("{reason} Run the step under lowtide.Budget, or use a smaller batch."));
    }
    help
}

fn caveats(trace: &Trace, verdict: &Verdict) -> impl Iterator<Item = &'static str> {
    let mps = verdict.bounds.is_some();
    let had_layout = trace.opening > 0 && !trace.segments.is_empty();
    let caveats = [
        (fatal_shortage(trace).is_some(), RAN_OUT),
        (had_layout && !mps && !verdict.keeps_layout, REPACKED),
        (
            !trace.has_history(),
            "There is no trace of allocations: the real need may be far higher.",
        ),
        (!trace.has_history(), HOW_TO_RECORD),
        (trace.device.kind == DeviceKind::Cpu, FROM_CPU),
        (true, if mps { UNVERIFIED } else { CONTEXT }),
    ];
    caveats.into_iter().filter_map(|(applies, text)| applies.then_some(text))
}
