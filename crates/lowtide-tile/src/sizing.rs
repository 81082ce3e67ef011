//! How many rows a tile has.

use lowtide_units::Bytes;

/// A smaller result never begins a chain.
pub const FEWEST_ELEMENTS: u64 = 1 << 18;
/// A shorter one is never deferred.
pub const FEWEST_ROWS: u64 = 16;
/// Besides the logits, a cross entropy holds their log-softmax and two gradients, in float32.
pub const BYTES_PER_LOGIT: u64 = 12;
/// Unless a limit leaves no choice, a tile is at least this share of its matrix.
const MOST_TILES: u64 = 64;
/// A limit may make it this many times smaller still.
const MOST_SQUEEZED: u64 = 8;
/// A product of this many rows is nearly as fast as a larger one.
const ROWS_OF_A_FAIR_PRODUCT: u64 = 256;
const ROWS_OF_A_FAST_PRODUCT: u64 = 2048;
/// On the CPU a tile is fastest in the cache. An accelerator's has to outlast its launch.
const FASTEST_ON_HOST: Bytes = Bytes(2 << 20);
const FASTEST_ON_DEVICE: Bytes = Bytes(128 << 20);
const STRIPS_ON_HOST: u64 = 16;
const STRIPS_ON_DEVICE: u64 = 4;
const FEWEST_ROWS_OF_A_STRIP: u64 = 4;

/// Whether a matrix is large enough to begin a chain.
pub fn is_worth_tiling(rows: u64, width: u64) -> bool {
    rows >= FEWEST_ROWS && rows.saturating_mul(width) >= FEWEST_ELEMENTS
}

/// The rows of the smallest tile that is worth having, in a matrix of so many `rows`.
pub fn smallest_tile(rows: u64) -> u64 {
    (rows / MOST_TILES).clamp(2, ROWS_OF_A_FAIR_PRODUCT)
}

/// What a tile of logits holds, beside the gradients of its product.
pub fn tile_bytes(tile_rows: u64, width: u64) -> Bytes {
    Bytes(tile_rows * width * 2 * BYTES_PER_LOGIT)
}

/// What a sweep asks of its tiles.
#[derive(Clone, Copy, Debug, Default)]
pub struct Demand {
    /// The rows of its longest matrix.
    pub rows: u64,
    /// What it holds whatever the size of a tile.
    pub fixed_bytes: Bytes,
    /// What it holds at once, for each row of a tile.
    pub row_bytes: Bytes,
    /// Likewise for each row of a strip.
    pub strip_row_bytes: Bytes,
    /// The largest row that it makes.
    pub widest_row: Bytes,
    /// With fewer rows than this, some op would run on more than the tile.
    pub least_rows: u64,
    /// The same holds for a tile that starts elsewhere than on a multiple of this.
    pub alignment: u64,
    /// It has a matrix product.
    pub multiplies: bool,
    /// It runs on the CPU.
    pub is_on_host: bool,
}

impl Demand {
    /// The fastest tile that takes at most half of `room`, or what is `negligible`, or else the
    /// smallest that is worth having. A product that would be slow takes all of the room.
    pub fn tile_rows(&self, room: Bytes, negligible: Bytes) -> u64 {
        let fastest = if self.multiplies { ROWS_OF_A_FAST_PRODUCT } else { self.fastest_rows() };
        let smallest = 1 << smallest_tile(self.rows).min(fastest).ilog2();
        let fair = if self.multiplies { ROWS_OF_A_FAIR_PRODUCT } else { 0 };
        let fits = |&rows: &u64| {
            self.bytes(rows) <= negligible.max(if rows <= fair { room } else { room / 2 })
        };
        let rows = sizes_from(fastest).take_while(|&rows| rows > smallest).find(fits);
        self.valid(rows.unwrap_or(smallest))
    }

    /// A smaller tile than `tile_rows`, if only that fits in `room` and is not far too slow.
    pub fn squeezed(&self, tile_rows: u64, room: Bytes) -> u64 {
        let smaller = sizes_from(tile_rows).take_while(|rows| rows * MOST_SQUEEZED >= tile_rows);
        let mut sizes = [tile_rows].into_iter().chain(smaller.map(|rows| self.valid(rows)));
        sizes.find(|&rows| self.bytes(rows) <= room).unwrap_or(tile_rows)
    }

    /// The rows of a strip in such a tile.
    pub fn strip_rows(&self, tile_rows: u64) -> u64 {
        let strips = if self.is_on_host { STRIPS_ON_HOST } else { STRIPS_ON_DEVICE };
        let rows = (tile_rows / strips).min(self.fastest_rows()).max(FEWEST_ROWS_OF_A_STRIP);
        self.valid(rows).min(tile_rows)
    }

    /// What tiles of so many rows take.
    pub fn bytes(&self, tile_rows: u64) -> Bytes {
        let widened = |rows: u64| (rows + self.alignment.saturating_sub(1)).min(self.rows);
        self.fixed_bytes
            + self.row_bytes * widened(tile_rows)
            + self.strip_row_bytes * widened(self.strip_rows(tile_rows))
    }

    fn fastest_rows(&self) -> u64 {
        let bytes = if self.is_on_host { FASTEST_ON_HOST } else { FASTEST_ON_DEVICE };
        (bytes.0 / self.widest_row.0.max(1)).max(2)
    }

    fn valid(&self, rows: u64) -> u64 {
        rows.max(self.least_rows).next_multiple_of(self.alignment.max(1))
    }
}

/// Falling, from at most `most`. There are few, so that a size lasts when the room changes a little.
fn sizes_from(most: u64) -> impl Iterator<Item = u64> {
    let step = |rows: u64| ((1 << rows.ilog2()) / 8).max(2);
    let rounded = move |rows: u64| (rows >= 2).then(|| rows - rows % step(rows));
    std::iter::successors(rounded(most), move |&rows| rounded(rows - 1))
}
