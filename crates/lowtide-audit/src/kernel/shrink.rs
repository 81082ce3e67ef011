//! Cuts a failing case down, and says what it takes to make it fail.

use std::time::{Duration, Instant};

use super::decomposition::reference_of;
use super::{Arg, Case, Lab, Mismatch, Tolerance, Trial, Venue};
use crate::words::{count, list, shape};
use crate::{Array, Dtype, Spec, Verdict};

/// Sizes up to this are left alone: they cannot be told from dimension numbers and strides.
const SMALL: usize = 5;
const PATIENCE: Duration = Duration::from_secs(15);

enum Attempt {
    Fails(Mismatch),
    Passes,
    /// The op refuses the arguments, or the result cannot be judged.
    Unknown,
}

/// The smallest failing case so far.
pub struct Shrinker<'a, L> {
    pub lab: &'a mut L,
    pub case: Case,
    pub mismatch: Mismatch,
    pub tolerance: &'a Tolerance,
    /// The fault shows only on dirty memory, or after other calls.
    pub is_stale: bool,
}

/// The distinct sizes worth cutting, largest first.
fn sizes_of(case: &Case) -> Vec<usize> {
    let has_indices = case.operands.iter().any(|it| holds_indices(it.spec()));
    // Other kernels would follow an index out of a shrunken buffer.
    if has_indices && !case.call.rule.checks_indices {
        return Vec::new();
    }
    let mut sizes: Vec<_> = case.operands.iter().flat_map(|it| it.spec().sizes.clone()).collect();
    if let Some(&Arg::Int(rows)) = case.call.arg("num_weights") {
        sizes.push(rows.max(0) as usize);
    }
    sizes.retain(|&size| size > SMALL);
    sizes.sort_unstable_by(|a, b| b.cmp(a));
    sizes.dedup();
    sizes
}

fn holds_indices(spec: &Spec) -> bool {
    matches!(spec.dtype, Dtype::I32 | Dtype::I64)
}

/// `case` with every dimension and argument that is `old` set to `new`.
fn resized(case: &Case, old: usize, new: usize) -> Case {
    let is_old = |arg: &Arg| *arg == Arg::Int(old as i64);
    let is_argument = case.call.args.iter().any(|(_, arg)| arg.any(&is_old));
    let cut = |operand: &Array| {
        let spec = operand.spec();
        let sizes: Vec<_> = spec.sizes.iter().map(|&it| if it == old { new } else { it }).collect();
        let corner = operand.corner(&sizes);
        let may_index_it = holds_indices(spec) && (is_argument || sizes == spec.sizes);
        if may_index_it && corner.range().1 < old as f64 {
            return corner.map(spec.dtype, |index| index.min(new as f64 - 1.0));
        }
        corner
    };
    Case {
        call: case.call.map(|arg| is_old(arg).then_some(Arg::Int(new as i64))),
        operands: case.operands.iter().map(cut).collect(),
    }
}

/// `case` with its largest sizes cut until no operand has more than `elements`, if that is needed
/// and safe. The op may still refuse it.
pub(crate) fn sample(case: &Case, elements: usize) -> Option<Case> {
    let mut sample = None;
    for size in sizes_of(case).into_iter().filter(|&it| it >= 16 && case.call.rule.checks_sizes) {
        let last = sample.as_ref().unwrap_or(case);
        if last.largest_operand() > elements {
            // The remainder decides what a window or a block leaves over.
            sample = Some(resized(last, size, 8 + size % 8));
        }
    }
    sample
}

/// Runs the op at another shape, as an earlier step might have.
pub fn prime<L: Lab>(lab: &mut L, case: &Case) -> Result<(), L::Error> {
    let Some(&size) = sizes_of(case).first() else { return Ok(()) };
    let other = resized(case, size, size / 2);
    if lab.run(&other, Venue::Reference)?.is_some() {
        lab.run(&other, Venue::Device)?;
    }
    Ok(())
}

