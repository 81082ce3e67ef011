//! The stack machine that a pickle programs. Nothing recurses, and memory is bounded.

use rustc_hash::FxHashMap;

use super::opcode::{self as op, split};
use super::{Pickle, Shape, Span, Value};
use crate::file::Malformed;

const MAX_DEPTH: u8 = 32;
/// A real snapshot's values take a little over twice the file's size.
const MEMORY_PER_BYTE: usize = 3;
const FREE_MEMORY: usize = 32 << 20;
/// Memory is checked after this many bytes of opcodes.
const CHECK_INTERVAL: usize = 1 << 16;

struct Machine<'a> {
    pickle: Pickle<'a>,
    /// Of each container: 1 if it holds only scalars.
    depths: Vec<u8>,
    /// For containers filled in several batches: the room that each has.
    capacities: FxHashMap<usize, usize>,
    stack: Vec<Value>,
    marks: Vec<usize>,
    memo: Vec<Value>,
}

pub(super) fn run(bytes: &[u8]) -> Result<(Pickle<'_>, Value), Malformed> {
    let pickle = Pickle { bytes, spans: Vec::new(), items: Vec::new() };
    let (depths, capacities, stack, marks, memo) = Default::default();
    let mut machine = Machine { pickle, depths, capacities, stack, marks, memo };
    let (mut rest, mut next_check) = (bytes, 0);
    loop {
        let offset = bytes.len() - rest.len();
        if offset >= next_check {
            machine.check_memory(0)?;
            next_check = offset + CHECK_INTERVAL;
        }
        let Some((&code, after)) = rest.split_first() else { return Err(Malformed::Cut) };
        if code == op::STOP {
            let root = machine.stack.pop().ok_or_else(|| invalid(offset))?;
            return Ok((machine.pickle, root));
        }
        rest = machine.execute(code, offset, after)?;
    }
}

#[cold]
fn invalid(offset: usize) -> Malformed {
    Malformed::Damaged(format!("byte {offset} is not valid in a pickle"))
}

