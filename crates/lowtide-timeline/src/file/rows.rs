//! JSON lists that are refused at their first row too many, before the rest is read.

use std::fmt;
use std::marker::PhantomData;

use serde::de::{Error, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};

use super::MAX_EVENTS;

const TOO_LONG: &str = "too many rows";

/// A list of at most [`MAX_EVENTS`] rows.
#[derive(Deserialize)]
#[serde(transparent, bound = "T: Deserialize<'de>")]
pub struct Rows<T>(#[serde(deserialize_with = "capped")] pub Vec<T>);

/// Reads [`Rows`] into a field.
pub fn capped<'de, D: Deserializer<'de>, T: Deserialize<'de>>(list: D) -> Result<Vec<T>, D::Error> {
    list.deserialize_seq(Capped(PhantomData))
}

/// Whether a list had too many rows.
pub fn is_too_long(error: &serde_json::Error) -> bool {
    error.to_string().starts_with(TOO_LONG)
}

struct Capped<T>(PhantomData<T>);

impl<'de, T: Deserialize<'de>> Visitor<'de> for Capped<T> {
    type Value = Vec<T>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Vec<T>, A::Error> {
        let mut rows = Vec::new();
        while let Some(row) = list.next_element()? {
            if rows.len() == MAX_EVENTS {
                return Err(A::Error::custom(TOO_LONG));
            }
            rows.push(row);
        }
        Ok(rows)
    }
}
