//! What an audit makes of whole calls and checkpoints, on a toy device whose one op negates.

use std::cell::RefCell;
use std::convert::Infallible;
use std::rc::Rc;
use std::sync::Arc;

use lowtide_audit::kernel::{
    Arg, Bench, Call, Case, Context, Copies, Lab, Live, Outputs, Venue, check, to_arrays,
};
use lowtide_audit::recompute::{Checkpoint, Ending, Watch};
use lowtide_audit::{Array, Audit, Dtype, IsAlive, Place, Site, Spec, Tensor, View};
use lowtide_ops::{AuditRule, Rule, Schema};

type Sure<T> = Result<T, Infallible>;

#[derive(Clone)]
struct Toy(Spec, Rc<RefCell<Array>>);

impl Toy {
    fn new(spec: Spec, values: &[f64]) -> Toy {
        Toy(spec.clone(), Rc::new(Array::from_values(spec, values).into()))
    }

    fn values(&self) -> Vec<f64> {
        self.1.borrow().view().values()
    }
}

impl Tensor for Toy {
    type Error = Infallible;

    fn spec(&self) -> &Spec {
        &self.0
    }

    fn storage_id(&self) -> usize {
        Rc::as_ptr(&self.1) as usize
    }

    fn weak_storage(&self) -> Sure<IsAlive> {
        Ok(Box::new(|| true))
    }

    fn read<T>(&self, work: impl FnOnce(View<'_>) -> T) -> Sure<T> {
        Ok(work(self.1.borrow().view()))
    }

    fn write(&self, source: View<'_>) -> Sure<()> {
        self.1.replace(Array::converted(source, self.0.clone()));
        Ok(())
    }

    fn fill(&self, _: u8) -> Sure<()> {
        Ok(())
    }

    fn needs_grad(&self) -> Sure<bool> {
        Ok(false)
    }

    fn is_parameter(&self) -> Sure<bool> {
        Ok(false)
    }
}

type Kernel = fn(&Toy) -> Toy;

fn scaled(x: &Toy, factor: f64) -> Toy {
    Toy::new(x.0.clone(), &x.values().iter().map(|it| factor * it).collect::<Vec<_>>())
}

fn honest(x: &Toy) -> Toy {
    scaled(x, -1.0)
}

fn clobbering(x: &Toy) -> Toy {
    x.1.swap(&honest(x).1);
    scaled(x, 1.0)
}

/// A kernel, and what it has returned.
struct Device(Kernel, Toy);

impl Lab for Device {
    type Error = Infallible;

    fn run(&mut self, case: &Case, venue: Venue) -> Sure<Option<Outputs>> {
        let x = case.operands[0].view();
        let spec = if venue == Venue::Reference { x.spec.for_reference() } else { x.spec.clone() };
        let outputs = self.run_on(&case.call, &[Toy::new(spec, &x.values())], venue)?;
        outputs.as_ref().map(to_arrays).transpose()
    }
}

impl Bench for Device {
    type Tensor = Toy;

    fn run_on(&self, _: &Call, operands: &[Toy], venue: Venue) -> Sure<Option<Live<Toy>>> {
        let kernel = if venue == Venue::Reference { honest } else { self.0 };
        Ok(Some(vec![Some(kernel(&operands[0]))]))
    }

    fn has_reduced_precision(&self, _: &str, _: bool) -> Sure<bool> {
        Ok(false)
    }

    fn replace(&mut self, _: &Toy, spec: Spec, values: View<'_>) -> Sure<()> {
        self.1 = Toy::new(spec, &values.values());
        Ok(())
    }

    fn context(&self) -> Sure<Context> {
        Ok(Context {
            place: place(),
            in_backward: false,
            in_optimizer: true,
            is_grad_enabled: true,
        })
    }
}

fn place() -> Place {
    Place { op: "aten.neg.default".into(), location: "train.py:12".into(), module: None }
}

fn negation() -> (Call, [Toy; 1]) {
    let rule = Rule { overwrites: vec![false], ..Rule::of(&Schema::default()) };
    let rule = Arc::new(AuditRule::of(&place().op, &["self".into()], &rule));
    let call = Call {
        rule,
        args: vec![(0, Arg::Tensor(0))],
        positional: 1,
        written: Vec::new(),
        is_decomposed: false,
    };
    (call, [Toy::new(Spec::dense(Dtype::F32, &[3]), &[1.0, 2.0, 3.0])])
}

/// The causes that were found, each with its phase and count.
fn causes(audit: &Audit) -> String {
    audit
        .findings()
        .map(|(it, _)| format!("{} {} {}", it.cause, it.phase.name(), it.count))
        .collect()
}

#[test]
fn a_fault_is_found_once_and_repaired_each_time() -> Sure<()> {
    for (kernel, expected) in [
        (honest as Kernel, ""),
        (|x| scaled(x, -1.5), "wrong-result optimizer 2"),
        (clobbering, "overwrites-input optimizer 2"),
    ] {
        let mut audit = Audit::new(true, 10, None, Vec::new());
        for _ in 0..2 {
            let (call, operands) = &negation();
            let brief = audit.brief(call, operands, None, || Ok(true))?;
            let copies = Copies::take(call, operands, &brief, |wanted| {
                Ok(wanted.into_iter().map(|(it, spec)| Toy::new(spec, &it.values())).collect())
            })?;
            let mut device = Device(kernel, kernel(&operands[0]));
            let actual = vec![Some(device.1.clone())];
            let outcome = check(&mut device, call, operands, &brief, &copies, actual)?;
            audit.conclude(&place(), outcome).unwrap();
            assert_eq!(operands[0].values(), [1.0, 2.0, 3.0]);
            assert_eq!(device.1.values(), [-1.0, -2.0, -3.0]);
        }
        assert_eq!(causes(&audit), expected);
        // Only the first of ten steps is audited. A culprit is repaired in all, or stops the step.
        let is_faulty = !expected.is_empty();
        assert_eq!((audit.open(), audit.open()), (true, is_faulty));
        assert_eq!(audit.wants(&place().op), is_faulty);
        assert_eq!(audit.conclude(&place(), None).is_err(), is_faulty);
    }
    Ok(())
}

#[test]
fn a_replay_that_saves_other_values_is_found_unless_its_op_is_ignored() -> Sure<()> {
    for (factor, ignore, expected) in
        [(-1.0, "mm", ""), (-2.0, "mm", "nondeterministic backward 1"), (-2.0, "neg", "")]
    {
        let audit = &mut Audit::new(false, 1, None, vec![ignore.into()]);
        let (watch, mut checkpoint) = (&mut Watch::default(), Checkpoint::new(false));
        let ((call, operands), site) = (&negation(), Site::new(place()));
        let results = [-1.0, factor].map(|factor| scaled(&operands[0], factor));
        for result in &results {
            checkpoint.begin(watch, site.clone(), 0);
            let seen = watch.before(call, operands)?;
            watch.after(call, operands, &site, seen, &vec![Some(result.clone())])?;
            let saved = watch.see(result, true)?;
            checkpoint.deliver(watch, site.clone(), Some(saved));
            checkpoint.end(audit, watch, Ending::Normal, false, Some(0));
        }
        assert_eq!(causes(audit), expected);
    }
    Ok(())
}
