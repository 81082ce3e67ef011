//! How many rows a tile has.

use lowtide_units::Bytes;

/// The smallest tiles are this share of their matrix, so that they add little to a peak.
const MOST_TILES: u64 = 64;
/// A product of this many rows is nearly as fast as a larger one.
const ROWS_OF_A_FAIR_PRODUCT: u64 = 256;
const ROWS_OF_A_FAST_PRODUCT: u64 = 2048;
/// On the CPU a tile is fastest in the cache. An accelerator's has to outlast its launch.
const FASTEST_ON_HOST: Bytes = Bytes(2 << 20);
const FASTEST_ON_DEVICE: Bytes = Bytes(128 << 20);

/// The rows of the smallest tile that is worth having, in a matrix of so many `rows`.
pub fn smallest_tile(rows: u64) -> u64 {
    (rows / MOST_TILES).clamp(2, ROWS_OF_A_FAIR_PRODUCT)
}

/// What a sweep asks of its tiles.
#[derive(Clone, Copy, Debug, Default)]
pub struct Demand {
    /// The rows of its longest matrix.
    pub rows: u64,
    /// What it holds at once, for each row of a tile.
    pub row_bytes: Bytes,
    /// The largest row that it makes.
    pub widest_row: Bytes,
    /// With fewer rows than this, some op would run on more than the tile.
    pub least_rows: u64,
    /// The same holds for a tile that starts elsewhere than on a multiple of this.
    pub alignment: u64,
    /// It has a matrix product.
    pub multiplies: bool,
}

impl Demand {
    /// The fastest tile that takes at most `room`, or else the smallest that is worth having.
    pub fn tile_rows(&self, room: Bytes, is_on_host: bool) -> u64 {
        let fastest = match (self.multiplies, is_on_host) {
            (true, _) => ROWS_OF_A_FAST_PRODUCT,
            (false, true) => FASTEST_ON_HOST.0 / self.widest_row.0.max(1),
            (false, false) => FASTEST_ON_DEVICE.0 / self.widest_row.0.max(1),
        };
        let smallest = smallest_tile(self.rows);
        let rows = (room.0 / self.row_bytes.0.max(1)).max(smallest).min(fastest).max(2);
        // A power of two stays the same when the room changes a little.
        (1 << rows.ilog2()).max(self.least_rows).next_multiple_of(self.alignment.max(1))
    }

    /// What tiles of so many rows take.
    pub fn bytes(&self, tile_rows: u64) -> Bytes {
        self.row_bytes * (tile_rows + self.alignment).min(self.rows)
    }
}
