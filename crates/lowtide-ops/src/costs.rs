//! What work costs on an accelerator, whose kernels a host timer cannot measure.

use lowtide_units::{Bytes, Nanos};

use crate::class::{OpClass, recurrent_weights};
use crate::rules::Rule;
use crate::shapes::TensorShape;

/// What the shortest kernel takes, with its launch.
const LAUNCH_NANOS: f64 = 5000.0;

/// An accelerator, as its driver describes it. A figure that the driver does not give is 0.
#[derive(Clone, Copy, Debug)]
pub enum Hardware {
    /// A GPU under CUDA or ROCm.
    Gpu {
        /// It runs ROCm.
        is_amd: bool,
        /// The compute capability, as in 86, or the first digits of AMD's architecture, as in 94.
        capability: u32,
        /// Multiprocessors, or compute units.
        cores: u32,
        /// Their clock.
        kilohertz: u32,
        /// The memory's clock.
        memory_kilohertz: u32,
        /// The width of the memory's bus.
        bus_bits: u32,
    },
    /// Apple silicon.
    Apple {
        /// The cores of its GPU.
        cores: u32,
    },
}

/// What a device gets through in a nanosecond.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Speeds {
    bytes: f64,
    /// Floating-point operations of a matrix product, in each precision.
    half: f64,
    tf32: f64,
    float: f64,
    double: f64,
}

/// A data-centre GPU, for where there is no device to ask.
impl Default for Speeds {
    fn default() -> Speeds {
        Speeds::of(Hardware::Gpu {
            is_amd: false,
            capability: 80,
            cores: 0,
            kilohertz: 0,
            memory_kilohertz: 0,
            bus_bits: 0,
        })
    }
}

/// Operations for each core and cycle, in half precision, TF32, float32 and float64.
fn operations_per_cycle(is_amd: bool, capability: u32) -> [f64; 4] {
    match (is_amd, capability) {
        (true, ..94) => [1024.0, 256.0, 256.0, 256.0],
        (true, 94..100) => [2048.0, 1024.0, 256.0, 256.0],
        (true, _) => [512.0, 256.0, 256.0, 8.0],
        (false, ..70) => [256.0, 128.0, 128.0, 8.0],
        (false, 70..75) => [1024.0, 128.0, 128.0, 64.0],
        (false, 75..80) => [768.0, 128.0, 128.0, 4.0],
        (false, 80) => [2048.0, 1024.0, 128.0, 128.0],
        (false, 90..100) => [4096.0, 2048.0, 256.0, 256.0],
        (false, 100..110) => [8192.0, 4096.0, 256.0, 128.0],
        // Workstation cards make 1,024 in half precision, and gaming cards half of that.
        (false, _) => [768.0, 384.0, 256.0, 4.0],
    }
}

impl Speeds {
    /// The share of its peak figures that a device's kernels usually reach.
    pub fn of(hardware: Hardware) -> Speeds {
        let or = |given: u32, usual: u32| f64::from(if given == 0 { usual } else { given });
        match hardware {
            Hardware::Gpu { is_amd, capability, cores, kilohertz, memory_kilohertz, bus_bits } => {
                let cycles = or(cores, 108) * or(kilohertz, 1_410_000) / 1e6;
                let [half, tf32, float, double] =
                    operations_per_cycle(is_amd, capability).map(|count| 0.7 * cycles * count);
                // Memory moves data on both edges of its clock.
                let bytes = 2.0 * or(memory_kilohertz, 1_512_000) / 1e6 * or(bus_bits, 5120) / 8.0;
                Speeds { bytes: 0.8 * bytes, half, tf32, float, double }
            }
            // From the M1 to the M4, both bandwidth and arithmetic go with the number of cores.
            Hardware::Apple { cores } => {
                let (bytes, float) = (10.0 * or(cores, 10), 280.0 * or(cores, 10));
                Speeds { bytes, half: float, tf32: float, float, double: float }
            }
        }
    }

    /// Nanoseconds for `launches` kernels that read and write `bytes` between them.
    pub fn transfer_nanos(&self, launches: u32, bytes: Bytes) -> Nanos {
        Nanos((f64::from(launches) * LAUNCH_NANOS + bytes.0 as f64 / self.bytes) as u64)
    }

    /// Nanoseconds for an op, by a roofline model.
    pub fn op_nanos(&self, rule: &Rule, call: OpShapes<'_>) -> Nanos {
        let OpShapes { inputs, result, uses_tf32, .. } = call;
        let factor = inputs.get(rule.left_factor).copied().unwrap_or(result);
        let flops_per_nano = match factor.item_bytes {
            1 => 2.0 * self.half,
            2 => self.half,
            4 if uses_tf32 => self.tf32,
            4 => self.float,
            _ => self.double,
        };
        let read = inputs.iter().map(|input| input.bytes().min(input.extent())).sum::<u64>();
        let read = if rule.class == OpClass::Lookup { read.min(result.bytes()) } else { read };
        let traffic = (read + result.bytes()) as f64 / self.bytes;
        Nanos((LAUNCH_NANOS + traffic.max(2.0 * multiply_adds(rule, call) / flops_per_nano)) as u64)
    }

