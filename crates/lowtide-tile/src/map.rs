//! Which rows of other matrices make up a matrix.

use std::ops::Range;

/// Consecutive rows that come from consecutive rows of one source.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Run {
    /// The first of them.
    pub to: u64,
    /// An index among the sources.
    pub source: usize,
    /// The first of the source's.
    pub from: u64,
    /// How many there are.
    pub length: u64,
}

/// Runs in order. A row that is in none of them is zeros.
#[derive(Clone, Debug, Default)]
pub struct RowMap {
    rows: u64,
    runs: Vec<Run>,
}

/// From the source and the row there of each row.
impl FromIterator<Option<(usize, u64)>> for RowMap {
    fn from_iter<I: IntoIterator<Item = Option<(usize, u64)>>>(origins: I) -> RowMap {
        let mut map = RowMap::default();
        for origin in origins {
            let to = map.rows;
            map.rows += 1;
            let Some((source, from)) = origin else { continue };
            let continues = |it: &&mut Run| {
                (it.to + it.length, it.source, it.from + it.length) == (to, source, from)
            };
            match map.runs.last_mut().filter(continues) {
                Some(run) => run.length += 1,
                None => map.runs.push(Run { to, source, from, length: 1 }),
            }
        }
        map
    }
}

impl RowMap {
    /// How many rows it makes.
    pub fn rows(&self) -> u64 {
        self.rows
    }

    /// Whether neighbouring rows often come from far back in their source, as in a shuffle.
    pub(crate) fn is_scattered(&self) -> bool {
        let goes_back = |it: &&[Run]| it[0].source == it[1].source && it[1].from < it[0].from;
        self.runs.windows(2).filter(goes_back).count() as u64 > self.rows / 16
    }

    /// The parts of its runs that lie in `rows`, counted from the start of that range.
    pub fn runs_in(&self, rows: Range<u64>) -> impl Iterator<Item = Run> + '_ {
        let first = self.runs.partition_point(|run| run.to + run.length <= rows.start);
        self.runs[first..].iter().take_while(move |run| run.to < rows.end).map(move |run| {
            let (start, end) = (run.to.max(rows.start), (run.to + run.length).min(rows.end));
            let (to, from) = (start - rows.start, run.from + start - run.to);
            Run { to, source: run.source, from, length: end - start }
        })
    }
}
