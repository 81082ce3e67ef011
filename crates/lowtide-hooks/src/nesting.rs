//! Pairs each taking of the interpreter's lock with the release that began the same op.
//!
//! Counting would not do: an op that borrows the lock for a moment, to run a hook or to touch a
//! reference count, gives it back by the same call that starts an op. But a true pair is made from
//! one function, so at about one depth of the machine stack, and all that is inside it lies deeper.

const MOST_NESTED: usize = 32;
/// The two calls of a pair are nearer than this on the stack.
const SAME_FRAME: usize = 512;

/// The ops that one thread is inside. Stacks grow down.
pub(crate) struct Nesting {
    /// The stack address of each release, and the serial of the next allocation then.
    releases: [(usize, u64); MOST_NESTED],
    len: usize,
}

impl Nesting {
    pub const fn new() -> Nesting {
        Nesting { releases: [(0, 0); MOST_NESTED], len: 0 }
    }

    /// Returns whether this release is inside an op.
    pub fn release(&mut self, address: usize, serial: u64) -> bool {
        self.len = self.releases[..self.len].partition_point(|release| release.0 > address);
        let is_nested = self.len > 0;
        if let Some(slot) = self.releases.get_mut(self.len) {
            *slot = (address, serial);
            self.len += 1;
        }
        is_nested
    }

    /// Returns the serial with which the op that ends here began.
    pub fn take(&mut self, address: usize) -> Option<u64> {
        let distance = |index: &usize| self.releases[*index].0.abs_diff(address);
        self.len = (0..self.len).min_by_key(distance).filter(|it| distance(it) < SAME_FRAME)?;
        Some(self.releases[self.len].1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_borrowed_lock_does_not_start_an_op() {
        let mut nesting = Nesting::new();
        assert!(!nesting.release(9000, 1));
        assert!(nesting.release(5000, 2));
        assert!(nesting.release(4800, 3), "the inner op borrows the lock");
        assert_eq!(nesting.take(5040), Some(2));
        assert!(nesting.release(7000, 4), "the outer op has finished with its hook");
        assert!(nesting.release(6800, 5));
        assert_eq!(nesting.take(6840), Some(5));
        assert_eq!(nesting.take(8960), Some(1));
        assert_eq!(nesting.take(9000), None);
    }
}