    /// Nanoseconds for a compiled region. Its ops are not known, so it is taken for a transformer
    /// block, which makes about a thousand operations for each byte that it reads or returns.
    pub fn compiled_nanos(&self, inputs: &[&TensorShape], results: Bytes) -> Nanos {
        let bytes = inputs.iter().map(|input| Bytes(input.bytes())).sum::<Bytes>() + results;
        self.transfer_nanos(4, bytes) + Nanos((1000.0 * bytes.0 as f64 / self.half) as u64)
    }
}

/// What decides the cost of one call of an op.
#[derive(Clone, Copy)]
pub struct OpShapes<'a> {
    /// Its tensor arguments, in order.
    pub inputs: &'a [&'a TensorShape],
    /// Its first result.
    pub result: &'a TensorShape,
    /// It is a transposed convolution.
    pub is_transposed: bool,
    /// Products of float32 run on tensor cores.
    pub uses_tf32: bool,
}

fn multiply_adds(rule: &Rule, call: OpShapes<'_>) -> f64 {
    let result = call.result;
    let (count, each) = match (rule.class, call.inputs.get(rule.left_factor..).unwrap_or(&[])) {
        (OpClass::Matmul, [left, right, ..]) if right.sizes.len() < 2 => (left.elements(), 1),
        (OpClass::Matmul | OpClass::Fp8Matmul, [left, ..]) => {
            (left.elements(), result.size_from_end(0))
        }
        (OpClass::Convolution, [input, weight, ..]) => {
            let filter = weight.elements() / weight.sizes.first().map_or(1, |&n| n.max(1) as u64);
            (if call.is_transposed { input.elements() } else { result.elements() }, filter)
        }
        (OpClass::Attention, [_, key, ..]) => (result.elements(), 2 * key.size_from_end(1)),
        (OpClass::Recurrent, [input, ..]) => {
            let weights = recurrent_weights(call.inputs).map(TensorShape::elements).sum();
            (input.elements() / input.size_from_end(0).max(1), weights)
        }
        _ => (0, 0),
    };
    count as f64 * each as f64
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rules::Schema;

    fn nanos(speeds: Speeds, name: &str, item_bytes: u64, sizes: &[&[i64]], tf32: bool) -> u64 {
        let shapes: Vec<_> = sizes.iter().map(|it| TensorShape::dense(it, item_bytes)).collect();
        let (result, inputs) = shapes.split_last().unwrap();
        let schema = Schema { namespace: "aten".into(), name: name.into(), ..Schema::default() };
        let inputs = &inputs.iter().collect::<Vec<_>>();
        let call = OpShapes { inputs, result, is_transposed: false, uses_tf32: tf32 };
        speeds.op_nanos(&Rule::of(&schema), call).0
    }

    fn gpu(capability: u32, cores: u32, kilohertz: u32, memory: u32, bus_bits: u32) -> Speeds {
        let is_amd = false;
        let memory_kilohertz = memory;
        Speeds::of(Hardware::Gpu {
            is_amd,
            capability,
            cores,
            kilohertz,
            memory_kilohertz,
            bus_bits,
        })
    }

    #[test]
    fn each_spelling_of_one_product_costs_the_same() {
        let cost = |name, sizes: &[&[i64]]| nanos(Speeds::default(), name, 2, sizes, false);
        let (left, right, result): (&[i64], &[i64], &[i64]) =
            (&[8192, 2048], &[2048, 4096], &[8192, 4096]);
        let expected = cost("mm", &[left, right, result]);
        assert!(expected > 5 * cost("gelu", &[result, result]));
        let spellings: [(&str, &[&[i64]]); 7] = [
            ("addmm", &[&[4096], left, right, result]),
            ("linear", &[&[8, 1024, 2048], &[4096, 2048], &[4096], &[8, 1024, 4096]]),
            ("addbmm", &[&[4096], &[2, 8192, 1024], &[2, 1024, 4096], result]),
            ("_grouped_mm", &[left, &[8, 2048, 4096], &[8], result]),
            ("_scaled_mm", &[left, right, &[], &[], result]),
            ("_scaled_mm_v2", &[left, right, &[8192, 1], &[1, 4096], result]),
            ("_int_mm", &[left, right, result]),
        ];
        for (name, sizes) in spellings {
            assert_eq!(cost(name, sizes), expected, "{name}");
        }
    }

    #[test]
    fn speeds_follow_the_devices_own_figures() {
        // Against the data sheets: gigabytes and dense half-precision gigaflops in a second.
        for (speeds, bytes, half) in [
            (gpu(80, 108, 1_410_000, 1_215_000, 5120), 1555.0, 312e3),
            (gpu(90, 132, 1_830_000, 2_619_000, 5120), 3350.0, 989e3),
            (gpu(70, 80, 1_530_000, 877_000, 4096), 900.0, 125e3),
        ] {
            assert!((speeds.bytes / 0.8 / bytes - 1.0).abs() < 0.01, "{speeds:?}");
            assert!((speeds.half / 0.7 / half - 1.0).abs() < 0.01, "{speeds:?}");
        }
    }

    #[test]
    fn tf32_makes_a_product_cheaper_only_where_the_device_has_it() {
        let square: &[i64] = &[4096, 4096];
        let cost = |speeds, tf32| nanos(speeds, "mm", 4, &[square; 3], tf32);
        assert_eq!(cost(Speeds::default(), false) / cost(Speeds::default(), true), 7);
        let t4 = gpu(75, 40, 1_590_000, 5_001_000, 256);
        assert_eq!(cost(t4, false), cost(t4, true));
    }
}
