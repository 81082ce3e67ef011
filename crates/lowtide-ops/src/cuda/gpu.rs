//! What differs between generations of GPU, and between releases of PyTorch.

use std::fmt;

const GENERATIONS: [u32; 8] = [70, 75, 80, 86, 89, 90, 100, 120];

/// A name that is no generation.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "gpu: {0:?} is not a GPU generation that lowtide knows\nhelp: use \"sm70\" (V100), \"sm75\" \
     (T4, RTX 20), \"sm80\" (A100), \"sm86\" (A10, RTX 30), \"sm89\" (L4, RTX 40), \"sm90\" \
     (H100), \"sm100\" (B200) or \"sm120\" (RTX 50)"
)]
pub struct UnknownGpu(String);

/// A generation of GPU, under one release of PyTorch.
#[derive(Clone, Copy, Debug)]
pub struct Gpu {
    /// The compute capability, as in 86.
    pub(crate) capability: u32,
    /// PyTorch 2.16 or later.
    is_recent: bool,
    /// cuBLAS keeps a workspace for each thread, and does not take one for each call.
    pub keeps_workspaces: bool,
}

/// The kernels behind `scaled_dot_product_attention`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AttentionKernel {
    /// Half precision, and no mask.
    Flash,
    /// Linear in memory too, but for its mask.
    Efficient,
    /// Plain ops, which keep all the scores.
    Math,
}

/// What decides between [`AttentionKernel`]s.
#[derive(Clone, Debug, Default)]
pub struct Attention {
    /// Batch, heads, length and head size.
    pub query: Vec<u64>,
    /// Likewise.
    pub key: Vec<u64>,
    /// Likewise.
    pub value: Vec<u64>,
    /// As in `bfloat16`.
    pub dtype: String,
    /// The last dimension of each argument has stride 1.
    pub rows_are_dense: bool,
    /// A mask is given as a tensor.
    pub has_mask: bool,
    /// As the argument of that name.
    pub is_causal: bool,
    /// As the argument of that name.
    pub enable_gqa: bool,
    /// Some scores are dropped.
    pub has_dropout: bool,
    /// There will be a backward.
    pub needs_grad: bool,
    /// Whether the user has left the flash kernel on, and the efficient one.
    pub enabled: (bool, bool),
}

impl Gpu {
    /// Reads a name such as `sm80`. `caches_workspaces` is PyTorch's setting of that name.
    pub fn new(name: &str, torch: (u32, u32), caches_workspaces: bool) -> Result<Gpu, UnknownGpu> {
        let plain = name.trim().to_lowercase().replace('_', "");
        let number = plain.strip_prefix("sm").and_then(|digits| digits.parse().ok());
        let capability = number.filter(|it| GENERATIONS.contains(it));
        let capability = capability.ok_or_else(|| UnknownGpu(name.into()))?;
        let is_recent = torch >= (2, 16);
        Ok(Gpu { capability, is_recent, keeps_workspaces: caches_workspaces || !is_recent })
    }

    pub(crate) fn cublas_workspace(self) -> u64 {
        super::blas::default_workspace(false, self.capability)
    }

    /// The kernel that PyTorch picks. Where that is cuDNN's, it is the nearest in memory.
    pub fn attention_kernel(self, call: &Attention) -> AttentionKernel {
        let (&[batch, heads, length, size], &[key_batch, key_heads, key_length, key_size]) =
            (&call.query[..], &call.key[..])
        else {
            return AttentionKernel::Math;
        };
        let &[value_batch, value_heads, _, value_size] = &call.value[..] else {
            return AttentionKernel::Math;
        };
        let is_grouped = heads != key_heads;
        let can_fuse = call.rows_are_dense
            && (batch, batch, key_heads, size) == (key_batch, value_batch, value_heads, key_size)
            && length * key_length > 0
            && (!is_grouped || (call.enable_gqa && heads.checked_rem(key_heads) == Some(0)));
        let is_ampere = self.capability >= 80;
        let is_half = call.dtype == "float16" || (call.dtype == "bfloat16" && is_ampere);
        // These have too little shared memory for the largest heads.
        let is_cramped = matches!(self.capability, 86 | 89 | 120)
            && call.needs_grad
            && size > 192
            && (size <= 224 || call.has_dropout);
        let flash = call.enabled.0
            && is_ampere
            && is_half
            && !call.has_mask
            && !is_cramped
            && size == value_size
            && size <= 256
            && (!call.is_causal || length == key_length);
        let alignment = if is_half { 8 } else { 1 + 3 * u64::from(is_ampere) };
        let efficient = call.enabled.1
            && (is_half || call.dtype == "float32")
            && (!is_grouped || self.is_recent)
            && size % alignment == 0
            && value_size % alignment == 0;
        match () {
            _ if can_fuse && flash => AttentionKernel::Flash,
            _ if can_fuse && efficient => AttentionKernel::Efficient,
            _ => AttentionKernel::Math,
        }
    }
}

impl fmt::Display for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "sm{}", self.capability)
    }
}

#[cfg(test)]
mod tests {
    use super::AttentionKernel::*;
    use super::*;

    #[test]
    fn the_attention_kernel_follows_generation_type_and_mask() {
        for (gpu, dtype, size, has_mask, kernel) in [
            ("sm80", "bfloat16", 64, false, Flash),
            ("SM_80", "bfloat16", 64, true, Efficient),
            ("sm80", "bfloat16", 20, true, Math),
            ("sm80", "float32", 64, false, Efficient),
            ("sm80", "float64", 64, false, Math),
            ("sm86", "float16", 200, false, Efficient),
            ("sm75", "float16", 64, false, Efficient),
            ("sm75", "bfloat16", 64, false, Math),
        ] {
            let shape = vec![2, 4, 100, size];
            let call = Attention {
                query: shape.clone(),
                key: shape.clone(),
                value: shape,
                dtype: dtype.into(),
                rows_are_dense: true,
                has_mask,
                needs_grad: true,
                enabled: (true, true),
                ..Attention::default()
            };
            let found = Gpu::new(gpu, (2, 16), false).unwrap().attention_kernel(&call);
            assert_eq!(found, kernel, "{gpu} {dtype} {size}");
        }
        assert!(Gpu::new("sm81", (2, 16), false).is_err());
    }
}
