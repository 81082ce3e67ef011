//! The colours that pages and pictures share, as `0xRRGGBB`.

/// Indexed by `Kind as usize`.
pub const KINDS: [u32; 6] = [0x3b6fb6, 0xe8833a, 0x9467bd, 0x3fa46a, 0xe3c13b, 0x7f9cb3];
/// For overlaid files, in turn.
pub const FILES: [u32; 6] = [0xd1495b, 0x1f77b4, 0x2a9d62, 0xe08e0b, 0x8e5bb5, 0x5c677d];
pub const CACHED: u32 = 0xe2e6ec;
pub const INK: u32 = 0x1c2330;
pub const FAINT_INK: u32 = 0x5f6b7c;
pub const GRID: u32 = 0xe9ecf1;
pub const ALARM: u32 = 0xc62828;
pub const PAPER: u32 = 0xffffff;

pub fn file(index: usize) -> u32 {
    FILES[index % FILES.len()]
}

pub fn css(colour: u32) -> String {
    format!("#{colour:06x}")
}
