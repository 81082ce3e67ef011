//! The views that can be written to a file.

use std::path::Path;

use crate::{Named, page, png, svg};

/// A page or a picture.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Medium {
    /// See [`page`].
    Page,
    /// See [`svg`].
    Svg,
    /// See [`png`].
    Png,
}

impl Medium {
    /// The one that a file's name asks for.
    pub fn of(path: &Path) -> Option<Medium> {
        match &*path.extension()?.to_string_lossy().to_lowercase() {
            "html" | "htm" => Some(Medium::Page),
            "svg" => Some(Medium::Svg),
            "png" => Some(Medium::Png),
            _ => None,
        }
    }

    /// Why nothing is written to a file of this name, if it promises a format that lowtide lacks.
    pub fn obstacle(path: &Path) -> Option<String> {
        const FOREIGN: [&str; 7] = ["pdf", "jpg", "jpeg", "gif", "webp", "gz", "zip"];
        let ending = path.extension()?.to_string_lossy().to_lowercase();
        FOREIGN.contains(&&*ending).then(|| {
            format!(
                "lowtide does not write .{ending} files, such as {}\nhelp: end the name with .html, \
                 .svg, .png or .lowtide",
                path.display()
            )
        })
    }

    /// The file's contents. None if they are too large for an image.
    pub fn render(self, files: &[Named]) -> Option<Vec<u8>> {
        match self {
            Medium::Page => Some(page(files).into_bytes()),
            Medium::Svg => Some(svg(files).into_bytes()),
            Medium::Png => png(files),
        }
    }
}
