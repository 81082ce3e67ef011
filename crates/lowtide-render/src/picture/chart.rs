//! The layout of the chart.

use lowtide_text::Bytes;
use lowtide_timeline::{Kind, Level, Peaks, Trace};

use super::samples::{Band, Samples, sample};
use super::{Anchor, Point, Scene, Shape};
use crate::palette::{self, ALARM, CACHED, FAINT_INK, GRID, INK, KINDS};
use crate::{Named, words};

const WIDTH: f32 = 1160.0;
const LEFT: f32 = 84.0;
const RIGHT: f32 = WIDTH - 156.0;
const PLOT_HEIGHT: f32 = 400.0;
const ROW: f32 = 22.0;
const SMALL: f32 = 13.0;
/// A generous mean width of a character, as a share of the font's size.
const CHARACTER: f32 = 0.6;
/// A mark is left out if it is more than so many times the peak, as an `auto` limit may be.
const MARK_REACH: u64 = 5;

struct Chart {
    shapes: Vec<Shape>,
    top: f32,
    /// The bytes at the top of the plot.
    ceiling: f32,
}

struct Series<'a> {
    name: &'a str,
    trace: &'a Trace,
    peaks: Peaks,
    /// A budget's limit and plain peak, if they are near enough to be drawn.
    marks: Vec<(u64, &'a str)>,
    samples: Samples<'a>,
}

pub(super) fn lay_out(files: &[Named]) -> Scene {
    let files = &words::shortened(files)[..];
    let series = files.iter().filter_map(|&Named { name, timeline }| {
        let trace = timeline.main_trace()?;
        let samples = sample(trace, &timeline.labels, (RIGHT - LEFT) as usize);
        let peaks = trace.peaks();
        let marks = timeline.budget_of(trace).into_iter().flat_map(|budget| &budget.marks);
        let marks =
            marks.filter(|(_, bytes)| files.len() == 1 && bytes / MARK_REACH <= peaks.reserved);
        let marks = marks.map(|(name, bytes)| (*bytes, &**name)).collect();
        Some(Series { name, trace, peaks, marks, samples })
    });
    let series: Vec<_> = series.collect();
    let marks = series.iter().flat_map(|series| &series.marks).map(|&(bytes, _)| bytes);
    let highest = marks.chain(series.iter().map(|it| it.peaks.reserved)).fold(1024, u64::max);
    let mut chart = Chart { shapes: Vec::new(), top: 16.0, ceiling: highest as f32 * 1.08 };
    for line in words::headlines(files).iter().flat_map(|headline| words::wrap(headline, 108)) {
        chart.top += 25.0;
        chart.text((24.0, chart.top), &line, 17.0, INK, Anchor::Start);
    }
    if let [file] = files {
        chart.top += ROW;
        let source =
            format!("{}: {}", words::tail(file.name, 90), words::origin(file.timeline.origin));
        chart.text((24.0, chart.top), &source, SMALL, FAINT_INK, Anchor::Start);
    }
    chart.top += 1.8 * ROW;
    chart.text((LEFT - 8.0, chart.top - 10.0), "memory", SMALL, FAINT_INK, Anchor::End);
    chart.grid(highest);
    let bottom = match &series[..] {
        [only] if files.len() == 1 => chart.by_kind(only),
        all => chart.overlay(all),
    };
    Scene { width: WIDTH, height: bottom + ROW, shapes: chart.shapes }
}

fn x(position: f32) -> f32 {
    LEFT + position * (RIGHT - LEFT)
}

/// A step between ticks that is round in binary units, and gives at most eight of them.
fn tick_step(highest: u64) -> u64 {
    highest.div_ceil(8).next_power_of_two()
}

impl Chart {
    fn y(&self, bytes: u64) -> f32 {
        self.top + PLOT_HEIGHT * (1.0 - bytes as f32 / self.ceiling)
    }

    fn text(&mut self, at: Point, text: &str, size: f32, colour: u32, anchor: Anchor) {
        self.shapes.push(Shape::Text { at, text: words::plain(text), size, colour, anchor });
    }

    fn line(&mut self, points: Vec<Point>, colour: u32, width: f32, dashed: bool) {
        self.shapes.push(Shape::Line { points, colour, width, dashed });
    }

    fn area(&mut self, mut points: Vec<Point>, colour: u32, opacity: f32) {
        points.extend([(RIGHT, self.y(0)), (LEFT, self.y(0))]);
        self.shapes.push(Shape::Area { points, colour, opacity });
    }

    /// A staircase through the samples.
    fn steps(&self, samples: &Samples, bytes: impl Fn(&Level) -> u64) -> Vec<Point> {
        let mut points: Vec<Point> = Vec::new();
        for (position, level) in &samples.levels {
            let (x, y) = (x(*position), self.y(bytes(level)));
            match points.last().copied() {
                Some((_, before)) if (before - y).abs() < 0.05 => {}
                Some((_, before)) => points.extend([(x, before), (x, y)]),
                None => points.push((x, y)),
            }
        }
        points.extend(points.last().map(|&(_, y)| (RIGHT, y)));
        points
    }

    fn grid(&mut self, highest: u64) {
        for bytes in (0..=self.ceiling as u64).step_by(tick_step(highest) as usize) {
            let y = self.y(bytes);
            self.line(vec![(LEFT, y), (RIGHT, y)], GRID, 1.0, false);
            let label = Bytes(bytes).to_string().replace(".00 ", " ").replace(".0 ", " ");
            self.text((LEFT - 8.0, y + 4.0), &label, 12.0, FAINT_INK, Anchor::End);
        }
    }

