//! What does the work on each kind of device.

use crate::recipe::Recipe;

/// The first NVIDIA generation with FP8 tensor cores.
const ADA: (u32, u32) = (8, 9);

/// What matters about a device.
#[derive(Clone, Copy, Debug)]
pub struct Hardware<'a> {
    /// As in `cuda`.
    pub kind: &'a str,
    /// The compute capability of an NVIDIA card. ROCm, which also says `cuda`, has none.
    pub capability: Option<(u32, u32)>,
}

/// How FP8 is rounded and multiplied. The rounding is the same in all.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Engine {
    /// PyTorch's casts and its scaled matmul.
    Scaled,
    /// PyTorch's casts. Every code is exact in float16, so tensor cores multiply in that.
    Half,
    /// Our codec, and a float32 matmul.
    Host,
    /// A search in a table, which needs no FP8 type, and a float32 matmul.
    Table,
}

impl Engine {
    /// The best that the device can do.
    pub fn of(hardware: Hardware<'_>) -> Engine {
        match (hardware.kind, hardware.capability) {
            ("cpu", _) => Engine::Host,
            // It enforces CUDA's rules, so a model can be checked there without a card.
            ("meta", _) => Engine::Scaled,
            ("cuda", Some(capability)) if capability >= ADA => Engine::Scaled,
            ("cuda", Some(_)) => Engine::Half,
            _ => Engine::Table,
        }
    }

    /// Whether the scaled matmul can apply the scales itself. If not, it runs with scales of one
    /// into float32. Its row-wise kernel is missing on Windows, and elsewhere is only sure to
    /// write bfloat16.
    pub fn fuses_scales(recipe: Recipe, into_bfloat16: bool) -> bool {
        recipe == Recipe::Tensorwise || (into_bfloat16 && !cfg!(windows))
    }

    /// The longest side of a tile that is decoded at once. More threads need more work each time.
    pub fn tile_side(self, threads: usize) -> usize {
        match self {
            Engine::Host => 1024 * threads.div_ceil(4).clamp(1, 4),
            Engine::Table => 2048,
            Engine::Scaled | Engine::Half => 4096,
        }
    }

    /// What a user should expect of it.
    pub(crate) fn promise(self) -> &'static str {
        match self {
            Engine::Scaled => "matrix products use PyTorch's scaled matmul.",
            Engine::Half => {
                "values are stored as FP8 and multiplied in float16. That saves memory, not time."
            }
            Engine::Host | Engine::Table => {
                "values are stored as FP8 and multiplied in float32. That saves memory, not time."
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_fp8_hardware_and_meta_use_the_scaled_matmul() {
        for (kind, capability, engine) in [
            ("cpu", None, Engine::Host),
            ("meta", None, Engine::Scaled),
            ("cuda", Some((8, 6)), Engine::Half),
            ("cuda", Some((8, 9)), Engine::Scaled),
            ("cuda", Some((12, 0)), Engine::Scaled),
            ("cuda", None, Engine::Table),
            ("mps", None, Engine::Table),
        ] {
            assert_eq!(Engine::of(Hardware { kind, capability }), engine, "{kind} {capability:?}");
        }
    }
}
