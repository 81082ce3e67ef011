//! What an allocator did, in order. Sizes are bytes.

use std::fmt;
use std::ops::{Index, IndexMut};

use crate::labels::{NameId, StackId};

/// Which allocator a device has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum DeviceKind {
    /// Host memory.
    #[default]
    Cpu,
    /// The CUDA caching allocator.
    Cuda,
    /// Apple's Metal heaps.
    Mps,
}

/// Shown as PyTorch shows it: `cpu`, `cuda:0`, `mps`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Device {
    /// Its allocator.
    pub kind: DeviceKind,
    /// Its number among devices of that kind.
    pub index: u32,
}

impl Device {
    /// Reads `cpu`, `cuda`, `cuda:1` or `mps`.
    pub fn parse(text: &str) -> Option<Device> {
        let (kind, index) = text.split_once(':').unwrap_or((text, "0"));
        let kind = match kind {
            "cpu" => DeviceKind::Cpu,
            "cuda" => DeviceKind::Cuda,
            "mps" => DeviceKind::Mps,
            _ => return None,
        };
        Some(Device { kind, index: index.parse().ok()? })
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.kind {
            DeviceKind::Cpu => f.write_str("cpu"),
            DeviceKind::Cuda => write!(f, "cuda:{}", self.index),
            DeviceKind::Mps => f.write_str("mps"),
        }
    }
}

/// What a block holds. Cached memory is no kind: it is reserved less active.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Kind {
    /// Parameters and buffers.
    Weights,
    /// Parameters' gradients.
    Gradients,
    /// Optimizer state.
    Optimizer,
    /// Made in forward and kept for backward.
    Activations,
    /// Temporaries and workspaces.
    Scratch,
    /// Anything else, or unknown.
    #[default]
    Other,
}

impl Kind {
    /// In the order in which charts stack them.
    pub const ALL: [Kind; 6] = [
        Kind::Weights,
        Kind::Gradients,
        Kind::Optimizer,
        Kind::Activations,
        Kind::Scratch,
        Kind::Other,
    ];

    /// The word for it, in files and in views.
    pub fn name(self) -> &'static str {
        ["weights", "gradients", "optimizer", "activations", "scratch", "other"][self as usize]
    }
}

/// A stream and a private pool. Cached memory is never lent from one lane to another.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Lane {
    /// 0 is the default stream; the rest are numbered as they appear.
    pub stream: u32,
    /// 0 is the default pool; the rest are numbered as they appear.
    pub pool: u32,
}

/// One allocation, from its request to its free.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Block {
    /// What was asked for.
    pub requested: u64,
    /// What was given, and counts as active. At least `requested`.
    pub size: u64,
    /// Where it lies. Give it only if the trace has segments.
    pub address: Option<u64>,
    /// Where it was asked for.
    pub lane: Lane,
    /// What it holds.
    pub kind: Kind,
    /// The path of the module that was running or that owns it, as in `layers.0.mlp`.
    pub module: NameId,
    /// The op that made it.
    pub op: NameId,
    /// The tensor in it, as in `fc.weight float32[64, 32]`.
    pub tensor: NameId,
    /// The code that made it.
    pub stack: StackId,
}

impl Block {
    /// A block of exactly `bytes`, of which nothing else is known.
    pub fn of(bytes: u64) -> Block {
        Block { requested: bytes, size: bytes, ..Block::default() }
    }
}

/// An address range taken from the driver or returned to it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Segment {
    /// Its first byte.
    pub address: u64,
    /// Its length.
    pub size: u64,
    /// Who may use it.
    pub lane: Lane,
    /// Whether it serves requests of up to 1 MiB.
    pub small: bool,
    /// Whether it is a run of pages in an expandable segment.
    pub expandable: bool,
}

impl Segment {
    pub(crate) fn end(&self) -> u64 {
        self.address + self.size
    }
}

/// An index into [`Trace::blocks`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct BlockId(pub u32);

/// An index into [`Trace::segments`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SegmentId(pub u32);

/// One thing that happened.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// The block becomes active. Each block is allocated or refused at most once.
    Alloc(BlockId),
    /// The block stops being active, but another stream still uses it. A `Free` follows.
    Defer(BlockId),
    /// The block can be used again.
    Free(BlockId),
    /// Out of memory: the block never lives.
    Refuse(BlockId),
    /// Reserved memory grows by this range.
    Reserve(SegmentId),
    /// Reserved memory shrinks by this range.
    Release(SegmentId),
    /// Reserved memory reads this much. For traces without segments (CPU, MPS).
    Reserved(u64),
    /// The program emptied the cache. The releases follow.
    EmptyCache,
    /// A phase such as `forward` begins, and lasts until the next. The empty name is no phase.
    Phase(NameId),
}

/// An action and its time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Event {
    /// Microseconds since recording began, or 0 throughout if there was no clock.
    pub time_us: u64,
    /// What happened.
    pub action: Action,
}

/// The highest levels reached.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Peaks {
    /// Whole blocks in use, as `max_memory_allocated` counts them.
    pub active: u64,
    /// What the allocator held. Never below `active`.
    pub reserved: u64,
}

