//! Memory at every event, under additions to ranges of events.

/// A segment tree of maxima. Each node's maximum includes what was added to its whole range.
pub(super) struct Skyline {
    leaves: usize,
    highest: Vec<i64>,
    added: Vec<i64>,
}

impl Skyline {
    pub fn new(heights: impl ExactSizeIterator<Item = i64>) -> Skyline {
        let leaves = heights.len().next_power_of_two();
        let mut highest = vec![0; leaves];
        highest.extend(heights);
        highest.resize(2 * leaves, i64::MIN / 2);
        for node in (1..leaves).rev() {
            highest[node] = highest[2 * node].max(highest[2 * node + 1]);
        }
        Skyline { leaves, highest, added: vec![0; 2 * leaves] }
    }

    /// Adds `bytes` to the events `from..to`.
    pub fn add(&mut self, from: u32, to: u32, bytes: i64) {
        if from >= to || bytes == 0 {
            return;
        }
        let (first, last) = (from as usize + self.leaves, to as usize + self.leaves - 1);
        let (mut left, mut right) = (first, last + 1);
        while left < right {
            for (is_edge, node) in [(left & 1 == 1, left), (right & 1 == 1, right - 1)] {
                if is_edge {
                    self.highest[node] += bytes;
                    self.added[node] += bytes;
                }
            }
            (left, right) = (left.div_ceil(2), right / 2);
        }
        let (mut left, mut right) = (first / 2, last / 2);
        while left > 0 {
            self.refresh(left);
            if right != left {
                self.refresh(right);
            }
            (left, right) = (left / 2, right / 2);
        }
    }

    fn refresh(&mut self, node: usize) {
        self.highest[node] =
            self.added[node] + self.highest[2 * node].max(self.highest[2 * node + 1]);
    }

    pub fn peak(&self) -> i64 {
        self.highest[1]
    }

    /// The summed excess over `limit`. It may stop counting once that passes `enough`.
    pub fn excess(&self, limit: i64, enough: i64) -> i64 {
        self.excess_under(1, limit, enough)
    }

    fn excess_under(&self, node: usize, limit: i64, enough: i64) -> i64 {
        let over = self.highest[node] - limit;
        if over <= 0 || over > enough || node >= self.leaves {
            return over.max(0);
        }
        let limit = limit - self.added[node];
        let left = self.excess_under(2 * node, limit, enough);
        left + if left > enough { 0 } else { self.excess_under(2 * node + 1, limit, enough - left) }
    }

    /// An event above `level`, or the highest event. Each bit of `turns` decides one fork.
    pub fn event_above(&self, mut level: i64, mut turns: u64) -> u32 {
        level = level.min(self.peak() - 1);
        let mut node = 1;
        while node < self.leaves {
            level -= self.added[node];
            let preferred = 2 * node + (turns & 1) as usize;
            node = if self.highest[preferred] > level { preferred } else { preferred ^ 1 };
            turns >>= 1;
        }
        (node - self.leaves) as u32
    }
}
