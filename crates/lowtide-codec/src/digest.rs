//! The shape of an accelerator's checksum: at most two launches, for a storage of any size.
//!
//! A *fold* reads bytes as the rows of a matrix, and multiplies that by a secret random matrix of
//! integers. The products are exact, so a changed row keeps its few results only by chance,
//! whatever the change is. A second fold shrinks the results of the first. Bytes that do not fill
//! a row are copied instead.

/// Integer matrix products need more than 16 rows.
const FEWEST_ROWS: u64 = 17;
/// Rows are a multiple of this many bytes, which tensor cores need for their alignment.
const GRAIN: u64 = 16;
/// The length of the key. Sums of this many products of bytes cannot overflow 32 bits.
pub const WIDEST_ROW: u64 = 16 << 10;
/// Narrow rows make more of them, and so keep more of a device's cores busy. This is how many
/// times a row should be wider than its result.
const USUAL_RATIO: u64 = 128;
/// Rows grow wider than usual to keep a fold's result below this size.
const SMALL_RESULT: u64 = 1 << 20;
/// A digest of this size is not worth a further launch.
const SMALL_DIGEST: u64 = 16 << 10;

/// The first folds of many storages share a *page*, and so one second fold. A storage of up to so
/// many bytes gets a page of this shape, which is small beside it.
const PAGES: [(u64, Fold); 3] = [
    (8 << 20, Fold { rows: 32, width: 1 << 10 }),
    (32 << 20, Fold { rows: 64, width: 4 << 10 }),
    (u64::MAX, Fold { rows: 256, width: 4 << 10 }),
];
/// A fold has wider rows than usual so that a page holds at least this many results.
const RESULTS_IN_PAGE: u64 = 4;

/// One matrix product.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fold {
    /// How many rows it reads.
    pub rows: u64,
    /// The bytes in each.
    pub width: u64,
}

/// How to digest a storage.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DigestPlan {
    /// Each reads the result of the one before.
    pub folds: Vec<Fold>,
    /// The bytes at the storage's end that are copied to the digest's end.
    pub tail: u64,
    /// The size of the digest.
    pub bytes: u64,
}

impl DigestPlan {
    /// The plan for `bytes` bytes, where a fold makes `result` bytes of each row.
    pub fn new(bytes: u64, result: u64) -> DigestPlan {
        if let Some(plan) = DigestPlan::small(bytes, result) {
            return plan;
        }
        let single = DigestPlan::single(bytes, result);
        let widest = (USUAL_RATIO * result).max(bytes / (SMALL_RESULT / result) * 2);
        let doubles = even_folds(bytes, widest).filter_map(|first| {
            let second = even_folds(first.rows * result, USUAL_RATIO * result).next()?;
            Some(DigestPlan { folds: vec![first, second], tail: 0, bytes: second.rows * result })
        });
        doubles.fold(single, |best, plan| if plan.bytes < best.bytes { plan } else { best })
    }

    /// Besides a megabyte or so, a digest takes at most one part in this many of its storage.
    pub fn share(result: u64) -> u64 {
        WIDEST_ROW / result / 2
    }

    /// The plan for a digest that is written to a page, and the shape of that. `None` if it would
    /// take over half of one.
    pub fn in_page(bytes: u64, result: u64) -> Option<(DigestPlan, Fold)> {
        let (_, page) = PAGES.into_iter().find(|it| bytes <= it.0)?;
        let most_rows = page.rows * page.width / RESULTS_IN_PAGE / result;
        let widest = (USUAL_RATIO * result).max(bytes / most_rows);
        let even = even_folds(bytes, widest).next();
        let even = even.map(|it| DigestPlan { folds: vec![it], tail: 0, bytes: it.rows * result });
        let plan = DigestPlan::small(bytes, result).or(even);
        let plan = plan.unwrap_or_else(|| DigestPlan::single(bytes, result));
        (plan.bytes <= page.rows * page.width / 2).then_some((plan, page))
    }

