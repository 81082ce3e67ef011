//! Shapes as SVG.

use super::{Anchor, DASH, Point, Scene, Shape};
use crate::palette::{PAPER, css};
use crate::words::escape;

pub(super) fn draw(scene: &Scene) -> String {
    let Scene { width, height, .. } = scene;
    let elements: Vec<_> = scene.shapes.iter().map(element).collect();
    format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{width}\" height=\"{height}\" \
         viewBox=\"0 0 {width} {height}\" font-family=\"system-ui, DejaVu Sans, sans-serif\">\n\
         <rect width=\"100%\" height=\"100%\" fill=\"{}\"/>\n{}\n</svg>\n",
        css(PAPER),
        elements.join("\n")
    )
}

fn element(shape: &Shape) -> String {
    match shape {
        Shape::Area { points, colour, opacity } => format!(
            r#"<polygon points="{}" fill="{}" fill-opacity="{opacity}"/>"#,
            list(points),
            css(*colour)
        ),
        Shape::Line { points, colour, width, dashed } => {
            let dash = dashed.then(|| format!(r#" stroke-dasharray="{} {}""#, DASH[0], DASH[1]));
            format!(
                r#"<polyline points="{}" fill="none" stroke="{}" stroke-width="{width}"{}/>"#,
                list(points),
                css(*colour),
                dash.unwrap_or_default()
            )
        }
        Shape::Text { at: (x, y), text, size, colour, anchor } => {
            let anchor = match anchor {
                Anchor::Start => "start",
                Anchor::Middle => "middle",
                Anchor::End => "end",
            };
            let (fill, text) = (css(*colour), escape(text));
            let style = format!(r#"font-size="{size}" fill="{fill}" text-anchor="{anchor}""#);
            format!(r#"<text x="{x:.1}" y="{y:.1}" {style}>{text}</text>"#)
        }
    }
}

fn list(points: &[Point]) -> String {
    points.iter().map(|(x, y)| format!("{x:.1},{y:.1}")).collect::<Vec<_>>().join(" ")
}
