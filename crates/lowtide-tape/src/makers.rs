//! The sites whose ops make values, with their latest shapes. From these, an error or a report can
//! tell what each holding is, so that a step need not.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use crate::backend::Site;

/// The makers of so many of the latest autograd nodes are remembered.
const MOST_NODES: usize = 1 << 16;

/// How an op's result is shaped.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Shaping {
    /// Like its largest input, or it is a reduction of that.
    #[default]
    Follows,
    /// It multiplies two matrices that share a dimension of this size.
    Product(u64),
    /// It is a convolution, attention or another kind of product.
    Mixes,
}

/// The result of a [`Shaping::Product`], or else the op's largest input. Zero if that is small.
#[derive(Clone, Copy, Debug, Default)]
pub struct Shape {
    /// See [`Shaping`].
    pub shaping: Shaping,
    /// In all.
    pub elements: u64,
    /// The last dimension.
    pub width: u64,
}

/// One site.
#[derive(Clone, Copy, Debug, Default)]
pub struct Maker {
    /// Where it is.
    pub site: Site,
    /// That of its latest op.
    pub shape: Shape,
    /// The [clock](Makers::clock) after its latest op.
    pub clock: u64,
    /// The same for the op before that.
    pub earlier_clock: u64,
}

/// What runs, or ran last.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Work {
    /// A forward op of this maker.
    Op(u32),
    /// A backward, from the node with this sequence number if one has unpacked.
    Node(Option<u64>),
}

/// See the module's description. Maker 0 stands for none.
pub struct Makers {
    all: Vec<Maker>,
    numbers: FxHashMap<Site, u32>,
    nodes: VecDeque<(u64, u32)>,
    work: Work,
    clock: u64,
}

impl Default for Makers {
    fn default() -> Self {
        let (numbers, nodes) = Default::default();
        Makers { all: vec![Maker::default()], numbers, nodes, work: Work::Op(0), clock: 0 }
    }
}

impl Makers {
    /// An op is about to run. `node` is the newest autograd node, if it is worth remembering.
    pub fn note_op(&mut self, site: Site, shape: Shape, node: Option<u64>) {
        self.clock += 1;
        let number = *self.numbers.entry(site).or_insert_with(|| {
            self.all.push(Maker::default());
            self.all.len() as u32 - 1
        });
        let maker = &mut self.all[number as usize];
        *maker = Maker { site, shape, clock: self.clock, earlier_clock: maker.clock };
        self.work = Work::Op(number);
        // A node belongs to the first op after it was made.
        if let Some(node) = node.filter(|&node| self.nodes.back().is_none_or(|it| it.0 < node)) {
            if self.nodes.len() == MOST_NODES {
                self.nodes.pop_front();
            }
            self.nodes.push_back((node, number));
        }
    }

    /// Other work begins.
    pub fn set_work(&mut self, work: Work) {
        self.work = work;
    }

    /// What runs, or ran last.
    pub fn work(&self) -> Work {
        self.work
    }

    /// The maker of the running op, or of the op that made the running node.
    pub fn maker_of(&self, work: Work) -> u32 {
        let find = |node| self.nodes.binary_search_by_key(&node, |it| it.0).ok();
        match work {
            Work::Op(maker) => maker,
            Work::Node(node) => node.and_then(find).map_or(0, |index| self.nodes[index].1),
        }
    }

    /// The maker of what is being made now.
    pub fn current(&self) -> u32 {
        self.maker_of(self.work)
    }

    /// How many ops have been noted.
    pub fn clock(&self) -> u64 {
        self.clock
    }

    /// By their numbers.
    pub fn all(&self) -> &[Maker] {
        &self.all
    }
}
