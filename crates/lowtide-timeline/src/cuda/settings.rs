//! `PYTORCH_CUDA_ALLOC_CONF`, and the size rules that follow from it.

use std::fmt;

use super::{DRIVER_PAGE, SMALL_REQUEST};
use crate::MIB;

const SMALLEST_BLOCK: u64 = 512;
/// From this size on, a request gets a segment of its own.
const OWN_SEGMENT: u64 = 10 * MIB;
/// The doublings from 1 MiB that each have their own rounding.
const N_RANGES: usize = 16;

/// Valid keys that do not bear on which requests are granted.
const IGNORED: [&str; 7] = [
    "expandable_segments_reserve",
    "expandable_segments_reserve_by_class",
    "graph_capture_record_stream_reuse",
    "mps_large_alloc_threshold_mb",
    "release_lock_on_cudamalloc",
    "release_lock_on_hipmalloc",
    "throw_on_cudamalloc_oom",
];

/// The settings that change what the allocator does. Sizes are bytes.
#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    /// `expandable_segments`.
    pub expandable: bool,
    pub(crate) large_segment: u64,
    pub(crate) max_split: Option<u64>,
    pub(crate) max_non_split_rounding: Option<u64>,
    pub(crate) divisions: [u64; N_RANGES],
    pub(crate) gc_threshold: Option<f64>,
    pub(crate) fraction: Option<f64>,
}

/// Settings that PyTorch would refuse, or that the model does not cover.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SettingsError {
    /// No such key, or no colon.
    #[error(
        "{0:?} is not an allocator setting\nhelp: write KEY:VALUE pairs with commas between them, \
         as in expandable_segments:True,max_split_size_mb:128. The other keys are \
         garbage_collection_threshold, large_segment_size_mb, max_non_split_rounding_mb, \
         per_process_memory_fraction and roundup_power2_divisions"
    )]
    Unknown(String),
    /// A value of the wrong form, or out of range.
    #[error("{key} cannot be {value:?}\nhelp: it takes {expected}")]
    Value {
        /// The setting.
        key: String,
        /// What it was given.
        value: String,
        /// What it accepts.
        expected: &'static str,
    },
}

impl Default for Settings {
    fn default() -> Settings {
        Settings {
            expandable: false,
            large_segment: 20 * MIB,
            max_split: None,
            max_non_split_rounding: None,
            divisions: [0; N_RANGES],
            gc_threshold: None,
            fraction: None,
        }
    }
}

impl Settings {
    /// Reads settings as PyTorch does. The empty string gives the defaults.
    pub fn parse(text: &str) -> Result<Settings, SettingsError> {
        let mut settings = Settings::default();
        pairs(text).iter().try_for_each(|pair| settings.set(pair)).map(|()| settings)
    }

    /// The settings of this process.
    pub fn from_env() -> Result<Settings, SettingsError> {
        let names = ["PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF"];
        Settings::parse(&names.iter().find_map(|name| std::env::var(name).ok()).unwrap_or_default())
    }

    /// Reads settings that some PyTorch accepted, and skips those that are not known here.
    pub fn recorded(text: &str) -> Settings {
        let mut settings = Settings::default();
        for pair in pairs(text) {
            let _ = settings.set(&pair);
        }
        settings
    }

    /// Applies one `key:value`.
    pub(crate) fn set(&mut self, pair: &str) -> Result<(), SettingsError> {
        let (key, value) = pair.split_once(':').ok_or(SettingsError::Unknown(pair.into()))?;
        let takes =
            |expected| SettingsError::Value { key: key.into(), value: value.into(), expected };
        let megabytes = |least: u64, expected| {
            let size = value.parse::<u64>().ok().map(|n| n.min(1 << 30) * MIB);
            size.filter(|&size| size >= least).ok_or(takes(expected))
        };
        let share = value.parse::<f64>().ok();
        let at_least_a_segment = "a whole number, at least large_segment_size_mb (20 by default)";
        match key {
            "expandable_segments" => {
                self.expandable = match value {
                    "True" => true,
                    "False" => false,
                    _ => return Err(takes("True or False, with the capital")),
                }
            }
            "large_segment_size_mb" => {
                self.large_segment = megabytes(OWN_SEGMENT + 1, "a whole number above 10")?;
            }
            "max_split_size_mb" => {
                self.max_split = Some(megabytes(self.large_segment, at_least_a_segment)?);
            }
            "max_non_split_rounding_mb" => {
                let size = megabytes(self.large_segment, at_least_a_segment)?;
                self.max_non_split_rounding = Some(size);
            }
            "garbage_collection_threshold" => {
                let share = share.filter(|&share| 0.0 < share && share < 1.0);
                self.gc_threshold = Some(share.ok_or(takes("a number between 0 and 1"))?);
            }
            "per_process_memory_fraction" => {
                let share = share.filter(|share| (1e-3..=1.0).contains(share));
                let share = share.ok_or(takes("a number from 0.001 to 1"))?;
                self.fraction = (share < 1.0).then_some(share);
            }
            "roundup_power2_divisions" => {
                let expected = "a power of two, or a list of them such as [256:1,512:2,>:4]";
                self.divisions = divisions(value).ok_or(takes(expected))?;
            }
            "backend" if value == "native" => {}
            "backend" => return Err(takes("only native here: no other backend is modelled")),
            _ if key.starts_with("pinned_") || IGNORED.contains(&key) => {}
            _ => return Err(SettingsError::Unknown(key.into())),
        }
        Ok(())
    }

