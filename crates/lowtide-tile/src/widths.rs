//! Tells logits from hidden layers, by the widths that a step's ops have had.

use rustc_hash::FxHashSet;

/// Narrower rows are never deferred.
pub const NARROWEST: u64 = 256;
/// With no other evidence, a product makes logits if it is this wide, and widens this much.
const WIDE: u64 = 2000;
const WIDENING: u64 = 8;
/// Or else if it is this many times as wide as any that a product has summed over.
const OUTLYING: u64 = 32;
/// No MLP narrows its middle as much as this.
const NARROWING: u64 = 32;

/// What a product's result is to its model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// A loss will read it.
    Logits,
    /// Another product will narrow it again.
    Middle,
    /// It will be added to that of the layer beside it, as in LoRA.
    Adapter,
}

/// See the module's description.
#[derive(Default)]
pub struct Widths {
    /// Those that a product has summed over.
    inner: FxHashSet<u64>,
    widest_inner: u64,
    /// The inner size and the width of the last two products.
    last: [(u64, u64); 2],
    /// The rows of embedding tables.
    vocabularies: FxHashSet<u64>,
    /// Those that a loss has normalized.
    losses: FxHashSet<u64>,
    /// Those that are of no use to defer.
    ruled_out: FxHashSet<u64>,
}

impl Widths {
    /// An embedding table has so many `rows`.
    pub fn note_vocabulary(&mut self, rows: u64) {
        self.vocabularies.insert(rows);
    }

    /// A log-softmax runs on rows of this `width`.
    pub fn note_loss(&mut self, width: u64) -> Option<Role> {
        self.losses.insert(width);
        (!self.ruled_out.contains(&width)).then_some(Role::Logits)
    }

    /// Tensors of this `width` are not to be deferred again.
    pub fn rule_out(&mut self, width: u64) {
        self.ruled_out.insert(width);
    }

    /// A product sums over `inner` elements, and makes rows of `width`.
    pub fn note_product(&mut self, inner: u64, width: u64) -> Option<Role> {
        self.inner.insert(inner);
        self.widest_inner = self.widest_inner.max(inner);
        let is_known = self.is_known(width);
        let [layer, down] = self.last;
        self.last = [down, (inner, width)];
        // A quantized layer has no product of its own.
        let is_adapter =
            down.1 == inner && (layer == (down.0, width) || down.0 >= NARROWING * inner);
        let is_outlier = width >= WIDE.max(WIDENING * inner).max(2 * self.widest_inner)
            || width >= OUTLYING * self.widest_inner;
        let is_logits = match self.inner.contains(&width) {
            true => self.losses.contains(&width) && width >= 2 * WIDENING * inner,
            false => is_known || (is_outlier && !is_adapter),
        };
        let widens = width >= NARROWEST.max(2 * inner) && !self.ruled_out.contains(&width);
        widens.then_some(match (is_logits, is_adapter) {
            (true, _) => Role::Logits,
            (false, true) => Role::Adapter,
            (false, false) => Role::Middle,
        })
    }

    /// What rows of this width are, whatever has made them.
    pub fn role_of(&self, width: u64) -> Option<Role> {
        let is_other = self.inner.contains(&width) || self.ruled_out.contains(&width);
        (self.is_known(width) && !is_other).then_some(Role::Logits)
    }

    fn is_known(&self, width: u64) -> bool {
        self.vocabularies.contains(&width) || self.losses.contains(&width)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_head_of_a_language_model_makes_logits() {
        let mut widths = Widths::default();
        widths.note_vocabulary(32_000);
        // A table of positions is as long as the model is wide.
        widths.note_vocabulary(4096);
        let mut layer = |inner, width| {
            [(inner, width), (inner, 256), (256, width)].map(|it| widths.note_product(it.0, it.1))
        };
        assert_eq!(layer(4096, 4096), [None, None, Some(Role::Adapter)]);
        assert_eq!(layer(4096, 14_336), [Some(Role::Middle), None, Some(Role::Adapter)]);
        assert_eq!(layer(14_336, 4096), [None, None, Some(Role::Adapter)]);
        assert_eq!(widths.note_product(4096, 32_000), Some(Role::Logits));
    }
}