/// The totals at one moment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Level {
    /// Whole blocks in use.
    pub active: u64,
    /// What the allocator holds. Never below `active`.
    pub reserved: u64,
    /// `active`, indexed by `Kind as usize`.
    pub by_kind: [u64; Kind::ALL.len()],
}

/// The history of one device.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Trace {
    /// Whose history it is.
    pub device: Device,
    /// The allocator's settings, written as in `PYTORCH_CUDA_ALLOC_CONF`.
    pub settings: String,
    /// What the allocator could use, if known.
    pub capacity: Option<u64>,
    /// Every allocation.
    pub blocks: Vec<Block>,
    /// Every range reserved or released.
    pub segments: Vec<Segment>,
    /// Oldest first.
    pub events: Vec<Event>,
    /// The first `opening` events only set up what was there before recording began.
    pub opening: usize,
    /// Budgets finished every step, so they have got past whatever requests failed.
    pub is_recovered: bool,
    /// What its source does not record.
    pub lacks: Option<Lack>,
}

/// See [`Trace::lacks`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Lack {
    /// The blocks that were there before recording began.
    OlderBlocks,
    /// Reserved memory.
    Reserved,
}

impl Trace {
    /// An empty history.
    pub fn new(device: Device) -> Trace {
        Trace { device, ..Trace::default() }
    }

    /// Appends an event.
    pub fn push(&mut self, time_us: u64, action: Action) {
        self.events.push(Event { time_us, action });
    }

    /// Adds a block without an event.
    pub fn add_block(&mut self, block: Block) -> BlockId {
        self.blocks.push(block);
        BlockId(self.blocks.len() as u32 - 1)
    }

    /// Adds a segment without an event.
    pub fn add_segment(&mut self, segment: Segment) -> SegmentId {
        self.segments.push(segment);
        SegmentId(self.segments.len() as u32 - 1)
    }

    /// Adds a block and its `Alloc`. `trace[id]` can be relabelled later.
    pub fn alloc(&mut self, time_us: u64, block: Block) -> BlockId {
        let id = self.add_block(block);
        self.push(time_us, Action::Alloc(id));
        id
    }

    /// Declares that the events so far describe the state before recording began.
    pub fn end_opening(&mut self) {
        self.opening = self.events.len();
    }

    /// The level after each event, those of the opening included.
    pub fn levels(&self) -> impl Iterator<Item = Level> {
        let (mut level, mut is_active) = (Level::default(), vec![false; self.blocks.len()]);
        self.events.iter().map(move |event| {
            match event.action {
                Action::Alloc(id) if !is_active[id.0 as usize] => {
                    is_active[id.0 as usize] = true;
                    level.active += self[id].size;
                    level.by_kind[self[id].kind as usize] += self[id].size;
                }
                Action::Defer(id) | Action::Free(id) if is_active[id.0 as usize] => {
                    is_active[id.0 as usize] = false;
                    level.active -= self[id].size;
                    level.by_kind[self[id].kind as usize] -= self[id].size;
                }
                Action::Reserve(id) => level.reserved += self[id].size,
                Action::Release(id) => level.reserved -= self[id].size.min(level.reserved),
                Action::Reserved(bytes) => level.reserved = bytes,
                _ => {}
            }
            Level { reserved: level.reserved.max(level.active), ..level }
        })
    }

    /// The first event after which the state is one that really was: the last of the opening.
    pub fn first_moment(&self) -> usize {
        self.opening.saturating_sub(1)
    }

    /// The levels that really were, each with the index of the event that led to it.
    pub fn moments(&self) -> impl Iterator<Item = (usize, Level)> {
        self.levels().enumerate().skip(self.first_moment())
    }

    /// The highest levels.
    pub fn peaks(&self) -> Peaks {
        self.moments().fold(Peaks::default(), |peaks, (_, level)| Peaks {
            active: peaks.active.max(level.active),
            reserved: peaks.reserved.max(level.reserved),
        })
    }

    /// The first moment at which active memory is highest. None if there are no events.
    pub fn peak_moment(&self) -> Option<(usize, Level)> {
        self.moments().reduce(|best, next| if next.1.active > best.1.active { next } else { best })
    }

    /// The level when recording began.
    pub fn opening_level(&self) -> Level {
        self.levels().take(self.opening).last().unwrap_or_default()
    }

    /// Whether any request was recorded. If not, the trace shows one moment and no peak.
    pub fn has_history(&self) -> bool {
        let mut recorded = self.events.iter().skip(self.opening);
        recorded.any(|event| matches!(event.action, Action::Alloc(_) | Action::Refuse(_)))
    }
}

impl Index<BlockId> for Trace {
    type Output = Block;

    fn index(&self, id: BlockId) -> &Block {
        &self.blocks[id.0 as usize]
    }
}

impl IndexMut<BlockId> for Trace {
    fn index_mut(&mut self, id: BlockId) -> &mut Block {
        &mut self.blocks[id.0 as usize]
    }
}

impl Index<SegmentId> for Trace {
    type Output = Segment;

    fn index(&self, id: SegmentId) -> &Segment {
        &self.segments[id.0 as usize]
    }
}