    /// Returns the lowest baseline.
    fn by_kind(&mut self, series: &Series) -> f32 {
        let samples = &series.samples;
        let reserved = self.steps(samples, |level| level.reserved);
        self.area(reserved.clone(), CACHED, 1.0);
        let present =
            |kind: &Kind| samples.levels.iter().any(|(_, it)| it.by_kind[*kind as usize] > 0);
        let kinds: Vec<_> = Kind::ALL.into_iter().filter(present).collect();
        for &kind in kinds.iter().rev() {
            let stacked = self.steps(samples, |level| level.by_kind[..=kind as usize].iter().sum());
            self.area(stacked, KINDS[kind as usize], 1.0);
        }
        self.line(reserved, FAINT_INK, 1.5, false);
        let peaks =
            [(series.peaks.reserved, "reserved", FAINT_INK), (series.peaks.active, "active", INK)];
        let marks = series.marks.iter().map(|&(bytes, name)| (bytes, name, ALARM));
        self.mark_peaks(peaks.into_iter().chain(marks).collect());
        self.mark_refusals(samples, ALARM);

        let base = self.y(0);
        for Band { start, end, names, .. } in samples.bands() {
            let (left, width) = (x(start), x(end) - x(start));
            self.line(vec![(left, base), (left, base + 7.0)], FAINT_INK, 1.0, false);
            let fits = |text: &String| text.chars().count() as f32 * 11.0 * CHARACTER < width;
            let short = names.first().map(|first| format!("{first}…"));
            if let Some(text) =
                short.and_then(|short| [names.join(", "), short].into_iter().find(fits))
            {
                self.text(
                    (left + width / 2.0, base + 17.0),
                    &text,
                    11.0,
                    FAINT_INK,
                    Anchor::Middle,
                );
            }
        }
        let row = base + 2.2 * ROW;
        let name = |kind: Kind| if kinds == [Kind::Other] { "active" } else { kind.name() };
        let entries = kinds.iter().map(|&kind| (name(kind), KINDS[kind as usize]));
        let mut left = LEFT;
        for (name, colour) in entries.chain([("cached", CACHED)]) {
            self.line(vec![(left, row - 4.5), (left + 12.0, row - 4.5)], colour, 12.0, false);
            self.text((left + 18.0, row), name, SMALL, INK, Anchor::Start);
            left += 36.0 + name.len() as f32 * SMALL * CHARACTER;
        }
        let axis = match series.trace.events.len() - series.trace.opening {
            n_events if series.trace.has_history() => {
                format!("time, as {n_events} events in order →")
            }
            _ => "one moment: there is no trace".into(),
        };
        self.text((RIGHT, row), &axis, SMALL, FAINT_INK, Anchor::End);
        row
    }

    /// Returns the lowest baseline.
    fn overlay(&mut self, all: &[Series]) -> f32 {
        let mut row = self.y(0) + ROW;
        let axis = "time, as each recording's events from first to last →";
        self.text((RIGHT, row), axis, SMALL, FAINT_INK, Anchor::End);
        self.text((LEFT, row), "solid: active, dashed: reserved", SMALL, FAINT_INK, Anchor::Start);
        for (index, series) in all.iter().enumerate() {
            let colour = palette::file(index);
            let active = self.steps(&series.samples, |level| level.active);
            self.area(active.clone(), colour, 0.16);
            self.line(active, colour, 1.5, false);
            self.line(self.steps(&series.samples, |level| level.reserved), colour, 1.5, true);
            self.mark_refusals(&series.samples, colour);
            row += ROW;
            self.line(vec![(LEFT, row - 4.5), (LEFT + 12.0, row - 4.5)], colour, 12.0, false);
            let label = format!(
                "{} ({}): {} active, {} reserved",
                words::tail(series.name, 70),
                series.trace.device,
                Bytes(series.peaks.active),
                Bytes(series.peaks.reserved)
            );
            self.text((LEFT + 18.0, row), &label, SMALL, INK, Anchor::Start);
        }
        let peaks = all
            .iter()
            .enumerate()
            .map(|(index, it)| (it.peaks.active, "peak", palette::file(index)));
        self.mark_peaks(peaks.collect());
        row
    }

    /// Thin lines at some bytes, each with its word and colour. The labels keep clear of each other.
    fn mark_peaks(&mut self, mut peaks: Vec<(u64, &str, u32)>) {
        peaks.sort_by_key(|&(bytes, ..)| std::cmp::Reverse(bytes));
        let mut baseline = 0.0f32;
        for (bytes, word, colour) in peaks {
            let y = self.y(bytes);
            self.line(vec![(LEFT, y), (RIGHT + 4.0, y)], colour, 0.6, false);
            baseline = (y + 4.0).max(baseline + 15.0);
            let label = format!("{} {word}", Bytes(bytes));
            self.text((RIGHT + 8.0, baseline), &label, 12.0, colour, Anchor::Start);
        }
    }

    fn mark_refusals(&mut self, samples: &Samples, colour: u32) {
        for &position in &samples.refusals {
            self.line(vec![(x(position), self.top), (x(position), self.y(0))], colour, 1.0, true);
        }
        if let Some(&first) = samples.refusals.first() {
            let (shift, anchor) =
                if first > 0.15 { (-5.0, Anchor::End) } else { (5.0, Anchor::Start) };
            self.text((x(first) + shift, self.top + 10.0), "out of memory", SMALL, colour, anchor);
        }
    }
}