    fn small(bytes: u64, result: u64) -> Option<DigestPlan> {
        if bytes < 2 * FEWEST_ROWS * result {
            return Some(DigestPlan { folds: Vec::new(), tail: bytes, bytes });
        }
        let fold = even_folds(bytes, USUAL_RATIO * result).next()?;
        let bytes = fold.rows * result;
        (bytes <= SMALL_DIGEST).then(|| DigestPlan { folds: vec![fold], tail: 0, bytes })
    }

    /// Wider rows leave fewer results but a longer tail, and the square root balances them.
    fn single(bytes: u64, result: u64) -> DigestPlan {
        let widest = (2 * bytes * result).isqrt();
        let fold = even_folds(bytes, widest).next().unwrap_or_else(|| {
            let width = widest_row(bytes, widest);
            Fold { rows: bytes / width, width }
        });
        let tail = bytes - fold.rows * fold.width;
        DigestPlan { folds: vec![fold], tail, bytes: fold.rows * result + tail }
    }
}

fn widest_row(bytes: u64, at_most: u64) -> u64 {
    at_most.min(WIDEST_ROW).min(bytes / FEWEST_ROWS) / GRAIN * GRAIN
}

/// The folds that leave no tail and have rows at least half as wide as allowed, widest first.
fn even_folds(bytes: u64, at_most: u64) -> impl Iterator<Item = Fold> {
    let grains = widest_row(bytes, at_most) / GRAIN;
    let widths = (grains.div_ceil(2).max(1)..=grains).rev().map(|count| count * GRAIN);
    let even = widths.filter(move |&width| bytes.is_multiple_of(width));
    even.map(move |width| Fold { rows: bytes / width, width })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Every byte is read, in two launches that a device accepts.
    fn check(bytes: u64) {
        let plans = |result| {
            DigestPlan::in_page(bytes, result)
                .map(|it| it.0)
                .into_iter()
                .chain([DigestPlan::new(bytes, result)])
                .map(move |plan| (result, plan))
        };
        for (result, plan) in [32, 160].into_iter().flat_map(plans) {
            assert!(plan.folds.len() + usize::from(plan.tail > 0) <= 2, "{plan:?}");
            let mut unread = bytes - plan.tail;
            for &Fold { rows, width } in &plan.folds {
                assert!(rows > 16 && width % 16 == 0 && width <= WIDEST_ROW, "{plan:?}");
                assert_eq!(rows * width, unread, "{plan:?}");
                unread = rows * result;
                assert!(unread <= SMALL_RESULT + bytes / DigestPlan::share(result), "{plan:?}");
            }
            assert_eq!(plan.bytes, unread + plan.tail);
        }
    }

    #[test]
    fn every_small_size_is_read_whole() {
        (0..6000).for_each(check);
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(3000))]

        #[test]
        fn a_multiple_of_a_power_of_two_is_read_whole(factor in 1..5000_u64, power in 0..24) {
            check(factor << power);
        }

        #[test]
        fn any_size_is_read_whole(bytes in 0..1_u64 << 34) {
            check(bytes);
        }
    }

    #[test]
    fn activations_of_any_length_take_one_launch_in_a_page() {
        for (rows, width) in [(137, 768), (8 * 137, 768), (8192, 3072), (4099, 4096), (8192, 14336)]
        {
            let (plan, _) = DigestPlan::in_page(rows * width * 2, 32).unwrap();
            assert_eq!((plan.folds.len(), plan.tail), (1, 0), "{rows} x {width}");
        }
        assert_eq!(DigestPlan::in_page(1 << 30, 32), None);
    }

    #[test]
    fn activations_have_digests_of_a_few_kilobytes() {
        let digest = |bytes| DigestPlan::new(bytes, 32).bytes;
        assert_eq!(digest(16 * 512 * 768 * 2), 768);
        assert_eq!(digest(8192 * 4096 * 2), 4096);
        // GPT-2's logits, less one position.
        assert!(digest(1023 * 50257 * 4) < 420_000);
    }
}
