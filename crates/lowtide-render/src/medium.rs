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

    /// The file's contents. None if they are too large for an image.
    pub fn render(self, files: &[Named]) -> Option<Vec<u8>> {
        match self {
            Medium::Page => Some(page(files).into_bytes()),
            Medium::Svg => Some(svg(files).into_bytes()),
            Medium::Png => png(files),
        }
    }
}
