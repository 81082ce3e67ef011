//! Random graphs give the same rows by tiles as they do whole, also over their own source.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use lowtide_tile::{Body, Grain, Kernels, Node, Parts, Reading, Run, Schedule};

/// A row is one number, and an op mixes its inputs with a salt.
struct Numbers;

impl Parts for Numbers {
    type Kind = ();
    type Stored = Vec<u64>;
    type Op = (u64, Grain, u64);
    type Cache = ();

    fn multiplies(op: &Self::Op) -> bool {
        op.1 == Grain::ANY
    }

    fn are_alike((): &(), (): &()) -> bool {
        true
    }
}

type Matrix = Arc<Node<Numbers>>;

fn mix(salt: u64, inputs: &[Vec<u64>], row: usize) -> u64 {
    inputs.iter().fold(salt, |sum, it| sum.wrapping_mul(1_000_003).wrapping_add(it[row]))
}

/// It holds the one node that is made whole.
struct Machine(Rc<RefCell<Vec<u64>>>);

impl Kernels<Numbers> for Machine {
    type Tile = Vec<u64>;
    type Error = ();

    fn stored(&mut self, all: &Vec<u64>, rows: Option<Range<u64>>) -> Result<Vec<u64>, ()> {
        self.narrow(all, rows.ok_or(())?)
    }

    fn whole(&mut self, _: &Node<Numbers>) -> Result<Vec<u64>, ()> {
        Ok(self.0.borrow().clone())
    }

    fn run(
        &mut self,
        &(salt, grain, total): &(u64, Grain, u64),
        rows: u64,
        inputs: Vec<Vec<u64>>,
    ) -> Result<Vec<u64>, ()> {
        assert!(rows >= grain.least.min(total));
        Ok((0..rows as usize).map(|row| mix(salt, &inputs, row)).collect())
    }

    fn block_rows(&self, &(salt, grain, _): &(u64, Grain, u64)) -> Option<u64> {
        (grain == Grain::ANY && salt % 2 == 0).then_some(4)
    }

    fn narrow(&mut self, tile: &Vec<u64>, rows: Range<u64>) -> Result<Vec<u64>, ()> {
        Ok(tile[rows.start as usize..rows.end as usize].to_vec())
    }

    fn allocate(&mut self, _: &Node<Numbers>, rows: u64, is_zero: bool) -> Result<Vec<u64>, ()> {
        Ok(vec![if is_zero { 0 } else { u64::MAX }; rows as usize])
    }

    fn copy(&mut self, to: &mut Vec<u64>, from: &Vec<u64>, runs: &[Run]) -> Result<(), ()> {
        for run in runs {
            let length = run.length as usize;
            to[run.to as usize..][..length].copy_from_slice(&from[run.from as usize..][..length]);
        }
        Ok(())
    }
}

/// Each node with its values. The first is made whole.
fn random_graph(random: &mut fastrand::Rng) -> Vec<(Matrix, Vec<u64>)> {
    let rows = random.u64(1..60);
    let node = |body, inputs| Node::new((), (rows, 1, 8), body, inputs);
    let [product, stored] = [(); 2].map(|()| Vec::from_iter((0..rows).map(|_| random.u64(..))));
    let mut all = vec![
        (node(Body::Whole((0, Grain::ANY, rows), ()), vec![]), product),
        (node(Body::Stored(stored.clone()), vec![]), stored),
    ];
    for _ in 0..random.usize(1..10) {
        let (inputs, values): (Vec<_>, Vec<_>) = (0..random.usize(1..3))
            .map(|_| all[random.usize(..all.len()).max(random.usize(..all.len()))].clone())
            .unzip();
        all.push(if random.bool() {
            let grain = Grain { alignment: random.u64(1..5), least: random.u64(2..9) };
            let grain = if random.u8(..4) == 0 { Grain::ANY } else { grain };
            let salt = random.u64(..);
            let values = (0..rows as usize).map(|row| mix(salt, &values, row)).collect();
            (node(Body::Op((salt, grain, rows), grain), inputs), values)
        } else {
            let (shift, scatters) = (random.u64(..2), random.u8(..4) == 0);
            let origin = |row| {
                let row = if scatters { random.u64(..rows) } else { (row + shift) % rows };
                (random.u8(..10) > 0).then(|| (random.usize(..inputs.len()), row))
            };
            let origins: Vec<_> = (0..rows).map(origin).collect();
            let value = |it: &Option<(usize, u64)>| it.map_or(0, |it| values[it.0][it.1 as usize]);
            let values = origins.iter().map(value).collect();
            (node(Body::Pick(origins.into_iter().collect()), inputs), values)
        });
    }
    all
}

fn reading(node: &Matrix, multiplies: bool) -> Reading<'_, Numbers> {
    Reading { nodes: std::slice::from_ref(node), multiplies }
}

#[test]
fn tiles_and_strips_equal_the_whole() {
    let (mut random, mut with_strips) = (fastrand::Rng::with_seed(0), 0);
    for _ in 0..5000 {
        let all = random_graph(&mut random);
        let roots = [&all[all.len() - 1], &all[all.len() - 2]];
        let schedule =
            Schedule::of(&[reading(&roots[0].0, random.bool()), reading(&roots[1].0, false)]);
        let mut found = [Vec::new(), Vec::new()];
        let sizes = (random.u64(1..30), random.u64(1..6));
        let ran = schedule.run(
            &mut Machine(Rc::new(all[0].1.clone().into())),
            sizes,
            |index, evaluator, rows| {
                evaluator.tile(&roots[index].0, rows).map(|tile| found[index].extend(tile))
            },
        );
        assert_eq!((ran, found), (Ok(()), roots.map(|it| it.1.clone())));
        with_strips += usize::from(schedule.demand(true).strip_row_bytes.0 > 0);
    }
    assert!(with_strips > 200, "{with_strips}");
}

#[test]
fn tiles_overwrite_only_what_is_no_longer_needed() {
    let (mut random, mut overwritten) = (fastrand::Rng::with_seed(0), 0);
    for _ in 0..2000 {
        let all = random_graph(&mut random);
        let ((source, product), (root, expected)) = (&all[0], &all[all.len() - 1]);
        let schedule = Schedule::of(&[reading(root, false)]);
        if schedule.graph().wholes().count() > 0 && schedule.graph().may_overwrite(root, source) {
            let memory = Rc::new(RefCell::new(product.clone()));
            let sizes = (random.u64(1..20), random.u64(1..6));
            let ran = schedule.run(&mut Machine(memory.clone()), sizes, |_, evaluator, rows| {
                let tile = evaluator.tile(root, rows.clone())?;
                memory.borrow_mut()[rows.start as usize..rows.end as usize].copy_from_slice(&tile);
                Ok(())
            });
            assert_eq!((ran, &*memory.borrow()), (Ok(()), expected));
            overwritten += 1;
        }
    }
    assert!(overwritten > 200, "{overwritten}");
}