    /// What `per_process_memory_fraction` leaves of `capacity`.
    pub fn usable(&self, capacity: u64) -> u64 {
        self.fraction.map_or(capacity, |fraction| (fraction * capacity as f64) as u64)
    }

    /// The collector runs only under a memory fraction.
    pub(crate) fn active_gc_threshold(&self) -> Option<f64> {
        self.fraction.and(self.gc_threshold)
    }

    /// Whether both would cut the same segments into the same blocks, given room.
    pub(crate) fn lays_out_like(&self, other: &Settings) -> bool {
        *self == Settings { gc_threshold: self.gc_threshold, fraction: self.fraction, ..*other }
    }

    /// The least that a request of `bytes` is given.
    pub(crate) fn round(&self, bytes: u64) -> u64 {
        if bytes <= SMALLEST_BLOCK {
            return SMALLEST_BLOCK;
        }
        let range = (bytes.ilog2().saturating_sub(MIB.ilog2()) as usize).min(N_RANGES - 1);
        let divisions = self.divisions[range];
        if divisions > 1 && bytes / SMALLEST_BLOCK >= divisions {
            return bytes.next_multiple_of((1 << bytes.ilog2()) / divisions);
        }
        bytes.next_multiple_of(SMALLEST_BLOCK)
    }

    /// The size of a new segment for a rounded request.
    pub(crate) fn segment_size(&self, size: u64) -> u64 {
        match size {
            ..=SMALL_REQUEST => DRIVER_PAGE,
            _ if size < OWN_SEGMENT => self.large_segment,
            _ => size.next_multiple_of(DRIVER_PAGE),
        }
    }

    /// The unit in which an expandable segment grows.
    pub(crate) fn page_size(&self, small: bool) -> u64 {
        if small { DRIVER_PAGE } else { self.large_segment }
    }

    /// What a rounded request keeps of a free block of `found` bytes.
    pub(crate) fn block_size(&self, size: u64, found: u64, expandable: bool) -> u64 {
        let rest = found.saturating_sub(size);
        let splits = if size <= SMALL_REQUEST || expandable {
            rest >= SMALLEST_BLOCK
        } else {
            self.max_split.is_none_or(|limit| size < limit) && rest > SMALL_REQUEST
        };
        if splits { size } else { found }
    }

    /// Whether `max_split_size_mb` lets a rounded request have a free block of `found` bytes.
    pub(crate) fn may_take(&self, size: u64, found: u64) -> bool {
        match self.max_split {
            None => true,
            Some(limit) if size < limit => found < limit,
            Some(_) => found < size + self.max_non_split_rounding.unwrap_or(self.large_segment),
        }
    }
}

/// Splits at the commas outside brackets, and drops white space.
fn pairs(text: &str) -> Vec<String> {
    let text: String = text.split_whitespace().collect();
    let mut in_list = false;
    let parts = text.split(|character| {
        in_list = character == '[' || in_list && character != ']';
        character == ',' && !in_list
    });
    parts.filter(|part| !part.is_empty()).map(String::from).collect()
}

/// In a list, the first entry also covers the sizes below it, and `>` those above the last.
fn divisions(value: &str) -> Option<[u64; N_RANGES]> {
    let power = |text: &str| text.parse::<u64>().ok().filter(|n| n.is_power_of_two());
    let Some(list) = value.strip_prefix('[') else {
        return Some([power(value)?; N_RANGES]);
    };
    let mut divisions = [0; N_RANGES];
    let mut last = None;
    for entry in list.strip_suffix(']')?.split_terminator(',') {
        let (megabytes, count) = entry.split_once(':')?;
        let count = if count == "0" { 0 } else { power(count)? };
        if megabytes == ">" {
            divisions[last.map_or(1, |last| last + 1)..].fill(count);
        } else {
            let range = (power(megabytes)?.ilog2() as usize).min(N_RANGES - 1);
            divisions[if last.is_none() { 0 } else { range }..=range].fill(count);
            last = Some(range);
        }
    }
    Some(divisions)
}

/// As in `PYTORCH_CUDA_ALLOC_CONF`. The defaults are the empty string.
impl fmt::Display for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let large_segment = Some(self.large_segment).filter(|&size| size != 20 * MIB);
        let divisions = match self.divisions {
            [first, ..] if self.divisions == [first; N_RANGES] => {
                (first > 0).then(|| first.to_string())
            }
            counts => {
                let entries =
                    (0..N_RANGES).map(|range| format!("{}:{}", 1 << range, counts[range]));
                Some(format!("[{}]", entries.collect::<Vec<_>>().join(",")))
            }
        };
        let megabytes = |size: Option<u64>| size.map(|size| (size / MIB).to_string());
        let pairs = [
            ("expandable_segments", self.expandable.then(|| "True".into())),
            ("large_segment_size_mb", megabytes(large_segment)),
            ("max_split_size_mb", megabytes(self.max_split)),
            ("max_non_split_rounding_mb", megabytes(self.max_non_split_rounding)),
            ("roundup_power2_divisions", divisions),
            ("garbage_collection_threshold", self.gc_threshold.map(|share| share.to_string())),
            ("per_process_memory_fraction", self.fraction.map(|share| share.to_string())),
        ];
        let set = pairs.into_iter().filter_map(|(key, value)| Some(format!("{key}:{}", value?)));
        f.write_str(&set.collect::<Vec<_>>().join(","))
    }
}
