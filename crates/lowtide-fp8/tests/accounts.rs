//! Which layers are converted, and the exact words that say so.

use insta::assert_snapshot;
use lowtide_fp8::{Engine, Layer, Obstacle, Options, Recipe, Weight, select};

fn layer(name: &str, features: [usize; 2], storage: usize, is_frozen: bool) -> Layer {
    let (dtype, device) = ("bfloat16".into(), "cpu".into());
    Layer {
        name: name.into(),
        in_features: features[0],
        out_features: features[1],
        picked: None,
        weight: Ok(Weight { dtype, device, engine: Engine::Host, is_frozen, storage }),
    }
}

fn account(layers: Vec<Layer>, store_frozen: bool) -> String {
    let options = Options { recipe: Recipe::Rowwise, store_frozen };
    match select(layers, &[0, 1, 2, 9, 9], options) {
        Ok(account) => account.to_string(),
        Err(error) => error.to_string(),
    }
}

fn model() -> Vec<Layer> {
    let bypassed = Err(Obstacle::Bypassed("MultiheadAttention".into()));
    vec![
        layer("embed", [63, 512], 0, false),
        layer("blocks.0.mlp.0", [512, 2048], 1, true),
        Layer { weight: bypassed, ..layer("blocks.0.out_proj", [512, 512], 3, false) },
        layer("blocks.1.mlp.0", [512, 2048], 2, true),
        Layer { picked: Some(true), ..layer("gate", [512, 8], 4, false) },
        layer("head", [512, 64], 9, true),
    ]
}

#[test]
fn repeated_blocks_share_a_line_and_every_skip_has_a_reason() {
    assert_snapshot!(account(model(), true), @r"
    FP8 (rowwise): converted 4 of 6 linear layers
      2  blocks.*.mlp.0     512 -> 2048  converted; weight stored as FP8
      1  gate               512 -> 8     converted
      1  head               512 -> 64    converted; its weight is tied, so not stored as FP8
      1  embed              63 -> 512    skipped: fewer than 64 features
      1  blocks.0.out_proj  512 -> 512   skipped: MultiheadAttention reads its weight directly
    Frozen weights went from 4.0 MiB to 2.0 MiB.
    On cpu, values are stored as FP8 and multiplied in float32. That saves memory, not time.
    ");
}

#[test]
fn frozen_weights_are_stored_only_on_request() {
    let text = account(model(), false);
    assert!(!text.contains("weight stored") && text.contains("store_frozen=True would take"));
}

#[test]
fn an_empty_conversion_says_why() {
    assert_snapshot!(account(vec![layer("", [24, 24], 0, false)], false), @r"
    FP8 (rowwise): converted 0 of 1 linear layer
      1  the model  24 -> 24  skipped: fewer than 64 features
    help: only=lambda name, layer: True picks narrow layers too
    ");
    assert!(account(Vec::new(), false).contains("no nn.Linear"));
}

#[test]
fn a_converted_layer_is_an_error_only_if_it_is_picked_again() {
    let again = |picked| {
        let weight = Err(Obstacle::Converted(Recipe::Tensorwise));
        account(vec![Layer { picked, weight, ..layer("up", [64, 64], 0, false) }], false)
    };
    assert!(again(None).starts_with("up is already FP8 (tensorwise), so nothing was changed"));
    assert!(again(Some(false)).contains("skipped: already FP8 (tensorwise)"));
}
