//! Layouts, trials and shrinking, against a toy op that sums each row of a matrix.

use std::convert::Infallible;
use std::sync::Arc;

use lowtide_audit::kernel::{
    Arg, Call, Case, Fault, Lab, Outputs, Tolerance, Trial, Venue, investigate, screen,
};
use lowtide_audit::recompute::Sketch;
use lowtide_audit::{
    Array, Dtype, Ledger, Place, Spec, Unchecked, Verdict, View, ViewMut, set_threads,
};
use lowtide_codec::fp8::Threads;
use lowtide_ops::{AuditRule, Rule, Schema};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};

/// Its float32 kernel is the function, of a row.
struct RowSums(fn(&[f64]) -> f32);

fn honest(row: &[f64]) -> f32 {
    row.iter().fold(0.0, |sum, &term| sum + term as f32)
}

impl Lab for RowSums {
    type Error = Infallible;

    fn run(&mut self, case: &Case, venue: Venue) -> Result<Option<Outputs>, Infallible> {
        let (spec, values) = (case.operands[0].spec(), case.operands[0].view().values());
        let dtype = if venue == Venue::Reference { Dtype::F64 } else { spec.dtype };
        let sum =
            |row: &[f64]| if dtype == Dtype::F64 { row.iter().sum() } else { self.0(row).into() };
        let sums: Vec<_> = values.chunks(spec.sizes[1]).map(sum).collect();
        Ok(Some(vec![Some(Array::from_values(Spec::dense(dtype, &spec.sizes[..1]), &sums))]))
    }
}

/// The finding's text, if the kernel is wrong on a matrix with these elements.
fn audit(
    kernel: fn(&[f64]) -> f32,
    sizes: [usize; 2],
    element: impl Fn(usize) -> f64,
) -> Option<String> {
    let rule = Arc::new(AuditRule::of(
        "aten.sum.default",
        &["self".into()],
        &Rule::of(&Schema::default()),
    ));
    let args = vec![(0, Arg::Tensor(0))];
    let call = Call { rule, args, positional: 1, written: Vec::new(), is_decomposed: false };
    let values: Vec<_> = (0..sizes[0] * sizes[1]).map(element).collect();
    let case = &Case {
        call,
        operands: vec![Array::from_values(Spec::dense(Dtype::F32, &sizes), &values)],
    };
    let lab = &mut RowSums(kernel);
    let [reference, outputs] =
        &[Venue::Reference, Venue::Device].map(|it| lab.run(case, it).unwrap().unwrap());
    let specs = (case.operands.iter().map(Array::spec), outputs.iter().flatten().map(Array::spec));
    let tolerance = &Tolerance::new(&case.call, specs.0, specs.1, None);
    let Ok(Verdict::Wrong(mismatch)) = Trial::new(case, reference, tolerance).judge(lab, outputs)
    else {
        return None;
    };
    let fault = Fault {
        case,
        tolerance,
        reference,
        outputs,
        mismatch,
        is_latent: false,
        is_repaired: false,
    };
    let module = Some("pool (Pool)".into());
    let place = Place { op: "aten.sum.default".into(), location: "train.py:12".into(), module };
    let mut ledger = Ledger::default();
    ledger.add(investigate(lab, fault, place).unwrap().0);
    ledger.tally("aten.sum.default", None);
    ledger.tally("aten.rand.default", Some(Unchecked::Random));
    ledger.news()
}

#[test]
fn cancellation_is_excused_but_a_small_bias_is_not() {
    let cancelling = |at: usize| (at % 500) as f64 * if at % 1000 < 500 { 1.37 } else { -1.37 };
    assert_eq!(audit(honest, [8, 1000], cancelling), None);
    assert_eq!(audit(honest, [8, 1000], |at| (at as f64).sin()), None);
    assert!(audit(|row| honest(row) * 1.0002, [8, 1000], |at| (at as f64).sin() + 1.0).is_some());
}

#[test]
fn a_size_threshold_is_found_and_worded() {
    let text = audit(|row| honest(&row[..row.len().min(256)]), [40, 512], |_| 0.5);
    insta::assert_snapshot!(text.unwrap());
}

#[derive(Clone, Debug)]
struct Dim {
    size: usize,
    /// Dimensions with a lower rank lie closer together in memory.
    rank: u8,
    /// Unused elements after each run of it.
    gap: usize,
}

fn dim(size: impl Strategy<Value = usize>) -> impl Strategy<Value = Dim> {
    (size, any::<u8>(), 0..2_usize).prop_map(|(size, rank, gap)| Dim { size, rank, gap })
}

/// Small shapes, and now and then one that is shared out among threads.
fn dims() -> impl Strategy<Value = Vec<Dim>> {
    let large = [7, 53, 601].map(|size| dim(Just(size))).prop_map(Vec::from);
    prop_oneof![39 => vec(dim(0..9_usize), 0..5), 1 => large]
}

/// A layout in which no two elements share a place.
fn layout(dtype: Dtype, dims: &[Dim], least_stride: usize) -> Spec {
    let mut spec = Spec::dense(dtype, &Vec::from_iter(dims.iter().map(|dim| dim.size)));
    let mut order = Vec::from_iter(dims.iter().enumerate());
    order.sort_by_key(|(_, dim)| dim.rank);
    let mut extent = least_stride;
    for (index, dim) in order {
        spec.strides[index] = extent;
        extent = extent * dim.size.max(1) + dim.gap;
    }
    spec
}

proptest! {
    #[test]
    fn values_survive_any_layout_and_one_changed_element_is_noticed(
        dims in dims(),
        least_stride in 1..3_usize,
        dtype in select(&[Dtype::Bf16, Dtype::F16, Dtype::F32, Dtype::I64]),
        changed: Index,
    ) {
        set_threads(Threads { count: 3, team: Some(|_, work| work()) });
        let dense = Spec::dense(dtype, &Vec::from_iter(dims.iter().map(|dim| dim.size)));
        let mut random = fastrand::Rng::with_seed(0);
        let mut values: Vec<_> = (0..dense.elements()).map(|_| random.i8(..).into()).collect();
        let original = Array::from_values(dense.clone(), &values);

        let spec = &layout(dtype.widened(), &dims, least_stride);
        let mut bytes = vec![0xFF; spec.span_bytes()];
        ViewMut { spec, bytes: &mut bytes }.copy_from(original.view());
        let moved = View { spec, bytes: &bytes };
        prop_assert_eq!(&moved.values(), &values);
        prop_assert!(screen(original.view(), moved, 0.0));
        prop_assert_eq!(Sketch::of(moved).distance(Sketch::of(original.view())), 0.0);

        if !values.is_empty() {
            *changed.get_mut(&mut values) += 1.0;
            let changed = Array::from_values(dense, &values);
            prop_assert!(!screen(changed.view(), moved, 1e-5));
            prop_assert!(Sketch::of(moved).distance(Sketch::of(changed.view())) > 0.0);
        }
    }
}