impl<L: Lab> Shrinker<'_, L> {
    /// Shrinks the case. Returns what was learnt about the trigger, and whether the dtype is a part.
    pub fn run(&mut self) -> Result<(Vec<String>, bool), L::Error> {
        let deadline = Instant::now() + PATIENCE;
        let mut triggers = Vec::new();
        for size in sizes_of(&self.case) {
            triggers.extend(self.bisect(size, deadline)?);
        }
        triggers.extend(self.try_layouts()?);
        let dtype = self.try_dtypes()?;
        let needs_dtype = dtype.is_some();
        triggers.extend(dtype);
        Ok((triggers, needs_dtype))
    }

    fn test(&mut self, case: &Case) -> Result<Attempt, L::Error> {
        // The reference goes first, because a device may not survive invalid arguments.
        let Some(reference) = reference_of(self.lab, case)? else {
            return Ok(Attempt::Unknown);
        };
        if self.is_stale {
            prime(self.lab, case)?;
        }
        let venue = if self.is_stale { Venue::DirtyDevice } else { Venue::Device };
        let Some(outputs) = self.lab.run(case, venue)? else { return Ok(Attempt::Unknown) };
        let tolerance = self.tolerance.for_case(case);
        Ok(match Trial::new(case, &reference, &tolerance).judge(self.lab, &outputs)? {
            Verdict::Wrong(mismatch) => Attempt::Fails(mismatch),
            Verdict::Right => Attempt::Passes,
            Verdict::Unsure => Attempt::Unknown,
        })
    }

    /// Finds the least value of one size that still fails.
    fn bisect(&mut self, size: usize, deadline: Instant) -> Result<Option<String>, L::Error> {
        let whole = self.case.clone();
        let (mut good, mut bad, mut passing) = (SMALL - 1, size, None);
        // Most sizes do not matter, which the first guess shows.
        let mut guess = SMALL;
        while good + 1 < bad && Instant::now() < deadline {
            let candidate = resized(&whole, size, guess);
            match self.test(&candidate)? {
                Attempt::Fails(mismatch) => {
                    (bad, self.case, self.mismatch) = (guess, candidate, mismatch)
                }
                Attempt::Passes => (good, passing) = (guess, Some(candidate)),
                Attempt::Unknown => (good, passing) = (guess, None),
            }
            guess = good.midpoint(bad);
        }
        let passing = passing.filter(|_| good + 1 == bad);
        Ok(passing.map(|passing| self.threshold(&passing, (good, bad))))
    }

    /// Words a boundary by the operand whose size crosses the roundest number there.
    fn threshold(&self, passing: &Case, (good, bad): (usize, usize)) -> String {
        let pairs = passing.operands.iter().zip(&self.case.operands).enumerate();
        let changed = pairs.filter(|(_, (a, b))| a.spec().sizes != b.spec().sizes);
        let rank = |(a, b): &(&Array, &Array)| {
            let (below, above) = (a.spec().elements(), b.spec().elements());
            (below.next_power_of_two() > above, !holds_indices(a.spec()), below)
        };
        let Some((index, (below, above))) = changed.min_by_key(|(_, pair)| rank(pair)) else {
            return format!("right with a size of {}, wrong with {}", count(good), count(bad));
        };
        let sized = |it: &Array| {
            format!("{} ({} elements)", shape(&it.spec().sizes), count(it.spec().elements()))
        };
        let name = self.case.call.operand_name(index);
        format!("size: right when `{name}` is {}, wrong at {}", sized(below), sized(above))
    }

    fn try_layouts(&mut self) -> Result<Option<String>, L::Error> {
        let mut needed = Vec::new();
        for index in 0..self.case.operands.len() {
            let spec = self.case.operands[index].spec().clone();
            if spec.is_row_major() && spec.offset == 0 {
                continue;
            }
            let mut plain = self.case.clone();
            plain.operands[index] =
                Array::converted(plain.operands[index].view(), spec.row_major());
            let name = self.case.call.operand_name(index);
            match self.test(&plain)? {
                Attempt::Fails(mismatch) => (self.case, self.mismatch) = (plain, mismatch),
                Attempt::Passes if spec.is_row_major() => {
                    needed.push(format!("`{name}` starts at offset 0"));
                }
                Attempt::Passes => needed.push(format!("`{name}` is contiguous")),
                Attempt::Unknown => {}
            }
        }
        Ok((!needed.is_empty()).then(|| format!("strides: right when {}", list(needed))))
    }

    fn try_dtypes(&mut self) -> Result<Option<String>, L::Error> {
        let dtypes = self.case.operands.iter().map(|operand| operand.spec().dtype);
        let own = dtypes.fold(Dtype::Bool, Dtype::coarser);
        if !own.rounds() || own.widened() == own {
            return Ok(None);
        }
        let wider = if own.is_half() { Dtype::F32 } else { own.widened() };
        let widen = |it: &Array| it.map(wider, |value| value);
        let operands = self.case.operands.iter();
        let case = Case {
            call: self.case.call.map(|arg| (*arg == Arg::Dtype(own)).then_some(Arg::Dtype(wider))),
            operands: operands
                .map(|it| if it.spec().dtype == own { widen(it) } else { it.clone() })
                .collect(),
        };
        let passes = matches!(self.test(&case)?, Attempt::Passes);
        Ok(passes.then(|| format!("dtype: wrong in {}, right in {}", own.name(), wider.name())))
    }
}
