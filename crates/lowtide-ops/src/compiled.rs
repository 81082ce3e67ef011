//! Decides from its text whether a compiled graph may run again as one op.

use std::convert::Infallible;

use crate::rules::{Kernels, Rule, Schema};

const UNREADABLE: &str = "code that lowtide cannot read";
const HEADINGS: &[&str] = &["class ", "def forward("];
/// Inductor's own fusions of `aten` ops are printed as functions with one of these prefixes.
const FUSIONS: &[&str] = &["torch__inductor_fx_passes_", "torch._inductor.fx_passes."];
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
    /// `cuda` stands for ROCm.
    pub is_rocm: bool,
    /// It was compiled for deterministic algorithms.
    pub is_deterministic: bool,
}

impl CompiledGraph<'_> {
    /// What keeps it from being replayed, if anything does. So does any line that is not
    /// understood, because the listing's format is nobody's promise.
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
        let lines = self.listing.lines().map(str::trim);
        let code = lines.filter(|line| !line.is_empty() && !line.starts_with('#'));
        let mut body = code.filter(|line| !HEADINGS.iter().any(|word| line.starts_with(word)));
        let has_ops = body.clone().any(|line| line.contains(" = torch"));
        body.find_map(|line| self.judge_line(line))
            .or_else(|| (!has_ops).then(|| UNREADABLE.into()))
    }

    /// A line is `name: "type" = value;  input = None`, where only the name and the value are sure.
    fn judge_line(&self, line: &str) -> Option<String> {
        if line.starts_with("return ") && !has_call(line) {
            return None;
        }
        let Some((target, value)) = line.split_once(" = ") else { return Some(UNREADABLE.into()) };
        if let Some((op, arguments)) =
            value.strip_prefix("torch.ops.").and_then(|call| call.split_once('('))
        {
            return self.judge_op(op, arguments);
        }
        if FUSIONS.iter().any(|prefix| value.starts_with(prefix)) {
            return self.judge_op("aten.mm", "");
        }
        let is_size = target.contains(": \"Sym(");
        (!is_size && (has_call(value) || value.contains("torch"))).then(|| UNREADABLE.into())
    }

    fn judge_op(&self, op: &str, arguments: &str) -> Option<String> {
        let mut words = op.split('.');
        let (namespace, name) = (words.next().unwrap_or(""), words.next().unwrap_or(""));
        let qualified = format!("{namespace}::{name}");
        let rule = Rule::of(&Schema {
            namespace: namespace.into(),
            name: name.into(),
            trusted: LOWERED.contains(&namespace) || self.trusted.contains(&qualified),
            ..Schema::default()
        });
        let has_switch_on = |word| name.contains(word) && arguments.contains("True");
        let kernels = Kernels {
            is_cpu: self.devices.iter().all(|device| device == "cpu"),
            is_rocm: self.is_rocm,
            is_transposed: has_switch_on("convolution"),
        };
        let Ok(repeats) = rule.repeats_on(kernels, || Ok::<_, Infallible>(self.is_deterministic));
        (!repeats || rule.needs_proof || rule.workspace.is_some() || has_switch_on("index_put"))
            .then_some(qualified)
    }
}

/// Whether a parenthesis follows a name.
fn has_call(code: &str) -> bool {
    let is_name = |before: &str| before.ends_with(|it: char| it.is_alphanumeric() || it == '_');
    code.match_indices('(').any(|(index, _)| is_name(&code[..index]))
}

#[cfg(test)]
mod tests {
    use super::*;

    const HEAD: &str = "class GraphModule(torch.nn.Module):\n  def forward(self, x, y):\n";
    const SIN: &str = "b = torch.ops.aten.sin.default(x)\n";

    fn obstacle_in(listing: &str, source: &str, device: &str) -> Option<String> {
        let (devices, trusted) = (&[device.into()], &["ours::pure".into()]);
        let (is_rocm, is_deterministic) = (false, false);
        CompiledGraph { listing, source, devices, trusted, is_rocm, is_deterministic }.obstacle()
    }

    fn obstacle(call: &str, device: &str) -> Option<String> {
        let body = format!("{SIN}  # x = torch.ops.mine.remark(y)\n  a: \"f32[2]\" = {call}\n");
        obstacle_in(&format!("{HEAD}{body}  return (a,)\n"), "pass", device)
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
            ("torch.ops.aten.convolution.default(x, y, None, [1], False, 1)", "cuda", None),
            (
                "torch.ops.aten.convolution.default(x, y, None, [1], True, 1)",
                "cuda",
                Some("aten::convolution"),
            ),
            ("pair[0];  pair = None", "cuda", None),
            ("self._tensor_constant0", "cuda", None),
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
        let whole = format!("{HEAD}{SIN}n: \"Sym(s0)\" = max(y, 1)\nreturn (b, n)");
        assert_eq!(obstacle_in(&whole, "pass", "cpu"), None);
        assert_eq!(obstacle_in(&whole, "tl.atomic_add(p, v)", "cpu").unwrap(), "atomic additions");
        for listing in [
            "",
            "graph():\n  %a = call_function[target=torch.ops.mine.op.default](args = (%x,))",
            &format!("{HEAD}{SIN}a = mine.op.default(x)\nreturn (a,)"),
            &format!("{HEAD}{SIN}a=torch.ops.mine.op.default(x)\nreturn (a,)"),
            &format!("{HEAD}{SIN}torch.ops.mine.op.default(x)\nreturn (x,)"),
            &format!("{HEAD}{SIN}return torch.ops.mine.op.default(x)"),
            &format!("{HEAD}a = mine::op x\nreturn (a,)"),
        ] {
            assert!(obstacle_in(listing, "pass", "cpu").is_some(), "{listing}");
        }
    }
}
