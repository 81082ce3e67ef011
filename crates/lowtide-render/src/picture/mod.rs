//! The chart as a picture. It is laid out once, as shapes, and drawn as SVG or PNG.

mod chart;
mod png;
mod samples;
mod svg;

use crate::Named;

/// In pixels from the top left.
type Point = (f32, f32);

#[derive(Clone, Copy, PartialEq)]
enum Anchor {
    Start,
    Middle,
    End,
}

enum Shape {
    Area {
        points: Vec<Point>,
        colour: u32,
        opacity: f32,
    },
    Line {
        points: Vec<Point>,
        colour: u32,
        width: f32,
        dashed: bool,
    },
    /// `at` is on the baseline.
    Text {
        at: Point,
        text: String,
        size: f32,
        colour: u32,
        anchor: Anchor,
    },
}

const DASH: [f32; 2] = [6.0, 4.0];

struct Scene {
    width: f32,
    height: f32,
    shapes: Vec<Shape>,
}

/// The chart of each file's main trace: by kind for one file, overlaid for several.
pub fn svg(files: &[Named]) -> String {
    svg::draw(&chart::lay_out(files))
}

/// The same chart as [`svg`], at two pixels to the point. None if it is too large for an image.
pub fn png(files: &[Named]) -> Option<Vec<u8>> {
    png::draw(&chart::lay_out(files))
}
