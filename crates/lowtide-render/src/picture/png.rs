//! Shapes as PNG. The font is built in, since the machines that train often have none.

use tiny_skia::{Color, FillRule, Paint, Path, PathBuilder, Pixmap, Stroke, StrokeDash, Transform};
use ttf_parser::{Face, OutlineBuilder};

use super::{Anchor, DASH, Point, Scene, Shape};

const SCALE: f32 = 2.0;

pub(super) fn draw(scene: &Scene) -> Option<Vec<u8>> {
    let face = Face::parse(dejavu::sans::regular(), 0).ok()?;
    let mut pixmap = Pixmap::new((scene.width * SCALE) as u32, (scene.height * SCALE) as u32)?;
    pixmap.fill(Color::WHITE);
    let scale = Transform::from_scale(SCALE, SCALE);
    for shape in &scene.shapes {
        match shape {
            Shape::Area { points, colour, opacity } => {
                let Some(path) = polyline(points) else { continue };
                pixmap.fill_path(&path, &paint(*colour, *opacity), FillRule::Winding, scale, None);
            }
            Shape::Line { points, colour, width, dashed } => {
                let Some(path) = polyline(points) else { continue };
                let dash = StrokeDash::new(DASH.into(), 0.0).filter(|_| *dashed);
                let stroke = Stroke { width: *width, dash, ..Stroke::default() };
                pixmap.stroke_path(&path, &paint(*colour, 1.0), &stroke, scale, None);
            }
            Shape::Text { at: (x, y), text, size, colour, anchor } => {
                let Some((path, advance)) = outline(&face, text) else { continue };
                let unit = size / f32::from(face.units_per_em());
                let shift = match anchor {
                    Anchor::Start => 0.0,
                    Anchor::Middle => advance / 2.0,
                    Anchor::End => advance,
                };
                let place = scale.pre_translate(x - shift * unit, *y).pre_scale(unit, -unit);
                pixmap.fill_path(&path, &paint(*colour, 1.0), FillRule::Winding, place, None);
            }
        }
    }
    pixmap.encode_png().ok()
}

fn paint(colour: u32, opacity: f32) -> Paint<'static> {
    let [_, red, green, blue] = colour.to_be_bytes();
    let mut paint = Paint::default();
    paint.set_color_rgba8(red, green, blue, (opacity * 255.0) as u8);
    paint
}

fn polyline(points: &[Point]) -> Option<Path> {
    let (&(x, y), rest) = points.split_first()?;
    let mut path = PathBuilder::new();
    path.move_to(x, y);
    rest.iter().for_each(|&(x, y)| path.line_to(x, y));
    path.finish()
}

/// The glyphs of `text` side by side, and their width, in the font's units.
fn outline(face: &Face, text: &str) -> Option<(Path, f32)> {
    let mut pen = Pen { path: PathBuilder::new(), x: 0.0 };
    for character in text.chars() {
        let glyph = face.glyph_index(character).unwrap_or_default();
        face.outline_glyph(glyph, &mut pen);
        pen.x += f32::from(face.glyph_hor_advance(glyph).unwrap_or(0));
    }
    Some((pen.path.finish()?, pen.x))
}

struct Pen {
    path: PathBuilder,
    x: f32,
}

impl OutlineBuilder for Pen {
    fn move_to(&mut self, x: f32, y: f32) {
        self.path.move_to(self.x + x, y);
    }

    fn line_to(&mut self, x: f32, y: f32) {
        self.path.line_to(self.x + x, y);
    }

    fn quad_to(&mut self, x1: f32, y1: f32, x: f32, y: f32) {
        self.path.quad_to(self.x + x1, y1, self.x + x, y);
    }

    fn curve_to(&mut self, x1: f32, y1: f32, x2: f32, y2: f32, x: f32, y: f32) {
        self.path.cubic_to(self.x + x1, y1, self.x + x2, y2, self.x + x, y);
    }

    fn close(&mut self) {
        self.path.close();
    }
}