impl<'a> Machine<'a> {
    /// Runs the opcode at `offset`, and returns the bytes after its argument.
    #[inline]
    fn execute(&mut self, code: u8, offset: usize, bytes: &'a [u8]) -> Result<&'a [u8], Malformed> {
        let invalid = || invalid(offset);
        let number = |width| op::split_number(bytes, width);
        match code {
            op::BINGET | op::LONG_BINGET => {
                let (index, rest) = if code == op::BINGET { number(1)? } else { number(4)? };
                self.stack.push(*self.memo.get(index).ok_or_else(invalid)?);
                return Ok(rest);
            }
            op::MEMOIZE => self.memo.push(*self.stack.last().ok_or_else(invalid)?),
            op::BINPUT | op::LONG_BINPUT => {
                let (index, rest) = if code == op::BINPUT { number(1)? } else { number(4)? };
                let value = *self.stack.last().ok_or_else(invalid)?;
                // Picklers count up from 0 or 1, so a leap cannot be allowed to size the memo.
                if index > self.memo.len() + 1 {
                    return Err(invalid());
                }
                self.memo.resize(self.memo.len().max(index + 1), value);
                self.memo[index] = value;
                return Ok(rest);
            }
            op::MARK if self.marks.len() >= MAX_DEPTH.into() => return Err(Malformed::TooDeep),
            op::MARK => self.marks.push(self.stack.len()),
            op::EMPTY_LIST | op::EMPTY_DICT => {
                let list = code == op::EMPTY_LIST;
                let container = self.create(if list { Shape::List } else { Shape::Dict })?;
                self.stack.push(container);
            }
            op::APPEND | op::APPENDS | op::SETITEM | op::SETITEMS => {
                let (shape, from) = match code {
                    op::APPEND => (Shape::List, self.stack.len().checked_sub(1)),
                    op::SETITEM => (Shape::Dict, self.stack.len().checked_sub(2)),
                    op::APPENDS => (Shape::List, self.marks.pop()),
                    _ => (Shape::Dict, self.marks.pop()),
                };
                let from = from.filter(|from| (1..=self.stack.len()).contains(from));
                let from = from.ok_or_else(invalid)?;
                let (container, odd) = (self.stack[from - 1], (self.stack.len() - from) % 2 == 1);
                if !container.is(shape) || shape == Shape::Dict && odd {
                    return Err(invalid());
                }
                self.fill(container, from)?;
            }
            op::EMPTY_TUPLE | op::TUPLE | op::TUPLE1..=op::TUPLE3 => {
                let from = match code {
                    op::EMPTY_TUPLE => Some(self.stack.len()),
                    op::TUPLE => self.marks.pop().filter(|&mark| mark <= self.stack.len()),
                    _ => self.stack.len().checked_sub(usize::from(code - op::TUPLE1) + 1),
                };
                let tuple = self.create(Shape::Tuple)?;
                self.fill(tuple, from.ok_or_else(invalid)?)?;
                self.stack.push(tuple);
            }
            op::PROTO => return Ok(split(bytes, 1)?.1),
            op::FRAME => return Ok(split(bytes, 8)?.1),
            _ => {
                let Some(parts) = op::split_scalar(code, bytes) else {
                    return Err(match code {
                        _ if op::CODE.contains(&code) => Malformed::Code,
                        _ if op::OTHER_DATA.contains(&code) => Pickle::foreign(),
                        _ => invalid(),
                    });
                };
                self.stack.push(Value(offset as u32));
                return Ok(parts?.1);
            }
        }
        Ok(bytes)
    }

    fn create(&mut self, shape: Shape) -> Result<Value, Malformed> {
        let index = self.depths.len();
        if index == Value::MAX_CONTAINERS {
            return Err(Malformed::TooDense);
        }
        self.pickle.spans.push(Span::default());
        self.depths.push(1);
        Ok(Value::container(shape, index))
    }

    /// Moves the stack's values from `from` on into a container.
    fn fill(&mut self, container: Value, from: usize) -> Result<(), Malformed> {
        let Some(index) = container.index() else { return Ok(()) };
        let inner = self.stack[from..].iter().filter_map(|item| item.index());
        let depth = inner.map(|item| self.depths[item]).max().unwrap_or(0) + 1;
        if depth > MAX_DEPTH {
            return Err(Malformed::TooDeep);
        }
        self.depths[index] = self.depths[index].max(depth);

        let Span { start, len } = self.pickle.spans[index];
        let (mut start, len) = (start as usize, len as usize);
        let new_len = len + self.stack.len() - from;
        if len == 0 {
            start = self.pickle.items.len();
            self.pickle.items.extend_from_slice(&self.stack[from..]);
        } else {
            if new_len > self.capacities.get(&index).copied().unwrap_or(len) {
                // Growing by a share keeps the copying linear.
                let capacity = new_len + len / 2;
                self.check_memory(capacity)?;
                let items = &mut self.pickle.items;
                let moved = items.len();
                items.extend_from_within(start..start + len);
                items.resize(moved + capacity, container);
                self.capacities.insert(index, capacity);
                start = moved;
            }
            self.pickle.items[start + len..start + new_len].copy_from_slice(&self.stack[from..]);
        }
        self.pickle.spans[index] = Span { start: start as u32, len: new_len as u32 };
        self.stack.truncate(from);
        Ok(())
    }

    /// Passing this also keeps every position in `items` within 32 bits.
    fn check_memory(&self, more_items: usize) -> Result<(), Malformed> {
        let values = self.pickle.items.len() + more_items + self.stack.len() + self.memo.len();
        let used = values * size_of::<Value>()
            + self.depths.len() * (size_of::<Span>() + 1)
            + self.capacities.len() * 32;
        let allowed = self.pickle.bytes.len() * MEMORY_PER_BYTE + FREE_MEMORY;
        if used > allowed { Err(Malformed::TooDense) } else { Ok(()) }
    }
}
