//! How a linear layer's three matrix products are rounded.
//!
//! Backward multiplies the gradient by the very codes that forward used, so no input is saved in
//! high precision or rounded twice. Row scales then lie along the axis that is summed over, where
//! no kernel can apply them. They are folded into the gradient before that is rounded.

use std::fmt;
use std::str::FromStr;

use lowtide_codec::fp8::{Format, Scaling};

use crate::selection::ConvertError;

/// Which elements share a scale, and the formats that go with that.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Recipe {
    /// One scale for each tensor.
    Tensorwise,
    /// One scale for each token and each output feature.
    Rowwise,
}

impl Recipe {
    /// The format of inputs and weights.
    pub const FORWARD_FORMAT: Format = Format::E4M3;

    /// A whole gradient needs the range of E5M2. One row does not, and gets the extra bit.
    pub fn gradient_format(self) -> Format {
        match self {
            Recipe::Tensorwise => Format::E5M2,
            Recipe::Rowwise => Format::E4M3,
        }
    }

    /// Of an operand whose rows run along the axis that is summed over.
    pub fn scaling(self) -> Scaling {
        match self {
            Recipe::Tensorwise => Scaling::Tensor,
            Recipe::Rowwise => Scaling::Rows,
        }
    }

    /// The bytes of a matrix's codes and scales.
    pub fn stored_bytes(self, rows: usize, columns: usize) -> u64 {
        (rows * columns + size_of::<f32>() * self.scaling().count(rows, columns)) as u64
    }

    fn name(self) -> &'static str {
        match self {
            Recipe::Tensorwise => "tensorwise",
            Recipe::Rowwise => "rowwise",
        }
    }
}

impl FromStr for Recipe {
    type Err = ConvertError;

    fn from_str(name: &str) -> Result<Recipe, ConvertError> {
        let mut known = [Recipe::Tensorwise, Recipe::Rowwise].into_iter();
        known.find(|it| it.name() == name).ok_or_else(|| ConvertError::UnknownRecipe(name.into()))
    }
}

impl fmt::Display for Recipe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
