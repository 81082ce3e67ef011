//! Finds the logits among a step's ops, by their kinds and shapes.

use lowtide_ops::calls::{self, Normalizing};
use lowtide_tape::{Backend, Maker, Makers, Shaping};
use lowtide_text::Logits;
use rustc_hash::FxHashSet;

/// With no other evidence, a product is a model's head if it is this wide, and widens this much.
const WIDE: u64 = 1 << 14;
const WIDENING: u64 = 32;

/// The makers of logits and of what is derived from them, and the largest logits' shape.
#[derive(Default)]
pub(crate) struct Found {
    pub makers: FxHashSet<u32>,
    pub largest: Option<Logits>,
}

/// Looks at the makers that have run after the clock said `since`. Logits are the input of a cross
/// entropy or of a last softmax. If the step never came to that, they are a product that is as wide
/// as one of the `vocabularies`, or as an earlier step's loss.
pub(crate) fn find<B: Backend>(
    makers: &Makers,
    backend: &B,
    since: u64,
    vocabularies: &[u64],
) -> Found {
    let normalizing = |it: &Maker| calls::normalizing(&backend.describe(it.site).op);
    let large = || (0..).zip(makers.all()).filter(|it| it.1.shape.elements > 0);
    let losses = large().filter(|it| normalizing(it.1) == Some(Normalizing::Loss));
    let known: FxHashSet<u64> =
        losses.map(|it| it.1.shape.width).chain(vocabularies.iter().copied()).collect();
    let mut ops: Vec<(u32, &Maker)> = large().filter(|it| it.1.clock > since).collect();
    ops.sort_by_key(|it| it.1.clock);
    // Such a width belongs to a hidden layer.
    let hidden: FxHashSet<u64> = (ops.iter().map(|it| it.1.shape))
        .flat_map(|shape| match shape.shaping {
            Shaping::Product(inner) => {
                let is_plain = shape.width < inner * WIDENING && !known.contains(&shape.width);
                [Some(inner), is_plain.then_some(shape.width)]
            }
            _ => [None, None],
        })
        .flatten()
        .collect();

    let mut found = Found::default();
    // Each run begins with an op that mixes features, and lasts until the next.
    for run in ops.chunk_by(|_, next| next.1.shape.shaping == Shaping::Follows) {
        let (first, is_last) = (run[0].1, run.last().map(|it| it.0) == ops.last().map(|it| it.0));
        let is_product = matches!(first.shape.shaping, Shaping::Product(_));
        let loss = run.iter().map(|it| it.1).find(|it| match normalizing(it) {
            Some(Normalizing::Softmax) => {
                is_last && is_product && it.shape.elements == first.shape.elements
            }
            kind => kind.is_some(),
        });
        let is_head = matches!(first.shape.shaping, Shaping::Product(inner) if {
            let width = first.shape.width;
            width > inner && !hidden.contains(&width) && (known.contains(&width) || width >= WIDE)
        });
        let Some(shape) = loss.or(is_head.then_some(first)).map(|it| it.shape) else { continue };
        let is_alike = |it: &Maker| match it.shape.shaping {
            Shaping::Mixes => true,
            _ => (shape.elements / 2..=shape.elements * 2).contains(&it.shape.elements),
        };
        found.makers.extend(run.iter().filter(|it| is_alike(it.1)).map(|it| it.0));
        // Only the rows of a product can be taken a few at a time.
        let (rows, width) = (first.shape.elements / first.shape.width.max(1), first.shape.width);
        let is_larger = found.largest.as_ref().is_none_or(|it| it.rows * it.width < rows * width);
        if is_product && is_alike(first) && is_larger {
            let head = backend.module_name(first.site.module);
            found.largest =
                Some(Logits { rows, width, head, is_whole: first.earlier_clock <= since });
        }
    }
    found
}
