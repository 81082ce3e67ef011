//! Each way in which a file's contents can be wrong.

const WANTED: &str = "help: give a file from profile.save(...), from \
                      torch.cuda.memory._dump_snapshot(...) or from torch.profiler";
const SHORTER: &str = "help: record fewer steps, or pass a lower max_entries to \
                       torch.cuda.memory._record_memory_history";

/// Why a file's contents gave no timeline. The text continues "cannot read FILE: ".
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Malformed {
    /// No bytes, or only white space.
    #[error("it is empty\nhelp: the program that wrote it may have died first; record it again")]
    Empty,
    /// It ends too soon.
    #[error(
        "it is cut short\nhelp: its writing or copying was interrupted; copy or record it again"
    )]
    Cut,
    /// Something else altogether, described so as to follow "it is".
    #[error("it is {0}, not a memory recording\n{WANTED}")]
    Foreign(String),
    /// With zstd, xz or bzip2, or twice.
    #[error("it is compressed, and only one layer of gzip is read\nhelp: unpack it first")]
    Compressed,
    /// An export of `torch.profiler` that tells nothing of memory.
    #[error(
        "it holds no memory events\nhelp: pass profile_memory=True to torch.profiler.profile, and \
         give export_memory_timeline the device that you train on"
    )]
    NoMemoryEvents,
    /// A pickle that would import or call something.
    #[error(
        "it is a pickle of Python objects (such as model weights), not a memory recording; none of \
         its code was run\n{WANTED}"
    )]
    Code,
    /// Ours, from the future.
    #[error("it has format version {0}, and this lowtide reads version 1\nhelp: upgrade lowtide")]
    Version(u64),
    /// The right kind of file, with the fault described.
    #[error("it is damaged: {0}\nhelp: copy or record it again")]
    Damaged(String),
    /// Beyond the limit on bytes.
    #[error("it is too large: the limit is 2 GiB\n{SHORTER}")]
    TooLarge,
    /// Beyond the limit on events.
    #[error("it is too long: the limit is 20 million events\n{SHORTER}")]
    TooLong,
    /// Beyond the limit on nesting.
    #[error("its values are nested too deeply: the limit is 32 levels\n{WANTED}")]
    TooDeep,
    /// A pickle whose values would take far more memory than a snapshot's do.
    #[error(
        "it holds too many values: the limit is 3 times the file's size, plus 32 MiB\n{WANTED}"
    )]
    TooDense,
}

impl Malformed {
    pub(crate) fn other_json() -> Malformed {
        Malformed::Foreign("some other JSON or text".into())
    }
}
