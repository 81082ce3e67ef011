//! The snapshot's dicts as plain structs, across all versions of their keys.

use rustc_hash::FxHashMap;

use super::stacks::{Site, Stacks};
use crate::cuda::DRIVER_PAGE;
use crate::file::{MAX_ADDRESS, MAX_SIZE, Malformed};
use crate::pickle::{Pickle, Value};
use crate::trace::{Lane, Segment};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum TorchAction {
    Alloc,
    FreeRequested,
    FreeCompleted,
    Reserve {
        expandable: bool,
    },
    Release {
        expandable: bool,
    },
    OutOfMemory {
        device_free: Option<u64>,
    },
    /// Changes no memory.
    Remark,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct EventRecord {
    pub verb: TorchAction,
    pub address: u64,
    pub size: u64,
    pub lane: Lane,
    pub time_us: Option<u64>,
    pub site: Site,
}

/// A block that is in use in the final state.
#[derive(Clone, Copy, Debug)]
pub(super) struct BlockRecord {
    pub address: u64,
    pub size: u64,
    pub requested: u64,
    pub pending: bool,
    pub site: Site,
}

pub(super) struct Records<'a> {
    pickle: &'a Pickle<'a>,
    stacks: Stacks,
    streams: FxHashMap<i128, u32>,
    pools: FxHashMap<(i128, i128), u32>,
}

fn lacks(record: &str, key: &str) -> Malformed {
    Malformed::Damaged(format!("{record} has no valid {key}"))
}

impl<'a> Records<'a> {
    pub fn new(pickle: &'a Pickle<'a>) -> Records<'a> {
        let (streams, pools) =
            ([(0, 0)].into_iter().collect(), [((0, 0), 0)].into_iter().collect());
        Records { pickle, stacks: Stacks::default(), streams, pools }
    }

    pub fn into_stacks(self) -> Stacks {
        self.stacks
    }

    pub fn event(&mut self, dict: Value) -> Result<EventRecord, Malformed> {
        let pickle = self.pickle;
        let lacks = |key| lacks("an event", key);
        let [mut action, mut address, mut size, mut stream, mut pool] = [None; 5];
        let [mut time, mut frames, mut device_free, mut metadata] = [None; 4];
        for (key, value) in pickle.entries(dict).ok_or_else(|| lacks("action"))? {
            *match key {
                b"action" => &mut action,
                b"addr" => &mut address,
                b"size" => &mut size,
                b"stream" => &mut stream,
                b"pool_id" => &mut pool,
                b"time_us" => &mut time,
                b"frames" => &mut frames,
                b"device_free" => &mut device_free,
                b"user_metadata" => &mut metadata,
                _ => continue,
            } = Some(value);
        }
        let number = |value: Option<Value>| pickle.unsigned(value?);
        let verb =
            match action.and_then(|word| pickle.bytes(word)).ok_or_else(|| lacks("action"))? {
                b"alloc" => TorchAction::Alloc,
                b"free_requested" => TorchAction::FreeRequested,
                b"free_completed" | b"free" => TorchAction::FreeCompleted,
                b"segment_alloc" => TorchAction::Reserve { expandable: false },
                b"segment_map" => TorchAction::Reserve { expandable: true },
                b"segment_free" => TorchAction::Release { expandable: false },
                b"segment_unmap" => TorchAction::Release { expandable: true },
                b"oom" => TorchAction::OutOfMemory { device_free: number(device_free) },
                _ => TorchAction::Remark,
            };
        let (address, size) = match verb {
            TorchAction::Remark => (Some(0), Some(0)),
            // A request can be for any amount.
            TorchAction::OutOfMemory { .. } => {
                (Some(0), number(size).map(|size| size.min(MAX_SIZE)))
            }
            _ => (number(address), number(size)),
        };
        // A free repeats its block's stack, or has one that says nothing of the block.
        let has_site = !matches!(
            verb,
            TorchAction::FreeRequested | TorchAction::FreeCompleted | TorchAction::Remark
        );
        Ok(EventRecord {
            verb,
            address: address.filter(|&at| at <= MAX_ADDRESS).ok_or_else(|| lacks("addr"))?,
            size: size.filter(|&size| size <= MAX_SIZE).ok_or_else(|| lacks("size"))?,
            lane: self.lane(stream, pool),
            time_us: number(time),
            site: if has_site {
                self.stacks.site(pickle, frames, metadata)
            } else {
                Site::default()
            },
        })
    }

    pub fn segment(&mut self, dict: Value) -> Result<(Segment, Vec<BlockRecord>), Malformed> {
        let pickle = self.pickle;
        let number =
            |dict, key, most| pickle.unsigned(pickle.get(dict, key)?).filter(|&n| n <= most);
        let word = |dict, key| pickle.bytes(pickle.get(dict, key)?);
        let need = |key, most| number(dict, key, most).ok_or_else(|| lacks("a segment", key));
        let size = need("total_size", MAX_SIZE)?;
        let segment = Segment {
            address: need("address", MAX_ADDRESS)?,
            size,
            lane: self.lane(pickle.get(dict, "stream"), pickle.get(dict, "segment_pool_id")),
            small: word(dict, "segment_type").map_or(size == DRIVER_PAGE, |word| word == b"small"),
            expandable: number(dict, "is_expandable", 1) == Some(1),
        };
        let list = |dict, key| pickle.list(pickle.get(dict, key)?);
        let (mut blocks, mut next) = (Vec::new(), segment.address);
        for &block in list(dict, "blocks").ok_or_else(|| lacks("a segment", "blocks"))? {
            let address = number(block, "address", MAX_ADDRESS).unwrap_or(next);
            let size = number(block, "size", segment.end().saturating_sub(address));
            let size = size.ok_or_else(|| lacks("a block", "size"))?;
            next = address + size;
            let state = word(block, "state").ok_or_else(|| lacks("a block", "state"))?;
            if !state.starts_with(b"active") {
                continue;
            }
            // Before late 2023, the request and its stack are in a list of the block's uses.
            let history = list(block, "history").and_then(|uses| uses.first().copied());
            let requested = number(block, "requested_size", size)
                .or_else(|| number(history?, "real_size", size))
                .filter(|&requested| requested > 0);
            let frames = pickle.get(block, "frames").or_else(|| pickle.get(history?, "frames"));
            blocks.push(BlockRecord {
                address,
                size,
                requested: requested.unwrap_or(size),
                pending: state != b"active_allocated",
                site: self.stacks.site(pickle, frames, None),
            });
        }
        Ok((segment, blocks))
    }

    fn lane(&mut self, stream: Option<Value>, pool: Option<Value>) -> Lane {
        let pickle = self.pickle;
        let stream = stream.and_then(|value| pickle.integer(value)).unwrap_or(0);
        let pool = match pool.and_then(|value| pickle.list(value)) {
            Some(&[graph, user]) => pickle.integer(graph).zip(pickle.integer(user)),
            _ => None,
        };
        let (n_streams, n_pools) = (self.streams.len() as u32, self.pools.len() as u32);
        Lane {
            stream: *self.streams.entry(stream).or_insert(n_streams),
            pool: *self.pools.entry(pool.unwrap_or_default()).or_insert(n_pools),
        }
    }
}
