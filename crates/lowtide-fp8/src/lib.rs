//! FP8 recipes, matrix layouts and the account of a conversion. Takes plain data, never tensors.

mod account;
mod blocks;
mod engine;
mod layout;
mod recipe;
mod selection;

pub use account::Account;
pub use blocks::Blocks;
pub use engine::{Engine, Hardware};
pub use layout::{Product, Strided, Tile};
pub use recipe::Recipe;
pub use selection::{ConvertError, Layer, Obstacle, Options, Outcome, Skip, Weight, select};
