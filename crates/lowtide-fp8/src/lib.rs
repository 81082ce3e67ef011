//! FP8 recipes, matrix layouts and the account of a conversion.
