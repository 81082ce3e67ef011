//! The printable account of a conversion.

use std::collections::HashMap;
use std::fmt;

use lowtide_text::{Bytes, table};

use crate::selection::{Layer, Options, Outcome, Skip, Weight};

/// What became of each linear layer.
#[derive(Clone, Debug)]
pub struct Account {
    pub(crate) options: Options,
    /// In the model's order.
    pub layers: Vec<(Layer, Outcome)>,
}

/// Layers that differ only in the numbers in their names, as those of repeated blocks do.
struct Group<'a> {
    first: &'a Layer,
    outcome: &'a Outcome,
    /// The parts of the name, with `*` where the layers differ.
    parts: Vec<&'a str>,
    count: usize,
}

impl Account {
    fn converted(&self) -> impl Iterator<Item = (&Layer, &Weight, &Outcome)> {
        let converted = self.layers.iter().filter(|(_, outcome)| outcome.skip().is_none());
        converted.filter_map(|(layer, outcome)| Some((layer, layer.weight.as_ref().ok()?, outcome)))
    }

    fn groups(&self) -> Vec<Group<'_>> {
        let (mut groups, mut places) = (Vec::<Group<'_>>::new(), HashMap::new());
        for (layer, outcome) in &self.layers {
            let parts: Vec<_> = layer.label().split('.').collect();
            let words: Vec<_> =
                parts.iter().map(|&it| it.parse::<u64>().err().and(Some(it))).collect();
            let key = (words, layer.in_features, layer.out_features, outcome.words());
            let place = *places.entry(key).or_insert(groups.len());
            let Some(group) = groups.get_mut(place) else {
                groups.push(Group { first: layer, outcome, parts, count: 1 });
                continue;
            };
            group.count += 1;
            for (shown, _) in group.parts.iter_mut().zip(parts).filter(|(old, new)| *old != new) {
                *shown = "*";
            }
        }
        // What was skipped goes last, where it is still on the screen.
        groups.sort_by_key(|group| group.outcome.skip().is_some());
        groups
    }

    /// The bytes of the frozen weights with this outcome, as they were and as FP8.
    fn frozen_bytes(&self, wanted: &Outcome) -> Option<(Bytes, Bytes)> {
        let frozen = self.converted().filter(|(_, it, outcome)| it.is_frozen && *outcome == wanted);
        let sizes = frozen.map(|(layer, weight, _)| {
            let (rows, columns) = (layer.out_features, layer.in_features);
            let plain = (rows * columns) as u64 * weight.item_bytes().unwrap_or(0);
            (plain, self.options.recipe.stored_bytes(rows, columns))
        });
        let (plain, stored) = sizes.reduce(|sum, next| (sum.0 + next.0, sum.1 + next.1))?;
        Some((Bytes(plain), Bytes(stored)))
    }

    fn notes(&self) -> Vec<String> {
        let mut notes = Vec::new();
        if let Some((plain, stored)) = self.frozen_bytes(&Outcome::Stored) {
            notes.push(format!("Frozen weights went from {plain} to {stored}."));
        } else if let Some((plain, stored)) = self.frozen_bytes(&Outcome::Converted) {
            notes.push(format!(
                "store_frozen=True would take frozen weights from {plain} to {stored}."
            ));
        } else if self.options.store_frozen && self.frozen_bytes(&Outcome::Tied).is_none() {
            notes.push("No weight was stored as FP8: freeze weights before converting.".into());
        }
        for (_, weight, _) in self.converted() {
            let note = format!("On {}, {}", weight.device, weight.engine.promise());
            if !notes.contains(&note) {
                notes.push(note);
            }
        }
        let is_narrow = |(_, outcome): &(Layer, Outcome)| outcome.skip() == Some(&Skip::Narrow);
        if self.converted().next().is_none() && self.layers.iter().any(is_narrow) {
            notes.push("help: only=lambda name, layer: True picks narrow layers too".into());
        }
        notes
    }
}

impl fmt::Display for Account {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (recipe, total) = (self.options.recipe, self.layers.len());
        if total == 0 {
            return write!(
                f,
                "FP8 ({recipe}): the model has no nn.Linear, so nothing was converted"
            );
        }
        let (converted, plural) = (self.converted().count(), if total == 1 { "" } else { "s" });
        writeln!(f, "FP8 ({recipe}): converted {converted} of {total} linear layer{plural}")?;
        let rows = self.groups().into_iter().map(|Group { first, outcome, parts, count }| {
            let shape = format!("{} -> {}", first.in_features, first.out_features);
            vec![count.to_string(), parts.join("."), shape, outcome.words()]
        });
        f.write_str(&table(rows, &[0]))?;
        self.notes().iter().try_for_each(|note| write!(f, "\n{note}"))
    }
}
