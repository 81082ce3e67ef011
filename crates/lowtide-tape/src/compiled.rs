//! Decides from its text whether a compiled graph may run again as one op.

use crate::rules::{Replay, Rule, Schema};

const CALL: &str = "= torch.ops.";
/// What Inductor lowers `aten` ops to, on the way to its kernels.
const LOWERED: &[&str] = &["prims", "inductor", "mkl", "mkldnn"];

/// What the compiler has kept of a graph.
pub struct CompiledGraph<'a> {
    /// The graph, printed as Python with one op on each line.
    pub listing: &'a str,
    /// The code made from it.
    pub source: &'a str,
    /// The types of device that it runs on, as in `cpu`.
    pub devices: &'a [String],
    /// Pure ops from other namespaces, as in `namespace::name`.
    pub trusted: &'a [String],
}

impl CompiledGraph<'_> {
    /// What keeps it from being replayed, if anything does.
    pub fn obstacle(&self) -> Option<String> {
        if self.listing.is_empty() {
            return Some("a graph that the compiler kept no listing of".into());
        }
        if self.source.contains("atomic_add") {
            return Some("atomic additions".into());
        }
        // Only one device's generator is rewound.
        if self.devices.len() > 1 && ["rand", "seed"].iter().any(|it| self.listing.contains(it)) {
            return Some("random numbers on several devices".into());
        }
        let code = self.listing.lines().filter(|line| !line.trim_start().starts_with('#'));
        code.filter_map(|line| line.split_once(CALL)).find_map(|(_, call)| self.judge(call))
    }

    fn judge(&self, call: &str) -> Option<String> {
        let (target, arguments) = call.split_once('(').unwrap_or((call, ""));
        let mut words = target.split('.');
        let (namespace, name) = (words.next().unwrap_or(""), words.next().unwrap_or(""));
        let qualified = format!("{namespace}::{name}");
        let rule = Rule::of(&Schema {
            namespace: namespace.into(),
            name: name.into(),
            trusted: LOWERED.contains(&namespace) || self.trusted.contains(&qualified),
            ..Schema::default()
        });
        let accumulates = name.contains("index_put") && arguments.contains("True)");
        let repeats = match rule.replay {
            Replay::Never => false,
            Replay::OnHost => !accumulates && self.devices.iter().all(|device| device == "cpu"),
            Replay::FirstResult | Replay::Blank | Replay::Always => true,
        };
        (!repeats).then_some(qualified)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn obstacle(call: &str, device: &str) -> Option<String> {
        let listing = format!("  # x = torch.ops.mine.remark(y)\n  a: \"f32[2]\" = {call}\n");
        let (devices, trusted) = (&[device.into()], &["ours::pure".into()]);
        CompiledGraph { listing: &listing, source: "", devices, trusted }.obstacle()
    }

    #[test]
    fn a_graph_replays_only_if_each_op_would() {
        for (call, device, expected) in [
            ("torch.ops.aten.mm.default(x, y)", "cuda", None),
            ("torch.ops.prims.inductor_random.default([2], s, 'rand')", "cuda", None),
            ("torch.ops.ours.pure.default(x)", "cpu", None),
            ("torch.ops.aten.index_put.default(x, [i], y)", "cpu", None),
            ("torch.ops.aten.index_put.default(x, [i], y, True)", "cpu", Some("aten::index_put")),
            ("torch.ops.aten.scatter_add.default(x, 0, i, y)", "cuda", Some("aten::scatter_add")),
            ("torch.ops.mine.op.default(x)", "cpu", Some("mine::op")),
            (
                "torch.ops._c10d_functional.all_reduce.default(x, 'sum', '0')",
                "cpu",
                Some("_c10d_functional::all_reduce"),
            ),
        ] {
            assert_eq!(obstacle(call, device).as_deref(), expected, "{call}");
        }
    }

    #[test]
    fn what_cannot_be_read_or_adds_atomically_is_kept() {
        let graph = |listing, source| CompiledGraph { listing, source, devices: &[], trusted: &[] };
        assert!(graph("", "").obstacle().is_some());
        assert_eq!(graph("x", "tl.atomic_add(p, v)").obstacle().unwrap(), "atomic additions");
    }
}
