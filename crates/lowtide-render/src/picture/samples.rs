//! A trace thinned to what a picture's width can show, with no peak lost.

use lowtide_timeline::{Action, Labels, Level, Trace};

/// Positions are shares of the trace's length, from 0 to 1.
pub struct Samples<'a> {
    /// Each level lasts until the next. It has the most active, and the most reserved, of its span.
    pub levels: Vec<(f32, Level)>,
    phases: Vec<(f32, &'a str)>,
    pub refusals: Vec<f32>,
}

/// A phase, or a run of phases that are each too short to name.
pub struct Band<'a> {
    pub start: f32,
    pub end: f32,
    pub names: Vec<&'a str>,
    narrow: bool,
}

const NARROW_PHASE: f32 = 0.025;
const MAX_NAMES: usize = 8;

impl<'a> Samples<'a> {
    pub fn bands(&self) -> Vec<Band<'a>> {
        let mut bands: Vec<Band> = Vec::new();
        let ends = self.phases.iter().skip(1).map(|&(end, _)| end).chain([1.0]);
        for (&(start, name), end) in self.phases.iter().zip(ends) {
            let narrow = end - start < NARROW_PHASE;
            let shared = bands.pop_if(|last| narrow && last.narrow);
            let mut band = shared.unwrap_or(Band { start, end, names: Vec::new(), narrow });
            if !name.is_empty() && !band.names.contains(&name) && band.names.len() < MAX_NAMES {
                band.names.push(name);
            }
            bands.push(Band { end, ..band });
        }
        bands
    }
}

pub fn sample<'a>(trace: &Trace, labels: &'a Labels, columns: usize) -> Samples<'a> {
    let first = trace.first_moment();
    let n_moments = trace.events.len().saturating_sub(first).max(1);
    let mut samples = Samples { levels: Vec::new(), phases: Vec::new(), refusals: Vec::new() };
    let mut last_column = None;
    for (event, level) in trace.moments() {
        let position = (event - first) as f32 / n_moments as f32;
        let column = Some((event - first) * columns / n_moments);
        match samples.levels.last_mut().filter(|_| column == last_column) {
            Some((_, kept)) => {
                let fuller = if level.active > kept.active { level } else { *kept };
                *kept = Level { reserved: kept.reserved.max(level.reserved), ..fuller };
            }
            None => samples.levels.push((position, level)),
        }
        last_column = column;
        match trace.events[event].action {
            Action::Phase(name) => samples.phases.push((position, labels.text(name))),
            Action::Refuse(_) if samples.refusals.last() < Some(&(position - 1e-3)) => {
                samples.refusals.push(position);
            }
            _ => {}
        }
    }
    samples
}
