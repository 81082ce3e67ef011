//! Decides what becomes of each linear layer, before any is touched.

use std::collections::HashMap;

use crate::account::Account;
use crate::engine::Engine;
use crate::recipe::Recipe;

/// By default, narrower layers are left alone: they gain little and are often sensitive.
const LEAST_FEATURES: usize = 64;

/// What the user asked for.
#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// For every converted layer.
    pub recipe: Recipe,
    /// Replace frozen weights by their codes.
    pub store_frozen: bool,
}

/// A linear layer, as found in the model.
#[derive(Clone, Debug)]
pub struct Layer {
    /// Its path; empty for the model itself.
    pub name: String,
    /// The length of an input row.
    pub in_features: usize,
    /// The length of an output row.
    pub out_features: usize,
    /// What `only` said of it, if that was given.
    pub picked: Option<bool>,
    /// Its weight, or why it is not an ordinary layer.
    pub weight: Result<Weight, Obstacle>,
}

/// An ordinary weight.
#[derive(Clone, Debug)]
pub struct Weight {
    /// As in `bfloat16`.
    pub dtype: String,
    /// As in `cuda:0`.
    pub device: String,
    /// What would multiply on that device.
    pub engine: Engine,
    /// It is a parameter that needs no gradient.
    pub is_frozen: bool,
    /// Equal for weights in the same storage.
    pub storage: usize,
}

/// Why a layer cannot be converted, whatever the user picks.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Obstacle {
    /// It has been converted, with this recipe.
    #[error("already FP8 ({0})")]
    Converted(Recipe),
    /// Converting would replace the `forward` of this class, or one set on the layer.
    #[error("{0} has its own forward")]
    OwnForward(String),
    /// Its parent, of this class, never calls it.
    #[error("{0} reads its weight directly")]
    Bypassed(String),
    /// It is lazy, and has not run.
    #[error("not initialised yet")]
    Lazy,
    /// `torch.nn.utils.parametrize` owns its class.
    #[error("parametrized; convert it first")]
    Parametrized,
    /// Its weight is of this tensor subclass: sharded, or quantised by another library.
    #[error("its weight is a {0}")]
    Subclass(String),
}

/// Why a layer was left as it was.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Skip {
    /// `only` said no.
    #[error("not picked by only")]
    NotPicked,
    /// Too narrow for the default.
    #[error("fewer than {LEAST_FEATURES} features")]
    Narrow,
    /// Its weight has this type, which is not float32, bfloat16 or float16.
    #[error("its weight is {0}")]
    Dtype(String),
    /// It cannot be converted.
    #[error(transparent)]
    Unable(Obstacle),
}

/// What becomes of a layer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// It multiplies in FP8, and keeps its weight.
    Converted,
    /// The same, although its weight was to be stored: something else uses that weight too.
    Tied,
    /// It multiplies in FP8, and its weight is replaced by codes.
    Stored,
    /// Nothing.
    Skipped(Skip),
}

impl Outcome {
    /// Why the layer was left as it was, if it was.
    pub fn skip(&self) -> Option<&Skip> {
        if let Outcome::Skipped(skip) = self { Some(skip) } else { None }
    }

    pub(crate) fn words(&self) -> String {
        match self {
            Outcome::Converted => "converted".into(),
            Outcome::Tied => "converted; its weight is tied, so not stored as FP8".into(),
            Outcome::Stored => "converted; weight stored as FP8".into(),
            Outcome::Skipped(skip) => format!("skipped: {skip}"),
        }
    }
}

/// A request that changes nothing.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ConvertError {
    /// No recipe has this name.
    #[error(
        "{0:?} is not an FP8 recipe\nhelp: use \"tensorwise\" (one scale for each tensor) or \
         \"rowwise\" (one for each row, and more accurate)"
    )]
    UnknownRecipe(String),
    /// A layer that was picked has been converted before.
    #[error(
        "{layer} is already FP8 ({recipe}), so nothing was changed\nhelp: convert a model once, \
         or pick only the remaining layers with only=. To change the recipe, load the state dict \
         into a new model and convert that"
    )]
    Twice {
        /// The first such layer.
        layer: String,
        /// The recipe that it has.
        recipe: Recipe,
    },
}

impl Layer {
    pub(crate) fn label(&self) -> &str {
        if self.name.is_empty() { "the model" } else { &self.name }
    }

    fn outcome(&self, options: Options, uses: &HashMap<usize, usize>) -> Outcome {
        let is_narrow = self.in_features.min(self.out_features) < LEAST_FEATURES;
        match (self.picked, &self.weight) {
            (Some(false), _) => Outcome::Skipped(Skip::NotPicked),
            // A lazy layer claims to have no features.
            (None, weight) if is_narrow && !matches!(weight, Err(Obstacle::Lazy)) => {
                Outcome::Skipped(Skip::Narrow)
            }
            (_, Err(obstacle)) => Outcome::Skipped(Skip::Unable(obstacle.clone())),
            (_, Ok(weight)) if weight.item_bytes().is_none() => {
                Outcome::Skipped(Skip::Dtype(weight.dtype.clone()))
            }
            (_, Ok(weight)) if !(options.store_frozen && weight.is_frozen) => Outcome::Converted,
            (_, Ok(weight)) if uses.get(&weight.storage).is_some_and(|&it| it > 1) => Outcome::Tied,
            (_, Ok(_)) => Outcome::Stored,
        }
    }
}

impl Weight {
    /// `None` for a type that is not converted.
    pub(crate) fn item_bytes(&self) -> Option<u64> {
        match self.dtype.as_str() {
            "float32" => Some(4),
            "bfloat16" | "float16" => Some(2),
            _ => None,
        }
    }
}

/// `storages` has an entry for each parameter and buffer of each module in the model.
pub fn select(
    layers: Vec<Layer>,
    storages: &[usize],
    options: Options,
) -> Result<Account, ConvertError> {
    let mut uses = HashMap::new();
    storages.iter().for_each(|&storage| *uses.entry(storage).or_default() += 1);
    let decide = |layer: Layer| match (layer.outcome(options, &uses), layer.weight.clone()) {
        (Outcome::Skipped(Skip::Unable(_)), Err(Obstacle::Converted(recipe))) => {
            Err(ConvertError::Twice { layer: layer.label().into(), recipe })
        }
        (_, Err(earlier @ Obstacle::Converted(_))) => {
            Ok((layer, Outcome::Skipped(Skip::Unable(earlier))))
        }
        (outcome, _) => Ok((layer, outcome)),
    };
    Ok(Account { options, layers: layers.into_iter().map(decide).collect::<Result<_, _>>()? })
}
