//! Shapes and strides: what the scaled matmul accepts, and how other engines cut a product up.

use std::ops::Range;

use lowtide_codec::fp8::Scaling;

/// The scaled matmul wants sizes, row pitches and addresses in multiples of this many bytes.
const ALIGNMENT: usize = 16;

/// `left @ right.T`, where both have rows of `depth` elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Product {
    /// The rows of `left`, and of the result.
    pub rows: usize,
    /// The rows of `right`, and the columns of the result.
    pub columns: usize,
    /// The length of the sums.
    pub depth: usize,
}

/// A part of a product, whose operands are small enough to decode at once.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tile {
    /// Of the result.
    pub rows: Range<usize>,
    /// Of the result.
    pub columns: Range<usize>,
    /// The stretches whose products add up to it.
    pub depths: Vec<Range<usize>>,
}

impl Product {
    /// The product that the scaled matmul is given. Zeros fill the rest, and change no sum.
    pub fn padded(self) -> Product {
        Product {
            rows: self.rows,
            columns: self.columns.next_multiple_of(ALIGNMENT),
            depth: self.depth.next_multiple_of(ALIGNMENT),
        }
    }

    /// Tiles that cover the result once, with no side longer than `side` rounded up to alignment.
    pub fn tiles(self, side: usize) -> Vec<Tile> {
        let mut tiles = Vec::new();
        for rows in cut(self.rows, side) {
            tiles.extend(cut(self.columns, side).map(|columns| Tile {
                rows: rows.clone(),
                columns,
                depths: cut(self.depth, side).collect(),
            }));
        }
        tiles
    }
}

/// Nearly equal pieces, since a sliver at the end would multiply slowly.
fn cut(len: usize, side: usize) -> impl Iterator<Item = Range<usize>> {
    let pieces = len.div_ceil(side.max(1)).max(1);
    let piece = len.div_ceil(pieces).max(1).next_multiple_of(ALIGNMENT);
    (0..len).step_by(piece).map(move |start| start..len.min(start + piece))
}

/// Where the elements of a matrix lie in its storage. All figures count elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Strided {
    /// Rows and columns.
    pub shape: [usize; 2],
    /// From one row to the next, and from one column to the next.
    pub strides: [usize; 2],
    /// Of the first element.
    pub offset: usize,
}

impl Strided {
    /// Whether the scaled matmul takes these codes, as they lie, for an operand of `shape`.
    ///
    /// PyTorch calls a matrix contiguous whatever the stride of a side of length one, so
    /// `contiguous()` leaves such a stride alone. The kernel's check does look at it.
    pub fn suits_scaled_matmul(self, shape: [usize; 2]) -> bool {
        let [pitch, step] = self.strides;
        let is_aligned = [pitch, self.offset].iter().all(|it| it.is_multiple_of(ALIGNMENT));
        self.shape == shape && step == 1 && pitch >= shape[1] && is_aligned
    }

    /// The same elements, with rows and columns swapped.
    pub fn transposed(self) -> Strided {
        let ([rows, columns], [pitch, step]) = (self.shape, self.strides);
        Strided { shape: [columns, rows], strides: [step, pitch], offset: self.offset }
    }

    /// Whether the elements of each row are neighbours, as the codec needs them to be.
    pub fn has_dense_rows(self) -> bool {
        self.strides[1] == 1 || self.shape[1] <= 1 || self.shape[0] == 0
    }

    /// Whether the rows are dense and follow each other without a gap.
    pub fn is_compact(self) -> bool {
        let [rows, columns] = self.shape;
        self.has_dense_rows() && (self.strides[0] == columns || rows <= 1 || columns == 0)
    }

    /// The codec reads dense rows into a compact `target`. So a transposed matrix is handed over as
    /// it lies, with its `scaling` turned. `None` if the two are not laid out alike.
    pub fn oriented(self, target: Strided, scaling: Scaling) -> Option<(Strided, Scaling)> {
        let suits = |source: Strided, target: Strided| {
            source.shape == target.shape && source.has_dense_rows() && target.is_compact()
        };
        if suits(self, target) {
            return Some((self, scaling));
        }
        let turned = self.transposed();
        suits(turned, target.transposed()).then_some((turned, scaling.transposed()))
    }

    /// The part of the storage from the first element to the last; `None` on overflow.
    pub fn extent(self) -> Option<Range<usize>> {
        if self.shape.contains(&0) {
            return Some(0..0);
        }
        let reach = |axis: usize| (self.shape[axis] - 1).checked_mul(self.strides[axis]);
        let last = self.offset.checked_add(reach(0)?)?.checked_add(reach(1)?)?;
        Some(self.offset..last.checked_add(1)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_scaled_matmul_takes_only_aligned_rows() {
        for (shape, strides, offset, suits) in [
            ([77, 32], [32, 1], 0, true),
            ([1, 32], [48, 1], 16, true),
            ([1, 32], [1, 1], 0, false),
            ([32, 32], [33, 1], 0, false),
            ([32, 32], [0, 1], 0, false),
            ([32, 32], [1, 32], 0, false),
            ([32, 32], [32, 1], 8, false),
            ([32, 24], [32, 1], 0, false),
            ([18432, 1], [1, 18432], 0, false),
        ] {
            let padded = Product { rows: shape[0], columns: 16, depth: shape[1] }.padded();
            let codes = Strided { shape, strides, offset };
            assert_eq!(codes.suits_scaled_matmul([padded.rows, padded.depth]), suits, "{codes:?}");
        }
    }

    #[test]
    fn tiles_cover_each_multiplication_once() {
        for [rows, columns, depth] in [[1, 1, 1], [0, 5, 5], [33, 64, 100], [97, 31, 32]] {
            let mut counts = vec![0; rows * columns];
            for tile in (Product { rows, columns, depth }).tiles(32) {
                let sides = tile.depths.iter().chain([&tile.rows, &tile.columns]);
                assert!(sides.map(Range::len).all(|side| (1..=32).contains(&side)));
                for row in tile.rows {
                    let summed: usize = tile.depths.iter().map(Range::len).sum();
                    tile.columns.clone().for_each(|it| counts[row * columns + it] += summed);
                }
            }
            assert!(counts.iter().all(|&count| count == depth));
        }
    }

    #[test]
    fn a_transposed_matrix_is_read_as_it_lies() {
        let rows = Strided { shape: [2, 3], strides: [3, 1], offset: 0 };
        let (columns, by_rows) = (rows.transposed(), Scaling::Rows);
        assert_eq!(columns.oriented(columns, by_rows), Some((rows, by_rows.transposed())));
        assert_eq!(Strided { strides: [1, 2], ..rows }.oriented(rows, by_rows), None);
    }

    #[test]
    fn an_extent_ends_at_the_last_element() {
        assert_eq!(Strided { shape: [2, 3], strides: [0, 2], offset: 5 }.extent(), Some(5..10));
        assert_eq!(Strided { shape: [3, 3], strides: [usize::MAX, 1], offset: 0 }.extent(), None);
    }
}
